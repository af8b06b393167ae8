"""A made-up batch, and what a model and its loss gave for it. Weights alone do not tell a forward pass."""

import io
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from exgrad.data import Loss, Runner
from exgrad.data.batch import Pair, count_rows, leaves, map_leaves
from exgrad.errors import ExgradError
from exgrad.store.rows import gradients_differ, losses_differ, rounding_of
from exgrad.store.sketches import Parameters, sketches_and_norms

_EXAMPLES, _SOURCES = 8, 32  # so many are made, from the entries of so many real ones
_OUTPUTS_KEPT, _SKETCH_DIM = 1021, 16


class Probe(NamedTuple):
    inputs: Any
    targets: Any
    losses: Tensor  # empty, like the gradient, if they were not asked for
    outputs: Tensor  # some of their entries
    gradient: Tensor  # a sketch of that of a fixed mixture of those
    rounding: float

    @classmethod
    def of(cls, runner: Runner, parameters: Parameters) -> Self | None:
        """None if the data is not tensors with a row per example, or the model refuses them mixed, or is random."""
        inputs, targets, rows = runner.any_batch(_SOURCES)
        count = min(_EXAMPLES, len(rows), max(runner.ranks.gather_objects(runner.largest_batch)))
        mixed = partial(_mixed, len(rows), count, torch.Generator().manual_seed(0))
        try:
            pair = map_leaves(mixed, inputs), map_leaves(partial(mixed, is_target=True), targets)
            first, again = (cls._run(runner, pair, parameters, with_loss=True) for _ in range(2))
            first = cls.loaded(first.saved())
        except Exception:  # a model may refuse made-up inputs in any way
            return None
        return None if first._difference(again) else first

    def require(
        self, model: nn.Module, parameters: Parameters, loss: Loss | None, with_loss: bool, subject: str
    ) -> None:
        """Raise unless `model` gives the same. Gradients are compared if there are `parameters`."""
        runner = Runner(model, self[:2], loss=loss)
        with runner.measuring():
            if difference := self._difference(self._run(runner, self[:2], parameters, with_loss)):
                raise ExgradError(f"{subject} was made with {difference}, or make a new one.")

    def saved(self) -> bytes:
        torch.save(self._asdict(), file := io.BytesIO())
        return file.getvalue()

    @classmethod
    def loaded(cls, saved: bytes) -> Self:
        return cls(**torch.load(io.BytesIO(saved), weights_only=True))

    @classmethod
    def _run(cls, runner: Runner, pair: Pair, parameters: Parameters, with_loss: bool) -> Self:
        batch = runner.as_batch(deepcopy(pair), torch.arange(count_rows(pair)))  # a model may write into it
        outputs = runner.outputs(batch.inputs, batch.targets)
        losses = runner.losses(outputs, batch).detach().cpu() if with_loss else torch.empty(0)
        found = [leaf for leaf in leaves(outputs) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        entries = torch.cat([leaf.flatten() for leaf in found])
        places = torch.arange(_OUTPUTS_KEPT, device="cpu")
        entries = entries[places * len(entries) // _OUTPUTS_KEPT].nan_to_num(neginf=0)
        mixture = (entries * places.double().square().cos().to(entries)).sum(0, keepdim=True)
        gradient = torch.empty(0)
        if parameters:
            gradient = sketches_and_norms(mixture, parameters, _SKETCH_DIM, 0)[0].cpu()
        return cls(*pair, losses, entries.detach().cpu().double(), gradient, rounding_of(found))

    def _difference(self, new: "Probe") -> str | None:
        rounding = max(self.rounding, new.rounding)
        agrees = (new.outputs - self.outputs).norm() <= max(1e-4, 8 * rounding) * self.outputs.norm()
        if not agrees or (len(new.gradient) and gradients_differ(new.gradient, self.gradient, rounding)):
            return (
                "another forward pass: this model has its weights, but gives other outputs or gradients, as under "
                "another activation or scale. Pass the model that it was made with"
            )
        if len(new.losses) and losses_differ(new.losses, self.losses, rounding).any():
            return "another loss. Pass that one as loss=, and any other for the queries as query_loss="
        return None


def _mixed(size: int, count: int, generator: torch.Generator, leaf: Any, is_target: bool = False) -> Any:
    """Each entry comes from the same place in one of `size` examples, so that it is valid there."""
    if leaf is None or type(leaf) in (bool, int, float):
        return leaf
    if type(leaf) is not Tensor or leaf.shape[:1] != (size,):
        raise TypeError
    leaf = leaf.detach().cpu()
    if leaf.ndim == 1:  # every class, if there is room
        values = leaf.unique()
        return values[torch.arange(count, device="cpu") * len(values) // count]
    if is_target and leaf.is_floating_point():  # a row may be a distribution
        return leaf[:count].clone().copy_(leaf.mean(0))
    return leaf.gather(0, torch.randint(size, (count, *leaf.shape[1:]), generator=generator, device="cpu"))
