"""Gauss-Newton matrices J_iᵀ·Z_i·J_i = Σ_c sign_ci · u_ci · u_ciᵀ, with u = Jᵀ·r for the columns r of Z's root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.capture import Capture, Options
from exgrad.capture.bends import require_twice_differentiable
from exgrad.curvature.head import Head
from exgrad.curvature.matrices import Matrices, Piece, Totals, Vectors, columns_per_pass, contract
from exgrad.curvature.passes import Passes
from exgrad.curvature.roots import Columns, eigh
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.einsum.memory import require_room
from exgrad.einsum.network import Network
from exgrad.einsum.product import square, squared_norms
from exgrad.einsum.total import Total, aligned
from exgrad.first_order.trees import Layout

_KEPT_BYTES = 2**30  # columns that take more are pushed back again for each use
_LARGEST_GRAM = 1024  # with more columns, iterating is cheaper than the eigenvalues of their Gram matrix


class Block(NamedTuple):
    """Some columns u, as (column, example, *axes) for each parameter, and their signs (column, example)."""

    totals: Totals
    signs: Tensor


class GaussNewton(Matrices):
    def __init__(
        self,
        layout: Layout,
        tensors: Sequence[Tensor],
        head: Head,
        model: Capture,
        samples: int | None,
        seed: int,
    ) -> None:
        super().__init__(layout, tensors, head.count)
        self._head, self._model = head, model
        self._samples, self._seed = samples, seed
        self._kept: dict[range, Block] = {}
        self._column_bytes = (model.graph.entries() + head.outputs.numel()) * layout.working.itemsize
        self._step = columns_per_pass(model, layout.working.itemsize, head.outputs.numel())

    @cached_property
    def _columns(self) -> Columns:
        return self._head.columns(self._samples, self._seed)

    def products(self, vectors: Vectors) -> Totals:
        if self._samples is None and self._head.entries.width > self._step:
            return self._products_without_columns(vectors)
        terms: list[list[Network]] = [[] for _ in self.tensors]
        for totals, signs in self._blocks():
            weights = signs * self.inner(totals, 2, vectors)
            for found, total, leaf in zip(terms, totals, self.layout.leaves, strict=True):
                found += (
                    () if total is None else total.scaled(weights.to(leaf.device), (0, 1)).summed(0).terms
                )
        return [Total.sum(found, 1) for found in terms]

    def diagonal(self) -> Iterator[Piece]:
        for totals, signs in self._blocks():
            yield from pieces_of(totals, signs)

    def trace(self) -> Tensor:
        trace = self.zeros()
        for totals, signs in self._blocks():
            pairs = zip(totals, self.layout.leaves, strict=True)
            squares = [
                square(total, leaf.working, (0, 1), DEFAULT_MAX_BYTES) for total, leaf in pairs if total
            ]
            for lengths, _ in squared_norms(squares):
                trace += (signs * lengths.to(signs.device)).sum(0)
        return trace

    def squared_frobenius(self, position: int | None) -> Tensor:
        total = self.zeros()
        for (rows, first), (columns, second) in self._pairs():
            signed = (
                self._gram(first, second, position).square()
                * first.signs.T[:, :, None]
                * second.signs.T[:, None]
            )
            total += signed.sum((1, 2)) * (1 if rows == columns else 2)
        return total

    def spectral(self, position: int | None) -> Tensor | None:
        """U·S·Uᵀ has the nonzero eigenvalues of K^½·S·K^½, where K = UᵀU."""
        width = self._columns.width
        if width > _LARGEST_GRAM:
            return None
        gram, signs = (
            self.zeros().new_zeros(self.count, width, width),
            self.zeros().new_zeros(self.count, width),
        )
        for (rows, first), (columns, second) in self._pairs():
            block = self._gram(first, second, position)
            gram[:, rows.start : rows.stop, columns.start : columns.stop] = block
            gram[:, columns.start : columns.stop, rows.start : rows.stop] = block.mT
            signs[:, rows.start : rows.stop] = first.signs.T
        values, vectors = eigh(gram)
        if (signs < 0).any():
            half = vectors * values.clamp_min(0).sqrt()[:, None]
            values, _ = eigh(half.mT @ (signs[:, :, None] * half))
        return values.abs().amax(1)

    def columns(self) -> tuple[Totals, Tensor]:
        """All columns at once, each example's in turn along one axis."""
        width = self._columns.width
        require_room(
            2 * width * self._column_bytes, self.layout.leaves[0].device, "Pass samples= to gauss_newton."
        )
        totals, signs = self._block(range(width))
        return [total and total.interleaved() for total in totals], signs.T.contiguous()

    def _block(self, columns: range) -> Block:
        if columns in self._kept:
            return self._kept[columns]
        seeds, signs = self._columns.take(columns)
        totals = self.capture(
            self._model, [seeds.to(self._head.outputs.dtype)], range(len(self.tensors)), True
        )
        block = Block(totals, signs.to(self.layout.working))
        if self._columns.width * self._column_bytes <= _KEPT_BYTES:
            self._kept[columns] = block
        return block

    def _blocks(self) -> Iterator[Block]:
        with Passes(self._columns.width) as passes:
            yield from map(self._block, passes.over(self._columns.width, self._step))

    def _pairs(self) -> Iterator[tuple[tuple[range, Block], tuple[range, Block]]]:
        """Each pair of blocks once."""
        width = self._columns.width
        chunks = [range(start, min(width, start + self._step)) for start in range(0, width, self._step)]
        with Passes(sum(chunk.stop for chunk in chunks)) as passes:
            for rows in chunks:
                first = self._block(rows)
                for columns in passes.over(rows.stop, self._step):
                    yield (rows, first), (columns, first if columns == rows else self._block(columns))

    def _gram(self, first: Block, second: Block, only: int | None) -> Tensor:
        """(example, column of the first, column of the second)."""
        gram = self.zeros().new_zeros(self.count, len(first.signs), len(second.signs))
        for position, (left, right) in enumerate(zip(first.totals, second.totals, strict=True)):
            if left is not None and right is not None and only in (None, position):
                left, right = aligned(left, right, 2, 2)
                column, example, *axes = left.indices
                indices, output = ("other", example, *axes), (example, column, "other")
                gram += contract(left, right, indices, output, self.layout.leaves[position]).to(gram.device)
        return gram

    def _products_without_columns(self, vectors: Vectors) -> Totals:
        """Jᵀ·(Z·(J·v)), for outputs with many entries. J·v is the derivative of ⟨Jᵀ·r, v⟩ by r."""
        seed, transposed = self._transposed
        with torch.enable_grad():
            linear = self.inner(transposed, 1, vectors)
        (pushed,) = Capture.of([linear], [1], self.count, [seed]).summed([torch.ones_like(linear)])
        if pushed is None:
            return [None] * len(self.tensors)
        return self.capture(
            self._model, [self._head.times_hessian(pushed[None])[0]], range(len(self.tensors)), False
        )

    @cached_property
    def _transposed(self) -> tuple[Tensor, Totals]:
        require_twice_differentiable(self._model.graph)
        outputs = self._head.outputs
        seed = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        seed = seed.to(outputs).requires_grad_()
        totals, _, slow = self._model.run([seed], Options(create_graph=True))
        self.report(slow)
        return seed, list(totals)


def pieces_of(totals: Totals, signs: Tensor) -> Iterator[Piece]:
    """The diagonal of Σ_c sign_c · u_c · u_cᵀ."""
    positive = bool((signs >= 0).all())
    for position, total in enumerate(totals):
        if total is not None:
            yield Piece(position, total if positive else total.scaled(signs.to(total.device), (0, 1)), total)
