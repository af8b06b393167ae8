"""Rows of the true Hessian, from second-order passes that serve all examples at once.

A parameter's gradient is a function F of some per-example tensors, such as δ and a layer's input. So its rows
of the Hessian are Σ_c L_c·R_cᵀ over those tensors' entries c, where L_c = ∂F/∂c, and R_c is the per-example
gradient of c itself. Where the parameter has fewer entries than they have, the tensor is the gradient itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.capture import Capture
from exgrad.capture.terms import COLUMN
from exgrad.curvature.cost import Advance, Stage, chunks, columns_per_pass
from exgrad.curvature.hessian_sqrt import Entries
from exgrad.curvature.matrices import Matrices
from exgrad.curvature.summands import Arrays, Summand, product
from exgrad.einsum.expression import Einsum
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.operands import tensors_of
from exgrad.einsum.sums import EinsumSum


class VaryingFactor(NamedTuple):
    """A tensor that the gradient is made from, and where it stands in the gradient's terms."""

    tensor: Tensor
    stride: int
    term: int = 0
    operand: int = 0


class HessianRows:
    """One parameter's rows, in the columns at ``positions``. ``varies`` tells if a tensor depends on those."""

    def __init__(
        self,
        matrices: Matrices,
        position: int,
        gradient: EinsumSum,
        positions: Sequence[int],
        varies: Callable[[Tensor], bool],
    ) -> None:
        self._matrices, self._position, self._positions = matrices, position, positions
        self._leaf, self._gradient = matrices.leaves[position], gradient
        self._targets = [matrices.tensors[at] for at in positions]
        factors = _find_factors(gradient, varies)
        self._entries = sum(factor.tensor.numel() for factor in factors or ())
        self._materialized = factors is None or self._entries >= prod(gradient.shape)
        self._factors = factors or []

    def stage(self, quantity: str) -> Stage:
        run, each, number = (self._squares, "two", 2) if quantity == "fro" else (self._diagonal, "one", 1)
        if self._materialized:
            return Stage(f"{self._leaf.name}: one for each entry", self._leaf.size, run)
        work = f"{self._leaf.name}: {each} for each entry of an example's factors of the gradient"
        return Stage(work, number * (self._entries // self._matrices.count), run)

    def _diagonal(self, advance: Advance) -> Iterator[Summand]:
        for columns, left, rights in self._chunks(advance):
            if right := rights.get(self._position):
                left_axes = "cn" if left else "c"
                yield Summand(self._position, left or _unit_vectors(columns, right), right, left_axes)

    def _squares(self, advance: Advance) -> Iterator[Tensor]:
        """Σ_c ⟨R_c, Σ_d ⟨L_c, L_d⟩·R_d⟩. The inner sum is one more pass, or R_c if the L are unit vectors."""
        matrices = self._matrices
        tensors, strides = [f.tensor for f in self._factors], [f.stride for f in self._factors]
        together = None if self._materialized else Capture(tensors, strides, matrices.count, self._targets)
        for _, left, rights in self._chunks(advance):
            if left is None or together is None:
                yield from matrices.squared_norms(rights, kept=(1,)).values()
                continue
            mixed = matrices.run(together, self._gram_rows(left), self._positions, columns=True)
            advance(left.shape[0])
            for at in sorted(rights.keys() & mixed.keys()):
                yield matrices.contract("cn,cn->n", at, rights[at], mixed[at])

    def _chunks(self, advance: Advance) -> Iterator[tuple[slice, EinsumSum | None, Arrays]]:
        """Chunks of columns, with their L (None for unit vectors) and their R."""
        matrices, factors = self._matrices, self._factors
        if self._materialized:
            with torch.enable_grad():
                factors = [VaryingFactor(self._gradient.dense(self._leaf.working), self._leaf.size)]
        for factor in factors:
            tensor = factor.tensor
            entries = Entries(factor.stride, tuple(tensor.shape), matrices.count, tensor.device)
            capture = Capture([tensor], [factor.stride], matrices.count, self._targets)
            for columns in chunks(entries.width, columns_per_pass(capture, tensor.itemsize), advance):
                basis = entries.scatter(entries.basis(columns, tensor.dtype))
                rights = matrices.run(capture, [basis], self._positions, columns=True)
                yield columns, None if self._materialized else self._replaced(factor, basis), rights

    def _replaced(self, factor: VaryingFactor, stack: Tensor) -> EinsumSum:
        """The factor's term as a constant, with a stack of tensors instead of the factor."""
        term = self._gradient.terms[factor.term].map(Tensor.detach)
        factors = list(term.factors())
        factors[factor.operand] = stack, (COLUMN, *term.inputs[factor.operand])
        return EinsumSum([Einsum.of((COLUMN, *term.output), *factors)])

    def _gram_rows(self, left: EinsumSum) -> list[Tensor]:
        """⟨L_c, L_d⟩ for all d, as one tensor for each factor: the derivative of ⟨F, L_c⟩."""
        rows: list[Tensor] = []
        for factor in self._factors:
            with torch.enable_grad():
                stack = factor.tensor.new_zeros(left.shape[0], *factor.tensor.shape).requires_grad_()
                inner = product("cn,cn->", self._replaced(factor, stack), left, self._leaf.working)
                rows += torch.autograd.grad(inner, stack)
        return rows


def _find_factors(gradient: EinsumSum, varies: Callable[[Tensor], bool]) -> list[VaryingFactor] | None:
    """None if a factor that varies is not a plain tensor with an axis for the examples."""
    factors = []
    for term_number, term in enumerate(gradient.terms):
        for number, (operand, axes) in enumerate(term.factors()):
            if not any(map(varies, tensors_of(operand))):
                continue
            if not isinstance(operand, Tensor) or term.output[0] not in axes:
                return None
            stride = prod(operand.shape[axes.index(term.output[0]) + 1 :])
            factors.append(VaryingFactor(operand, stride, term_number, number))
    return factors


def _unit_vectors(columns: slice, like: EinsumSum) -> EinsumSum:
    """(column, *axes), with one-hot rows along each axis, so that a product with them only picks entries."""
    (column, _, *axes), shape = like.indices, like.shape[2:]
    entries = torch.arange(columns.start, columns.stop, device=like.device)
    ids = torch.unravel_index(entries, shape) if axes else ()
    rows = [(OneHot(at, size), (column, axis)) for at, size, axis in zip(ids, shape, axes, strict=True)]
    ones = torch.ones(len(entries), device=like.device)
    return EinsumSum([Einsum.of((column, *axes), *rows, (ones, (column,)))])
