"""A batch's inputs as differentiable numbers: float tensors as they are, tokens through their embeddings."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from exgrad import input_gradients
from exgrad.checks import working_dtype
from exgrad.data.batch import leaves, map_leaves
from exgrad.errors import ExgradError

MAX_POINT_WIDTH = 1024


class _Piece(NamedTuple):
    probe: Tensor  # (example, ...): the leaf to differentiate by
    point: Tensor  # (example, ...): where the example lies, for finding neighbours
    real: Tensor | None = None  # (example, position): False at padding


class InputProbe:
    """Run the model on `.inputs` inside `watching(model)`, then ask for gradients and points."""

    def __init__(self, inputs: Any, count: int, seed: int) -> None:
        self._count, self._seed = count, seed
        self._pieces: list[_Piece] = []
        self._lookalikes: list[_Piece] = []
        named = inputs if isinstance(inputs, Mapping) else {}
        self._attention_mask = named.get("attention_mask")
        self._masks = [value for name, value in named.items() if "mask" in str(name)]
        self._discrete = [one for one in leaves(inputs) if self._is_data(one) and not one.is_floating_point()]
        self.inputs = map_leaves(self._attach, inputs)

    def _is_data(self, leaf: Any) -> bool:
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
        return is_dense and leaf.shape[:1] == (self._count,) and not any(leaf is mask for mask in self._masks)

    def _attach(self, leaf: Any) -> Any:
        if not (self._is_data(leaf) and leaf.is_floating_point()):
            return leaf
        probe = leaf.detach().clone().requires_grad_()
        self._pieces.append(_Piece(probe, probe.detach()))
        return probe.clone()  # the model may write into its input

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in model.modules() if self._discrete else ():
                if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                    hooks.enter_context(module.register_forward_hook(self._on_embedding, with_kwargs=True))
            yield
        self._pieces = self._pieces or self._lookalikes[:1]

    def _on_embedding(self, module: Any, args: Any, keywords: Any, output: Tensor) -> Tensor | None:
        """Add a zero to the embeddings of the tokens, but not to those of positions."""
        tokens = args[0] if args else keywords["input"]
        found, axis = self._pieces, self._example_axis(tokens)
        if axis is None and any(tokens.shape == leaf.shape for leaf in self._discrete):
            found, axis = self._lookalikes, 0  # tokens that were cast or shifted on the way
        if axis is None or output.shape[axis] != self._count:
            return None
        values = output.detach().movedim(axis, 0)
        probe = torch.zeros_like(values, requires_grad=True)
        tokens = tokens.movedim(axis, 0)
        if values.shape[:-1] != tokens.shape:  # a bag, which has pooled its tokens already
            found.append(_Piece(probe, values))
        else:
            real = torch.ones_like(tokens, dtype=torch.bool)
            if getattr(self._attention_mask, "shape", None) == tokens.shape:
                real = torch.as_tensor(self._attention_mask).bool()
            elif module.padding_idx is not None:
                real = tokens != module.padding_idx
            real = real.reshape(self._count, -1)
            total = (values.reshape(*real.shape, -1) * real[..., None]).sum(1)
            found.append(_Piece(probe, total / real.sum(1, keepdim=True).clamp_min(1), real))
        return output + probe.movedim(0, axis)

    def _example_axis(self, tokens: Tensor) -> int | None:
        """Where the examples lie in a view of one of the inputs."""
        for leaf in self._discrete:
            if tokens.untyped_storage().data_ptr() == leaf.untyped_storage().data_ptr():
                for axis, size in enumerate(tokens.shape):
                    if size == self._count and (size == 1 or tokens.stride(axis) == leaf.stride(0)):
                        return axis
        return None

    def gradients(self, values: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
        """Each example's input gradient without its padding, filled up with zeros, and its entry count.

        Of more than `limit` entries, one is taken from each of `limit` equal stretches, always the same.
        """
        flat, real = [values.new_zeros(self._count, 0)], [values.new_zeros(self._count, 0, dtype=torch.bool)]
        for piece in self._pieces:
            if (slopes := _slopes(values, piece.probe)) is None:
                continue
            flat.append(slopes.reshape(self._count, -1))
            mask = values.new_ones(self._count, 1, dtype=torch.bool) if piece.real is None else piece.real
            real.append(mask.repeat_interleave(flat[-1].shape[1] // mask.shape[1], 1))
        entries, keep = torch.cat(flat, 1), torch.cat(real, 1)
        counts = keep.sum(1)
        if not keep.all():
            entries = (entries * keep).gather(1, keep.byte().argsort(dim=1, descending=True, stable=True))
        if limit is None or entries.shape[1] <= limit:
            return entries, counts
        offsets = np.arange(limit) + np.random.default_rng(self._seed).random(limit)
        places = (torch.from_numpy(offsets) * counts.cpu().clamp_min(limit)[:, None] / limit).long()
        return entries.gather(1, places.to(entries.device)), counts.clamp_max(limit)

    def points(self) -> Tensor:
        """The examples as rows of at most `MAX_POINT_WIDTH` numbers, at about their true distances."""
        parts = [piece.point for piece in self._pieces] or self._discrete
        if not parts:
            raise ExgradError(
                "The inputs hold no tensor with one row per example, so neighbours cannot be found. "
                "Pass features=, an array with one row of numbers per example."
            )
        points = torch.cat([part.reshape(self._count, -1) for part in parts], 1).cpu()
        points = points.to(working_dtype(points.dtype)).nan_to_num(0, 0, 0)
        if points.shape[1] <= MAX_POINT_WIDTH:
            return points
        # Later entries are folded onto the first ones with random signs, in the same way at every width.
        points = F.pad(points, (0, -points.shape[1] % MAX_POINT_WIDTH))
        signs = np.where(np.random.default_rng(self._seed).random(points.shape[1]) < 0.5, -1, 1)
        signs[:MAX_POINT_WIDTH] = 1
        return (points * torch.from_numpy(signs)).reshape(self._count, -1, MAX_POINT_WIDTH).sum(1)


def _slopes(values: Tensor, probe: Tensor) -> Tensor | None:
    """None for an input that the model ignores, or reads without gradients."""
    try:
        return input_gradients(values, probe)
    except ExgradError:
        if torch.autograd.grad(values.sum(), probe, retain_graph=True, allow_unused=True)[0] is None:
            return None
        raise
