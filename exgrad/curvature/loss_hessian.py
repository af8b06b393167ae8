"""The Hessian of each loss by the model's outputs: the Z_i of a Gauss-Newton matrix."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.capture import Capture
from exgrad.checks import working_dtype
from exgrad.curvature.cost import columns_per_pass
from exgrad.curvature.hessian_sqrt import Entries, HessianSqrt, dense_sqrt
from exgrad.curvature.local_hessians import closed_form_input, curved_nodes, local_hessians
from exgrad.errors import ExgradError
from exgrad.first_order.sketch import random_signs
from exgrad.ops.custom import is_compiled, require_twice_differentiable
from exgrad.ownership.owners import ONE_EACH

_LARGEST_SAMPLED_SQRT = 256  # a square root makes samples less noisy, but takes a pass per entry


class SampledSqrt(NamedTuple):
    """Random columns, whose signed sum of outer products is unbiased for Z."""

    take: Callable[[slice], Tensor]
    signs: Tensor  # (column, example)


class LossHessian:
    def __init__(self, losses: Tensor, outputs: Tensor) -> None:
        if not isinstance(outputs, Tensor) or not outputs.requires_grad:
            raise ExgradError(
                f"outputs is a {type(outputs).__name__} without a graph. Pass the tensor that the losses were "
                "computed from, such as the logits, and do not detach it, as in gauss_newton(losses, outputs, wrt)."
            )
        self.outputs, self.count, self._ones = outputs, len(losses), torch.ones_like(losses)
        self._capture = Capture([losses], [ONE_EACH], self.count, [outputs])
        if self._capture.is_empty and is_compiled(self._capture.graph):
            raise ExgradError(
                "The losses come from torch.compile, whose graph is one node and does not show that they were computed "
                "from outputs. Compute both with the uncompiled model, in a function marked torch.compiler.disable."
            )
        if self._capture.is_empty:
            raise ExgradError(
                "The losses were not computed from outputs. Pass the very tensor that the loss got."
            )
        if outputs.is_complex():
            raise ExgradError(
                "outputs is complex. Compute the losses from torch.view_as_real(outputs), and pass that."
            )
        require_twice_differentiable(self._capture.graph)
        self._curved = list(curved_nodes(self._capture.graph))
        if not self._curved:
            raise ExgradError(
                "The losses are linear in outputs, at least piecewise, so the Gauss-Newton matrix would be zero. "
                "That happens with nll_loss on log-probabilities: pass the logits as outputs."
            )
        owners = self._capture.owners_of_target(self._ones, create_graph=True)
        if owners is None:
            raise ExgradError(
                "Several losses depend on the same entries of outputs, as with a contrastive loss, so an example has "
                "no outputs of its own. Pass a later tensor, such as the matrix of logits, or use hessians."
            )
        self.owners, self._dtype = owners, working_dtype(outputs.dtype)
        self.entries = Entries(owners, tuple(outputs.shape), self.count, outputs.device)

    @property
    def width(self) -> int:
        """How many columns the exact square root has."""
        return (self._closed_form or self).entries.width

    @cached_property
    def sqrt(self) -> HessianSqrt:
        if self._closed_form is not None:
            return self._closed_form
        step = columns_per_pass(self._capture, self._dtype.itemsize, self.outputs.numel())
        return dense_sqrt(self.entries, self.times, self._dtype, step)

    def sampled(self, samples: int, seed: int) -> SampledSqrt:
        """R·r for random signs r. Unless Z is known to be semidefinite, a sample is two columns of opposite signs."""
        sqrt = self.sqrt if self._closed_form or self.entries.width <= _LARGEST_SAMPLED_SQRT else None
        entries, dtype = (sqrt or self).entries, self._dtype
        each = [1] if sqrt and not (sqrt.signs < 0).any() else [1, -1]
        signs = torch.tensor(each * samples, dtype=dtype, device=entries.device).expand(self.count, -1).T

        def take(columns: slice) -> Tensor:
            # Each sample has a generator of its own, so a result does not depend on how passes are batched.
            seeds = [(seed, column // len(each)) for column in range(columns.start, columns.stop)]
            shape = self.count, entries.width
            draws = torch.stack([random_signs(shape, own, dtype, entries.device) for own in seeds])
            if sqrt:
                return sqrt.multiply(draws.mul_(signs[columns, :, None] == sqrt.signs.T).mul_(samples**-0.5))
            # r·(Z·r)ᵀ is unbiased for Z, and its symmetric part is a·aᵀ − b·bᵀ with a, b = (αr ± Z·r/α)/2.
            products = entries.gather(self.times(entries.scatter(draws))).to(dtype)
            balance = products.square().mean(2, keepdim=True) ** 0.25
            signed = signs[columns, :, None] * products / balance.masked_fill(balance == 0, 1)
            return entries.scatter((balance * draws + signed) / (2 * samples**0.5))

        return SampledSqrt(take, signs)

    def times(self, vectors: Tensor) -> Tensor:
        """Z·v for each of a stack of tensors shaped like the outputs."""
        (products,) = self._second.summed([vectors.to(self.outputs.dtype)], columns=True)
        return torch.zeros_like(vectors) if products is None else products

    @cached_property
    def _second(self) -> Capture:
        (gradient,) = self._capture.summed([self._ones], create_graph=True)
        gradient = torch.zeros_like(self.outputs) if gradient is None else gradient
        return Capture([gradient], [self.owners], self.count, [self.outputs])

    @cached_property
    def _closed_form(self) -> HessianSqrt | None:
        """For a loss that is curved at one node, as cross-entropy and squared error are."""
        capture, node_id = self._capture, self._curved[0]
        if len(self._curved) > 1 or (given := closed_form_input(capture, node_id, 1)) is None:
            return None
        if (local := local_hessians(capture, self._ones, {node_id: given}).get(node_id)) is None:
            return None
        sqrt = given.sqrt(local, self.count, self._dtype)
        if given.edge == capture.graph.topology.targets[0]:
            return sqrt
        below = capture.below(given.edge, given.stride, [self.outputs])

        def multiply(vectors: Tensor) -> Tensor:
            (pulled,) = below.summed([sqrt.multiply(vectors)], columns=True)
            return vectors.new_zeros(len(vectors), *self.outputs.shape) if pulled is None else pulled

        return sqrt._replace(multiply=multiply)
