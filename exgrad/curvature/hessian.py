"""True Hessians. H_i·v_i is the per-example gradient of ⟨g_i, v_i⟩, so the core applied twice gives it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from exgrad.capture import Capture, Captured, Options
from exgrad.capture.bends import require_twice_differentiable
from exgrad.curvature.bent import BentDiagonal
from exgrad.curvature.matrices import Matrices, Piece, Totals, Vectors
from exgrad.curvature.passes import Passes
from exgrad.curvature.second_order import Rows
from exgrad.first_order.trees import Layout


class Hessians(Matrices):
    def __init__(self, layout: Layout, tensors: Sequence[Tensor], losses: Tensor, capture: Capture) -> None:
        super().__init__(layout, tensors, len(losses))
        require_twice_differentiable(capture.graph)
        self._losses, self._ones, self._first = losses, torch.ones_like(losses), capture
        self._everything = range(len(tensors))

    def separated(self) -> list[Matrices]:
        """Where examples mix, each is a batch of one, so that its second pass meets no other's graph."""
        return self._singles or [self]

    def products(self, vectors: Vectors) -> Totals:
        slopes, second = self._slopes(vectors)
        return self.capture(second, [torch.ones_like(slopes)], self._everything, columns=False)

    def summed_product(self, vectors: Vectors) -> list[Tensor]:
        leaves = self.layout.leaves
        shared = [
            v
            for v, leaf in zip(vectors, leaves, strict=True)
            if isinstance(v, Tensor) and v.shape == leaf.shape
        ]
        if len(shared) == len(leaves):
            positions, second = self._summed_gradient
            found = second.summed(
                [shared[at].detach().to(leaves[at].device, leaves[at].dtype) for at in positions]
            )
        else:
            slopes, second = self._slopes(vectors)
            found = second.summed([torch.ones_like(slopes)])
        return [leaf.zeros() if part is None else part for leaf, part in zip(leaves, found, strict=True)]

    def diagonal(self) -> Iterator[Piece]:
        bent = BentDiagonal(self, self._first, self._ones)
        rows = [
            Rows(self, position, gradient, [position])
            for position in self._everything
            if position not in bent.positions and (gradient := self._gradients.totals[position])
        ]
        with Passes(bent.columns + sum(part.columns for part in rows)) as passes:
            yield from bent.pieces(passes)
            for part in rows:
                yield from part.diagonal(passes)

    def squared_frobenius(self, position: int | None) -> Tensor:
        positions = self._everything if position is None else [position]
        rows = [
            Rows(self, at, gradient, positions)
            for at in positions
            if (gradient := self._gradients.totals[at])
        ]
        with Passes(sum(part.columns for part in rows)) as passes:
            return sum((part.squared_frobenius(passes) for part in rows), self.zeros())

    def _slopes(self, vectors: Vectors) -> tuple[Tensor, Capture]:
        totals = list(self._gradients.totals)
        with torch.enable_grad():
            slopes = self.inner(totals, 1, vectors)
        return slopes, Capture.of([slopes], [1], self.count, self.tensors)

    @cached_property
    def _fast_gradients(self) -> Captured:
        return self._first.run([self._ones], Options(create_graph=True, strict=True))

    @cached_property
    def _gradients(self) -> Captured:
        fast = self._fast_gradients
        return self._first.run([self._ones], Options(create_graph=True)) if fast.slow else fast

    @cached_property
    def _singles(self) -> list[Matrices]:
        if self._first.is_plainly_fast or not self._fast_gradients.slow:
            return []
        self.report(self._fast_gradients.slow)
        with torch.enable_grad():
            singles = [self._losses[row : row + 1] for row in range(self.count)]
        return [
            Hessians(self.layout, self.tensors, one, Capture.of([one], [1], 1, self.tensors))
            for one in singles
        ]

    @cached_property
    def _summed_gradient(self) -> tuple[list[int], Capture]:
        gradients = self._first.summed([self._ones], create_graph=True)
        varying = {at: part for at, part in enumerate(gradients) if part is not None and part.requires_grad}
        return list(varying), Capture.of(list(varying.values()), [1] * len(varying), 1, self.tensors)
