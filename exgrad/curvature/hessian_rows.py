"""Rows of the true Hessian, from second-order passes that serve all examples at once.

A parameter's gradient is a function F of some per-example tensors, such as δ and a layer's input. So its rows
of the Hessian are Σ_c L_c·R_cᵀ over those tensors' entries c, where L_c = ∂F/∂c, and R_c is the per-example
gradient of c itself. Where the parameter has fewer entries than they have, the tensor is the gradient itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.capture import Capture
from exgrad.capture.terms import COLUMN
from exgrad.curvature.hessian_sqrt import Entries
from exgrad.curvature.matrices import Arrays, DiagonalPart, Matrices, columns_per_pass, product
from exgrad.curvature.plan import Stage
from exgrad.curvature.progress import Progress
from exgrad.einsum.expression import Einsum
from exgrad.einsum.norms import square, squared_norms
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.operands import tensors_of
from exgrad.einsum.reshaping import aligned
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.topology import Mask


class VaryingFactor(NamedTuple):
    """A tensor that the gradient is made from, and where it stands in the gradient's terms."""

    tensor: Tensor
    stride: int
    term: int = 0
    place: int = 0


class HessianRows:
    """One parameter's rows, in the columns of the parameters at ``positions``."""

    def __init__(
        self,
        matrices: Matrices,
        position: int,
        gradient: EinsumSum,
        positions: Sequence[int],
        reaches: Mapping[int, Mask],
    ) -> None:
        """``reaches`` has the parameters that each of the gradient's tensors depends on, by its identity."""
        self._matrices, self._position, self._positions = matrices, position, positions
        self._leaf, self._gradient = matrices.layout.leaves[position], gradient
        self._targets = [matrices.tensors[at] for at in positions]
        wanted = sum(1 << at for at in positions)
        factors = _find_factors(gradient, lambda tensor: bool(reaches[id(tensor)] & wanted))
        entries = sum(factor.tensor.numel() for factor in factors or ())
        self._materialized, self._factors = factors is None or entries >= prod(gradient.shape), factors or []
        self.columns = self._leaf.size if self._materialized else entries // matrices.count

    def stage(self, quantity: str) -> Stage:
        if self._materialized:
            return Stage(f"{self._leaf.name}: one for each entry", self.columns)
        each, number = ("two", 2) if quantity == "fro" else ("one", 1)
        work = f"{self._leaf.name}: {each} for each entry of an example's factors of the gradient"
        return Stage(work, number * self.columns)

    def diagonal(self, progress: Progress) -> Iterator[DiagonalPart]:
        for columns, left, rights in self._chunks(progress):
            if (right := rights[self._position]) is None:
                continue
            if left is None:
                yield DiagonalPart(self._position, _unit_vectors(columns, right), right)
            else:
                yield DiagonalPart.of(self._position, left, right)

    def squared_frobenius(self, progress: Progress) -> Tensor:
        """Σ_c ⟨R_c, Σ_d ⟨L_c, L_d⟩·R_d⟩. The inner sum is one more pass, or R_c if the L are unit vectors."""
        matrices, total, leaves = self._matrices, self._matrices.zeros(), self._matrices.layout.leaves
        tensors, strides = [f.tensor for f in self._factors], [f.stride for f in self._factors]
        together = None if self._materialized else Capture(tensors, strides, matrices.count, self._targets)
        for _, left, rights in self._chunks(progress):
            present = [(right, at) for at, right in enumerate(rights) if right is not None]
            if left is None or together is None:
                squares = squared_norms([square(right, (1,), leaves[at].working) for right, at in present])
                total += sum(values.to(total.device) for values, _ in squares)
                continue
            mixed = matrices.capture(together, self._gram_rows(left), self._positions, columns=True)
            progress.skip(left.shape[0])
            for right, at in present:
                if (other := mixed[at]) is not None:
                    right, other = aligned(right, other, 2, 2)
                    equation = right.indices, right.indices, right.indices[1:2]
                    total += product(right, other, equation, leaves[at].working).run().to(total.device)
        return total

    def _chunks(self, progress: Progress) -> Iterator[tuple[range, EinsumSum | None, Arrays]]:
        """Chunks of columns, with their L (None for unit vectors) and their R."""
        matrices, factors, size = self._matrices, self._factors, self._leaf.size
        if self._materialized:
            with torch.enable_grad():
                dense = self._gradient.dense(self._leaf.working)
            factors = [VaryingFactor(dense, size)]
        for factor in factors:
            tensor = factor.tensor
            entries = Entries(factor.stride, tuple(tensor.shape), matrices.count, tensor.device)
            capture = Capture([tensor], [factor.stride], matrices.count, self._targets)
            for columns in progress.over(entries.width, columns_per_pass(capture, tensor.dtype.itemsize)):
                basis = entries.scatter(entries.basis(columns, tensor.dtype))
                rights = matrices.capture(capture, [basis], self._positions, columns=True)
                yield columns, None if self._materialized else self._replaced(factor, basis), rights

    def _replaced(self, factor: VaryingFactor, stack: Tensor) -> EinsumSum:
        """The factor's term as a constant, with a stack of tensors in the factor's place."""
        term = self._gradient.terms[factor.term].map(Tensor.detach)
        factors = list(term.factors())
        factors[factor.place] = stack, (COLUMN, *term.inputs[factor.place])
        return EinsumSum([Einsum.of((COLUMN, *term.output), *factors)])

    def _gram_rows(self, left: EinsumSum) -> list[Tensor]:
        """⟨L_c, L_d⟩ for all d, as one tensor for each factor: the derivative of ⟨F, L_c⟩."""
        rows: list[Tensor] = []
        for factor in self._factors:
            with torch.enable_grad():
                stack = factor.tensor.new_zeros(left.shape[0], *factor.tensor.shape).requires_grad_()
                varied = self._replaced(factor, stack)
                inner = product(varied, left, (varied.indices, varied.indices, ()), self._leaf.working)
                rows += torch.autograd.grad(inner.run(), stack)
        return rows


def _find_factors(gradient: EinsumSum, varies: Callable[[Tensor], bool]) -> list[VaryingFactor] | None:
    """None if a factor that varies is not a plain tensor with an axis for the examples."""
    factors = []
    for number, term in enumerate(gradient.terms):
        for place, (operand, axes) in enumerate(term.factors()):
            if not any(map(varies, tensors_of(operand))):
                continue
            if not isinstance(operand, Tensor) or term.output[0] not in axes:
                return None
            stride = prod(operand.shape[axes.index(term.output[0]) + 1 :])
            factors.append(VaryingFactor(operand, stride, number, place))
    return factors


def _unit_vectors(columns: range, like: EinsumSum) -> EinsumSum:
    """(column, *axes), with one-hot rows along each axis, so that a product with them only picks entries."""
    column, _, *axes = like.indices
    places = torch.arange(columns.start, columns.stop, device=like.device)
    ids = torch.unravel_index(places, like.shape[2:]) if axes else ()
    rows = [
        (OneHot(at, size), (column, axis)) for at, size, axis in zip(ids, like.shape[2:], axes, strict=True)
    ]
    return EinsumSum(
        [Einsum.of((column, *axes), *rows, (torch.ones(len(columns), device=like.device), (column,)))]
    )
