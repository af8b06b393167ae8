"""The batch between its backward passes and its step, and whether `.grad` still stands for it."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import GRADIENT, Batch, Tree, wide
from exgrad.streaming.running_pass import pass_id

Route = Literal["backward", "reduce"]


def finite_norms(trees: dict[str, Tree]) -> dict[str, float]:
    """The 2-norms of the tree under GRADIENT. Raises unless all trees are finite. It waits for the device once."""
    entries = [(key, name) for key in sorted(trees, key=GRADIENT.__ne__) for name in trees[key]]
    norms = dict(zip(entries, _norms(trees[key][name] for key, name in entries).tolist(), strict=True))
    for (key, name), norm in norms.items():
        if not math.isfinite(norm):
            raise ExgradError(
                f"The {'gradient' if key == GRADIENT else 'statistic'} of {name or 'the batch'} is not finite, or "
                "too large to square: an example holds NaN or infinity, or training has diverged. Nothing was "
                "changed. Skip this batch, or lower lr."
            )
    return {name: norm for (key, name), norm in norms.items() if key == GRADIENT}


def _norms(tensors: Iterable[Tensor]) -> Tensor:
    widened = [tensor.detach().to(wide(tensor.dtype)) for tensor in tensors]
    if not widened:
        return torch.zeros(0)
    return torch.stack([norm.to(widened[0].device) for norm in torch._foreach_norm(widened)])


class Pending:
    """It tells clipping and unscaling, which are welcome, from `zero_grad` and from an ordinary backward pass."""

    def __init__(self) -> None:
        self.batch: Batch | None = None
        self.route: Route | None = None
        self.calls = 0  # in all
        self.step_was_refused = False
        self._parameters: Tree = {}
        self._hooks: list[Any] = []
        self._passes: set[int] = set()  # those that have added to `.grad` since

    def keep(self, batch: Batch, route: Route, parameters: Tree, was_zero: bool | None = None) -> None:
        """`.grad` of these parameters now stands for `batch`."""
        self.drop()
        self.batch, self.route, self.calls = batch, route, self.calls + 1
        self._parameters = {name: p for name, p in parameters.items() if p.grad is not None}
        self._versions = self._read_versions()
        # Seldom needed, so it stays on the device until it is.
        self._was_zero = ~_norms(self.grads().values()).any() if was_zero is None else was_zero
        # The hooks sit on autograd's accumulators, which live only as long as we hold them.
        nodes = [get_gradient_edge(p).node for p in self._parameters.values() if p.requires_grad]
        note = self._passes.add
        self._hooks = [(node, node.register_hook(lambda *_: note(pass_id()))) for node in nodes]

    def drop(self) -> None:
        for _, hook in self._hooks:
            hook.remove()
        self.batch, self.route, self.step_was_refused = None, None, False
        self._parameters, self._hooks, self._passes = {}, [], set()

    def grads(self) -> Tree:
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    def before_backward(self, route: Route) -> None:
        """Drop what the next examples must not add to."""
        if self.batch is None:
            return
        grads = self.grads()
        # Zeros that were zeros all along count as cleared if anything wrote to them.
        if (
            self.step_was_refused
            or not grads
            or (
                self._may_have_changed()
                and not _norms(grads.values()).any()
                and (not self._was_zero or self._read_versions() != self._versions)
            )
        ):
            return self.drop()
        self._refuse_ordinary_backward()
        if route != self.route:
            raise ExgradError(
                "This batch came partly through optimizer.backward and partly through optimizer.reduce, but the one "
                "averages .grad and the other adds to it. Call zero_grad(), and keep to one of them within a step."
            )
        for name in self._parameters.keys() - grads.keys():
            self.batch.forget(name)

    def before_step(self) -> dict[str, float]:
        """Drop the batch if `.grad` was cleared. Returns the norms of `.grad`, if there was a need to look."""
        grads, norms = self.grads(), {}
        # reduce checked nothing, since a scaler expects overflow.
        if self.batch is not None and self.route == "reduce":
            norms = finite_norms({**self.batch.means, GRADIENT: grads})
        elif grads and self._may_have_changed():
            norms = finite_norms({GRADIENT: grads})
        if not grads or (norms and not any(norms.values()) and not self._was_zero):
            self.drop()
        self._refuse_ordinary_backward()
        return norms

    def _refuse_ordinary_backward(self) -> None:
        if self._passes - {pass_id()}:
            raise ExgradError(
                "An ordinary backward() has added to .grad since optimizer.backward(losses) or "
                "optimizer.reduce(losses), so the statistics no longer describe it. Call zero_grad(), and add any "
                "penalty to each loss."
            )

    def _may_have_changed(self) -> bool:
        """Version counters miss writes through `.data`, but only on a CPU does it cost no wait to look anyway."""
        return self._read_versions() != self._versions or all(g.is_cpu for g in self.grads().values())

    def _read_versions(self) -> list[tuple[int, int]]:
        return [(id(grad), grad._version) for grad in self.grads().values()]
