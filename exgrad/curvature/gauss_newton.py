"""J_iᵀ·Z_i·J_i = Σ_c sign_ci · u_ci · u_ciᵀ, with u = Jᵀ·r for the columns r of Z's square root."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from exgrad.capture import Capture, Options
from exgrad.capture.mixing import has_batch_statistics
from exgrad.checks import require_memory
from exgrad.curvature.cost import Stage, chunks, columns_per_pass, entries_per_column, exact_bar, iteration
from exgrad.curvature.hessian_sqrt import HessianSqrt, eigh
from exgrad.curvature.loss_hessian import LossHessian, SampledSqrt
from exgrad.curvature.matrices import Matrices, Samples, Vectors
from exgrad.curvature.summands import Arrays, Summand, entrywise_products, signed_squares
from exgrad.einsum.expression import Einsum
from exgrad.einsum.reshaping import interleaved, with_common_shape
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Layout
from exgrad.ops.custom import require_twice_differentiable
from exgrad.ownership.structure import Mixing

_KEPT_BYTES = 2**30  # columns that take more are pushed back again for each use
_LARGEST_GRAM = 1024  # with more columns, iterating is cheaper than the eigenvalues of their Gram matrix


class GaussNewton(Matrices):
    can_split = True

    def __init__(
        self,
        layout: Layout,
        tensors: Sequence[Tensor],
        loss: LossHessian,
        samples: int | None,
        seed: int,
        mixing: Mixing = "exact",
    ) -> None:
        super().__init__(layout, tensors, loss.count)
        self._loss, self._samples, self._seed, self.is_exact = loss, samples, seed, samples is None
        self._model = model = Capture([loss.outputs], [loss.owners], loss.count, tensors, mixing)
        if model.is_empty:
            raise ExgradError(
                "outputs does not depend on anything in wrt. Pass outputs that come after the parameters."
            )
        self._kept: dict[tuple[int, int], Arrays] = {}
        self._column_bytes = (entries_per_column(model) + loss.outputs.numel()) * self.dtype.itemsize
        self._step = columns_per_pass(model, self.dtype.itemsize, loss.outputs.numel())
        # Samples, and shares of a pass through batch statistics, are defined by their columns.
        needs_columns = not self.is_exact or (mixing == "split" and has_batch_statistics(model.graph))
        self._avoids_columns = not needs_columns and loss.entries.width > self._step

    @property
    def width(self) -> int:
        """The number of columns."""
        return self._loss.width if self.is_exact else len(self._sqrt.signs)

    def stages(self, quantity: str) -> list[Stage]:
        if quantity != "spectral" or self.width <= _LARGEST_GRAM:
            stages = [Stage("a column of the square root of the loss's Hessian each", self.width)]
            if quantity in ("fro", "spectral") and not self._keeps_columns:
                again = sum(range(0, self.width, self._step))
                stages.append(Stage("earlier columns again, since not all fit in memory", again))
        elif self._avoids_columns and self._transposed:
            stages = [iteration(self.layout.size, self.dtype, passes_per_product=2)]
        elif self._keeps_columns:
            stages = [Stage("a column each, kept for an iteration that takes no more passes", self.width)]
        else:
            stages = [iteration(self.layout.size, self.dtype, passes_per_product=self.width)]
        model = self._model
        if not model.is_plainly_fast and model.run([self._any_seed()], Options(strict=True)).findings.slow:
            looped = self.count * sum(stage.passes for stage in stages)
            stages.append(Stage("all of these once more for each example, on the slow path", looped))
        return stages

    def scratch_bytes(self, quantity: str) -> int:
        # A column is held as the δs of the layers that use parameters. One batch of them is in the making besides.
        width, uses = self.width, self._model.division(at_this_point=True).boundary.uses
        deltas = sum(prod(shape) for at in uses for shape in self._model.graph.nodes[at].shapes)
        columns = min(width, self._step) + (width if self._keeps_columns else self._step)
        grams = 3 * self.count * width**2 if quantity == "spectral" and width <= _LARGEST_GRAM else 0
        return (columns * deltas + grams) * self.dtype.itemsize

    def cheaper_call(self, quantity: str) -> str | None:
        if quantity == "fro":
            return 'estimate("fro", probes=16)'
        return "gauss_newton(..., samples=4)" if self.is_exact and quantity != "spectral" else None

    def products(self, vectors: Vectors) -> Arrays:
        if self._avoids_columns and self._transposed:
            # Jᵀ·(Z·(J·v)), for outputs with many entries. J·v is the derivative of ⟨Jᵀ·r, v⟩ by r.
            seed, transposed = self._transposed
            linear, ones = self.slopes(transposed, vectors, [seed])
            (pushed,) = linear.summed([ones])
            return {} if pushed is None else self._pulled(self._loss.times(pushed[None])[0], columns=False)
        terms: dict[int, list[Einsum]] = defaultdict(list)
        for arrays, signs in self._batches():
            weights = signs * self.inner(arrays, vectors, "cn")
            for at, array in arrays.items():
                terms[at] += array.scaled(weights).keeping(slice(1, None)).terms
        return {at: EinsumSum(with_common_shape(found, 1, found[0].shape[1:])) for at, found in terms.items()}

    def diagonal(self) -> Iterator[Summand]:
        for arrays, signs in self._batches():
            yield from signed_squares(arrays, signs)

    def samples(self, probes: int, seed: int) -> Samples:
        """A matrix that is sampled itself, or has no more columns than there are probes, is taken exactly."""
        if not self.is_exact or self.width <= probes:
            return Samples(self.diagonal())
        sqrt = self._loss.sampled(probes, seed)
        each = len(sqrt.signs) // probes

        def draw(chunk: slice) -> list[Summand]:
            """A probe is one sampled column u, or two of opposite signs, with u₊² − u₋² = (u₊ + u₋)·(u₊ − u₋)."""
            seeds = sqrt.take(slice(each * chunk.start, each * chunk.stop))
            sides = [seeds] if each == 1 else [seeds[::2] + seeds[1::2], seeds[::2] - seeds[1::2]]
            found = [self._pulled(side) for side in sides]
            return entrywise_products(found[0], found[-1])

        return Samples((), draw, columns_per_pass(self._model, self.dtype.itemsize))

    def traces(self) -> Tensor:
        traces = self.zeros(len(self.tensors))
        for arrays, signs in self._batches():
            for at, squares in self.squared_norms(arrays, kept=(0, 1)).items():
                traces[:, at] += (signs.to(self.device) * squares).sum(0)
        return traces

    def squared_frobenius(self, positions: Sequence[int]) -> Tensor:
        total, signs = self.zeros(), self._signs.T
        for rows, columns, gram in self._grams(positions):
            signed = gram.square() * signs[:, rows, None] * signs[:, None, columns]
            total += signed.sum((1, 2)) * (1 if rows == columns else 2)
        return total

    def spectral_norms(self, positions: Sequence[int]) -> Tensor:
        if self.width > _LARGEST_GRAM:
            return super().spectral_norms(positions)
        return self.eigensystem(positions)[0].abs().amax(1)

    def eigensystem(self, positions: Sequence[int]) -> tuple[Tensor, Tensor]:
        """With K = UᵀU = B·Bᵀ, an eigenpair (λ, e) of Bᵀ·S·B gives U·S·Uᵀ the eigenvector U·S·B·e / λ.

        Returns each λ as (example, rank), and S·B·e as (example, column, rank).
        """
        gram = self.zeros(self.width, self.width)
        for rows, columns, block in self._grams(positions):
            gram[:, rows, columns], gram[:, columns, rows] = block, block.mT
        values, vectors = eigh(gram)
        half = vectors.mul_(values.clamp_min(0).sqrt()[:, None])
        if not (self._signs < 0).any():
            return values, half
        signed = self._signs.T[:, :, None].to(half) * half
        values, vectors = eigh(half.mT @ signed)
        return values, signed @ vectors

    def combined(self, weights: Tensor) -> Arrays:
        """Σ_c weights[i, c] · u_ci, from one pass."""
        entries = self._loss.entries
        seed = self.zeros(entries.width).to(entries.device)
        for chunk in chunks(self.width, self._step):
            seed += (entries.gather(self._sqrt.take(chunk)) * weights.T[chunk, :, None].to(seed)).sum(0)
        return self._pulled(entries.scatter(seed[None])[0], columns=False)

    def columns(self) -> tuple[Gradients, Tensor]:
        """All columns at once, each example's in turn along one axis."""
        size = 2 * self.width * self._column_bytes
        require_memory(size, self.device, "Holding all columns", "Pass samples= to gauss_newton.")
        arrays = {at: interleaved(array) for at, array in self._batch(slice(0, self.width)).items()}
        signs = self._signs.T.clone(memory_format=torch.contiguous_format)
        return self.gradients(arrays, count=signs.numel()), signs

    def column_losses(self, column: int) -> tuple[Tensor, Tensor]:
        """For one column r, the numbers ⟨r_i, outputs_i⟩, whose gradients are the u_i, and their signs."""
        seeds = self._sqrt.take(slice(column, column + 1)).detach().to(self._loss.outputs.dtype)
        with torch.enable_grad():
            products = self._loss.entries.gather(seeds * self._loss.outputs)
            return products.squeeze(0).sum(1), self._sqrt.signs[column]

    @cached_property
    def _sqrt(self) -> HessianSqrt | SampledSqrt:
        return self._loss.sqrt if self._samples is None else self._loss.sampled(self._samples, self._seed)

    @property
    def _signs(self) -> Tensor:
        return self._sqrt.signs.to(self.dtype)

    @property
    def _keeps_columns(self) -> bool:
        return self.width * self._column_bytes <= _KEPT_BYTES

    def _pulled(self, seeds: Tensor, columns: bool = True) -> Arrays:
        """Jᵀ·seeds."""
        return self.run(self._model, [seeds.to(self._loss.outputs.dtype)], self.everything, columns=columns)

    def _batch(self, columns: slice) -> Arrays:
        """These columns u, as (column, example, *axes)."""
        key = columns.start, columns.stop
        arrays = self._kept[key] if key in self._kept else self._pulled(self._sqrt.take(columns))
        if self._keeps_columns:
            self._kept[key] = arrays
        return arrays

    def _batches(self) -> Iterator[tuple[Arrays, Tensor]]:
        """With their signs (column, example)."""
        with exact_bar(self.width) as advance:
            for chunk in chunks(self.width, self._step, advance):
                yield self._batch(chunk), self._signs[chunk]

    def _grams(self, positions: Sequence[int]) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each pair of batches once, with their inner products (example, column of one, column of the other)."""
        with exact_bar(self.width + sum(range(0, self.width, self._step))) as advance:
            for rows in chunks(self.width, self._step):
                first = self._batch(rows)
                for columns in chunks(rows.stop, self._step, advance):
                    second = first if columns == rows else self._batch(columns)
                    gram = self.zeros(rows.stop - rows.start, columns.stop - columns.start)
                    for at in sorted(first.keys() & second.keys() & set(positions)):
                        gram += self.contract("cn,dn->ncd", at, first[at], second[at])
                    yield rows, columns, gram

    def _any_seed(self) -> Tensor:
        outputs, generator = self._loss.outputs, torch.Generator().manual_seed(0)
        return torch.randn(outputs.shape, generator=generator, device="cpu").to(outputs)

    @cached_property
    def _transposed(self) -> tuple[Tensor, Arrays] | None:
        """Some r, and Jᵀ·r with its graph. None if the model cannot be differentiated twice."""
        seed = self._any_seed().requires_grad_()
        try:
            require_twice_differentiable(self._model.graph)
            return seed, self.run(self._model, [seed], self.everything, create_graph=True)
        except ExgradError:
            return None
