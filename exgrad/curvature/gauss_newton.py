"""J_iᵀ·Z_i·J_i = Σ_c sign_ci · u_ci · u_ciᵀ, with u = Jᵀ·r for the columns r of Z's square root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.capture import Capture, Options
from exgrad.checks import require_memory
from exgrad.curvature.hessian_sqrt import Columns, eigh
from exgrad.curvature.loss_hessian import LossHessian
from exgrad.curvature.matrices import (
    Arrays,
    DiagonalPart,
    Matrices,
    Samples,
    Vectors,
    columns_per_pass,
    diagonal_of_columns,
    entries_per_column,
    probes_per_pass,
    product,
)
from exgrad.curvature.plan import Stage, iteration
from exgrad.curvature.progress import Progress
from exgrad.einsum.expression import Einsum
from exgrad.einsum.norms import square, squared_norms
from exgrad.einsum.reshaping import aligned, interleaved, with_common_shape
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.first_order.trees import Layout
from exgrad.ops.custom import require_twice_differentiable
from exgrad.ownership.owners import ONE_EACH

_KEPT_BYTES = 2**30  # columns that take more are pushed back again for each use
_LARGEST_GRAM = 1024  # with more columns, iterating is cheaper than the eigenvalues of their Gram matrix


class Block(NamedTuple):
    """Some columns u, as (column, example, *axes) for each parameter, and their signs (column, example)."""

    arrays: Arrays
    signs: Tensor


class GaussNewton(Matrices):
    """With ``shares``, the columns are each example's share of a pass through batch statistics."""

    can_split = True

    def __init__(
        self,
        layout: Layout,
        tensors: Sequence[Tensor],
        loss: LossHessian,
        model: Capture,
        samples: int | None,
        seed: int,
        shares: bool = False,
    ) -> None:
        super().__init__(layout, tensors, loss.count)
        self._loss, self._model = loss, model
        self._samples, self._seed, self._shares = samples, seed, shares
        self._kept: dict[range, Block] = {}
        self._column_bytes = (entries_per_column(model) + loss.outputs.numel()) * layout.working.itemsize
        self._step = columns_per_pass(model, layout.working.itemsize, loss.outputs.numel())

    @cached_property
    def _columns(self) -> Columns:
        return self._loss.columns(self._samples, self._seed)

    @property
    def is_exact(self) -> bool:
        return self._samples is None

    @property
    def width(self) -> int:
        """The number of columns."""
        return self._loss.width if self.is_exact else self._columns.width

    def stages(self, quantity: str) -> list[Stage]:
        if quantity == "spectral" and self.width > _LARGEST_GRAM:
            stages = self._iteration_stages()
        else:
            stages = [Stage("a column of the square root of the loss's Hessian each", self.width)]
            if quantity in ("fro", "spectral") and not self._keeps_columns:
                again = sum(chunk.start for chunk in self._chunks())
                stages.append(Stage("earlier columns again, since not all fit in memory", again))
        if self._is_slow():
            looped = self.count * sum(stage.passes for stage in stages)
            stages.append(Stage("all of these once more for each example, on the slow path", looped))
        return stages

    def scratch_bytes(self, quantity: str) -> int:
        # A column is held as the δs of the layers that use parameters. One batch of them is in the making besides.
        width, model = self.width, self._model
        deltas = sum(
            prod(shape)
            for at in model.division(at_this_point=True).boundary.uses
            for shape in model.graph.nodes[at].shapes
        )
        columns = min(width, self._step) + (width if self._keeps_columns else self._step)
        grams = 3 * self.count * width**2 if quantity == "spectral" and width <= _LARGEST_GRAM else 0
        return (columns * deltas + grams) * self.layout.working.itemsize

    def cheaper_call(self, quantity: str) -> str | None:
        if quantity == "fro":
            return 'estimate("fro", probes=16)'
        return "gauss_newton(..., samples=4)" if self.is_exact and quantity != "spectral" else None

    def products(self, vectors: Vectors) -> Arrays:
        if self._avoids_columns and self._transposed:
            return self._products_without_columns(vectors, *self._transposed)
        terms: list[list[Einsum]] = [[] for _ in self.tensors]
        for arrays, signs in self._blocks():
            weights = signs * self.inner(arrays, 2, vectors)
            for found, array in zip(terms, arrays, strict=True):
                found += () if array is None else array.scaled(weights).keeping(slice(1, None)).terms
        return [
            EinsumSum(with_common_shape(found, 1, found[0].shape[1:])) if found else None for found in terms
        ]

    def diagonal(self) -> Iterator[DiagonalPart]:
        for block in self._blocks():
            yield from diagonal_of_columns(*block)

    def samples(self, probes: int, seed: int) -> Samples:
        """A matrix that is sampled itself, or has no more columns than there are probes, is taken exactly."""
        if not self.is_exact or self.width <= probes:
            return Samples(self.diagonal(), iter(()))
        return Samples(iter(()), self._drawn(probes, seed))

    def traces(self) -> Tensor:
        traces = self.zeros(len(self.tensors))
        for arrays, signs in self._blocks():
            leaves = self.layout.leaves
            squares = {at: square(u, (0, 1), leaves[at].working) for at, u in enumerate(arrays) if u}
            for position, (lengths, _) in zip(squares, squared_norms(list(squares.values())), strict=True):
                traces[:, position] += (signs * lengths.to(signs.device)).sum(0)
        return traces

    def squared_frobenius(self, position: int | None) -> Tensor:
        total = self.zeros()
        for (rows, first), (columns, second) in self._pairs():
            squares = self._gram(first, second, position).square()
            signed = squares * first.signs.T[:, :, None] * second.signs.T[:, None]
            total += signed.sum((1, 2)) * (1 if rows == columns else 2)
        return total

    def spectral(self, position: int | None) -> Tensor | None:
        if self.width > _LARGEST_GRAM:
            return None
        return self._eigensystem(position)[0].abs().amax(1)

    def eigenpairs(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues (example, rank), by falling size, and (example, column, rank) to ``combined`` for their vectors.

        A vector is zero where its eigenvalue is rounding error.
        """
        values, images = self._eigensystem(None)
        sizes, order = values.abs().sort(1, descending=True)
        values, images = values.gather(1, order), images.gather(2, order[:, None].expand_as(images))
        noise = sizes <= sizes[:, :1] * torch.finfo(values.dtype).eps * 16
        return values, images / values.masked_fill(noise, torch.inf)[:, None]

    def combined(self, weights: Tensor) -> Arrays:
        """Σ_c weights[i, c] · u_ci, from one pass."""
        entries = self._loss.entries
        seed = self.zeros(entries.width).to(entries.device)
        for chunk in self._chunks():
            seeds = entries.gather(self._columns.take(chunk)[0])
            seed += (seeds * weights[:, chunk.start : chunk.stop].T.to(seed)[:, :, None]).sum(0)
        seed = entries.scatter(seed[None])[0].to(self._loss.outputs.dtype)
        return self.capture(self._model, [seed], self.everything, False)

    def columns(self) -> tuple[Arrays, Tensor]:
        """All columns at once, each example's in turn along one axis."""
        width = self.width
        size, device = 2 * width * self._column_bytes, self.layout.leaves[0].device
        require_memory(size, device, "Holding all columns", "Pass samples= to gauss_newton.")
        arrays, signs = self._block(range(width))
        return [array and interleaved(array) for array in arrays], signs.T.contiguous()

    def column_losses(self, column: int) -> tuple[Tensor, Tensor]:
        """For one column r, the numbers ⟨r_i, outputs_i⟩, whose gradients are the u_i, and their signs."""
        seeds, signs = self._columns.take(range(column, column + 1))
        with torch.enable_grad():
            products = seeds.detach().to(self._loss.outputs.dtype) * self._loss.outputs
            return self._loss.entries.gather(products).squeeze(0).sum(1), signs[0]

    def _drawn(self, probes: int, seed: int) -> Iterator[list[DiagonalPart]]:
        """A probe is one sampled column u, or two of opposite signs, with u₊² − u₋² = (u₊ + u₋)·(u₊ − u₋)."""
        columns, dtype = self._loss.columns(probes, seed), self._loss.outputs.dtype
        each = columns.width // probes
        with Progress(probes, "Estimating curvature") as progress:
            for chunk in progress.over(probes, probes_per_pass(self._model, self.layout.working.itemsize)):
                seeds = columns.take(range(each * chunk.start, each * chunk.stop))[0]
                sides = [seeds] if each == 1 else [seeds[::2] + seeds[1::2], seeds[::2] - seeds[1::2]]
                found = [self.capture(self._model, [side.to(dtype)], self.everything, True) for side in sides]
                pairs = enumerate(zip(found[0], found[-1], strict=True))
                yield [DiagonalPart.of(at, left, right) for at, (left, right) in pairs if left and right]

    def _eigensystem(self, position: int | None) -> tuple[Tensor, Tensor]:
        """With K = UᵀU = B·Bᵀ, an eigenpair (λ, e) of Bᵀ·S·B gives U·S·Uᵀ the eigenvector U·S·B·e / λ.

        Returns each λ and S·B·e.
        """
        width = self.width
        gram, signs = self.zeros(width, width), self.zeros(width)
        for (rows, first), (columns, second) in self._pairs():
            block = self._gram(first, second, position)
            gram[:, rows.start : rows.stop, columns.start : columns.stop] = block
            gram[:, columns.start : columns.stop, rows.start : rows.stop] = block.mT
            signs[:, rows.start : rows.stop] = first.signs.T
        values, vectors = eigh(gram)
        half = vectors.mul_(values.clamp_min(0).sqrt()[:, None])
        if not (signs < 0).any():
            return values, half
        signed = signs[:, :, None] * half
        values, vectors = eigh(half.mT @ signed)
        return values, signed @ vectors

    @property
    def _keeps_columns(self) -> bool:
        return self.width * self._column_bytes <= _KEPT_BYTES

    @property
    def _avoids_columns(self) -> bool:
        """In products. Samples and shares are defined by their columns."""
        return self.is_exact and not self._shares and self._loss.entries.width > self._step

    def _iteration_stages(self) -> list[Stage]:
        size, dtype = self.layout.size, self.layout.working
        if self._avoids_columns and self._transposed:
            return [iteration(size, dtype, passes_per_product=2)]
        if self._keeps_columns:
            return [Stage("a column each, kept for an iteration that takes no more passes", self.width)]
        return [iteration(size, dtype, passes_per_product=self.width)]

    def _is_slow(self) -> bool:
        if self._model.is_plainly_fast:
            return False
        return bool(self._model.run([self._generic_seed()], Options(strict=True)).findings.slow)

    def _generic_seed(self) -> Tensor:
        outputs, generator = self._loss.outputs, torch.Generator().manual_seed(0)
        return torch.randn(outputs.shape, generator=generator, device="cpu").to(outputs)

    def _chunks(self) -> list[range]:
        return [range(self.width)[start : start + self._step] for start in range(0, self.width, self._step)]

    def _block(self, columns: range) -> Block:
        if columns in self._kept:
            return self._kept[columns]
        seeds, signs = self._columns.take(columns)
        arrays = self.capture(self._model, [seeds.to(self._loss.outputs.dtype)], self.everything, True)
        block = Block(arrays, signs.to(self.layout.working))
        if self._keeps_columns:
            self._kept[columns] = block
        return block

    def _blocks(self) -> Iterator[Block]:
        with Progress(self.width) as progress:
            yield from map(self._block, progress.over(self.width, self._step))

    def _pairs(self) -> Iterator[tuple[tuple[range, Block], tuple[range, Block]]]:
        """Each pair of blocks once."""
        chunks = self._chunks()
        with Progress(sum(chunk.stop for chunk in chunks)) as progress:
            for rows in chunks:
                first = self._block(rows)
                for columns in progress.over(rows.stop, self._step):
                    yield (rows, first), (columns, first if columns == rows else self._block(columns))

    def _gram(self, first: Block, second: Block, only: int | None) -> Tensor:
        """(example, column of the first, column of the second)."""
        gram = self.zeros(len(first.signs), len(second.signs))
        for position, (left, right) in enumerate(zip(first.arrays, second.arrays, strict=True)):
            if left is not None and right is not None and only in (None, position):
                left, right = aligned(left, right, 2, 2)
                column, example, *axes = left.indices
                equation = left.indices, ("other", example, *axes), (example, column, "other")
                gram += (
                    product(left, right, equation, self.layout.leaves[position].working).run().to(gram.device)
                )
        return gram

    def _products_without_columns(self, vectors: Vectors, seed: Tensor, transposed: Arrays) -> Arrays:
        """Jᵀ·(Z·(J·v)), for outputs with many entries. J·v is the derivative of ⟨Jᵀ·r, v⟩ by r."""
        with torch.enable_grad():
            linear = self.inner(transposed, 1, vectors)
        (pushed,) = Capture([linear], [ONE_EACH], self.count, [seed]).summed([torch.ones_like(linear)])
        if pushed is None:
            return [None] * len(self.tensors)
        return self.capture(self._model, [self._loss.times(pushed[None])[0]], self.everything, False)

    @cached_property
    def _transposed(self) -> tuple[Tensor, Arrays] | None:
        """Some r, and Jᵀ·r with its graph. None if the model cannot be differentiated twice."""
        seed = self._generic_seed().requires_grad_()
        try:
            require_twice_differentiable(self._model.graph)
            return seed, self._model.run([seed], Options(create_graph=True, report=self.report)).gradients
        except ExgradError:
            return None
