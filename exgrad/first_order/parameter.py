"""One parameter's per-example gradients, and the products of them that quantities are made from."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from exgrad.einsum.cost import Budget
from exgrad.einsum.expression import Indices
from exgrad.einsum.memory import allocate
from exgrad.einsum.norms import Squares, have_large_factors, square, squared_norms
from exgrad.einsum.pairs import LONG_ROW
from exgrad.einsum.plan import Plan
from exgrad.einsum.product import Product
from exgrad.einsum.reshaping import aligned
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.trees import Leaf

Work: TypeAlias = Product | EinsumSum  # unevaluated, and so both something to run and something to describe


class ParameterGradients:
    """``array`` is ``(example, *axes)``, unevaluated. Its axes split those of the parameter.

    A bundle of small parameters counts as one, and lists their positions as its ``members``.
    """

    __slots__ = "_squares", "array", "leaf", "max_bytes", "members", "position"

    def __init__(
        self, position: int, leaf: Leaf, array: EinsumSum, max_bytes: int, members: Sequence[int] = ()
    ) -> None:
        self.position, self.leaf, self.array = position, leaf, array
        self.max_bytes, self.members = max_bytes, members
        self._squares: Squares | None = None  # kept for clipping, and to guard other products

    @property
    def example(self) -> str:
        return self.array.indices[0]

    @property
    def axes(self) -> Indices:
        return self.array.indices[1:]

    @property
    def sides(self) -> tuple[Indices, Indices]:
        """The axes that make the rows, and the columns, of the parameter seen as ``(shape[0], -1)``."""
        rows, shape = self.leaf.sides[0], self.array.shape[1:]
        count = next(count for count in range(len(shape) + 1) if prod(shape[:count]) == rows)
        return self.axes[:count], self.axes[count:]

    @property
    def budget(self) -> Budget:
        return self.array.budget(self.leaf.working, self.max_bytes)

    def with_array(self, array: EinsumSum) -> ParameterGradients:
        return ParameterGradients(self.position, self.leaf, array, self.max_bytes, self.members)

    def evaluate(self, work: Work) -> Tensor:
        return work.run() if isinstance(work, Product) else work.dense(self.leaf.working, self.max_bytes)

    def square(self) -> Product:
        """Each example's squared norm, not yet evaluated."""
        return square(self.array, (0,), self.leaf.working, self.max_bytes)

    def times(self, other: EinsumSum, indices: Indices, output: Indices) -> Product:
        """The einsum of these gradients and another array, whose indices are ``indices``."""
        return Product(
            self.array, other, (self.array.indices, indices, output), self.leaf.working, self.max_bytes
        )

    def times_itself(self, indices: Indices, output: Indices) -> Product:
        return self._guarded(self.times(self.array, indices, output), self)

    def entry_squares(self) -> Product:
        """Σ_i g_i², entry by entry. An accelerator balances the factors if it can, since the guard makes it wait."""
        product = self.times(self.array, self.array.indices, self.axes)
        if self.array.device.type == "cpu" or not (product.route.factored and self._is_outer_product):
            return self._guarded(product, self)
        balanced = self.with_array(self._balanced())
        return balanced.times(balanced.array, self.array.indices, self.axes)

    def inner_products(self, other: ParameterGradients) -> Product:
        """(example, the other's example). The two may split the parameter's axes in different ways."""
        device = self.array.device
        theirs = other.array if other.array.device == device else other.array.map(lambda t: t.to(device))
        left, right = aligned(self.array, theirs, 1, 1)
        equation = left.indices, ("other", *left.indices[1:]), (left.indices[0], "other")
        return self._guarded(Product(left, right, equation, self.leaf.working, self.max_bytes), other)

    def write(self, out: Tensor) -> None:
        """The gradients themselves, into ``(N, *shape)`` of any dtype and layout."""
        dtype = self.leaf.working
        if out.dtype == dtype and out[0].is_contiguous():
            self.array.materialize(self.budget, out.view(self.array.shape))
            return
        step = max(1, self.max_bytes // 2 // (out[0].numel() * dtype.itemsize))
        for start in range(0, len(out), step):
            window = out[start : start + step]
            window.copy_(
                self.array.narrow(0, start, len(window)).dense(dtype, self.max_bytes // 2).reshape_as(window)
            )

    @property
    def _is_outer_product(self) -> bool:
        return self.array.terms[0].is_plain and not self.array.can_cancel

    def _balanced(self) -> EinsumSum:
        """With the factors' sizes as one more factor, no square leaves the range unless the result does."""
        term, dtype = self.array.terms[0], self.leaf.working
        shared = tuple(
            [i for i in term.output if i == self.example or sum(i in own for own in term.inputs) > 1]
        )
        peaks, units = [], []
        for factor, indices in zip(term.tensors(), term.inputs, strict=True):
            peak = factor.detach().to(dtype).abs()
            if own := [dim for dim, index in enumerate(indices) if index not in shared]:
                peak = peak.amax(own, keepdim=True)
            peaks.append(peak.nan_to_num(1, 1).clamp(min=torch.finfo(dtype).tiny))
            units.append(factor / peaks[-1])
        sizes = EinsumSum([term._replace(operands=tuple(peaks), output=shared)]).dense(dtype)
        return EinsumSum([term._replace(operands=tuple(units)).times(sizes, shared)])

    def _guarded(self, product: Product, other: ParameterGradients) -> Product:
        """The planner's choice, unless that is the factored route and it may lose digits."""
        risky = product.route.factored and (
            self._loses_digits() or (other is not self and other._loses_digits())
        )
        return product.materialized() if risky else product

    def _loses_digits(self) -> bool:
        """Without cancellation it takes a large factor, which is quicker to rule out than the norms are to check."""
        array = self.array
        may = (
            self._squares or array.can_cancel or have_large_factors([array.tensors()], [self.leaf.working])[0]
        )
        return bool(may) and not squares_of([self])[0].are_sound


def squares_of(parameters: Sequence[ParameterGradients]) -> list[Squares]:
    """The squared norms of each, for parameters of one batch."""
    missing = [g for g in parameters if g._squares is None]
    found = dict(zip(missing, squared_norms(list(map(ParameterGradients.square, missing))), strict=True))
    for g, squares in found.items():
        if torch.is_grad_enabled() or not g.array.requires_grad:  # or a later call may want their graph
            g._squares = squares
    return [g._squares or found[g] for g in parameters]


def guard_together(parameters: Sequence[ParameterGradients], by_entry: bool = False) -> None:
    """Before products of each with itself. An accelerator then waits once for all their guards, and not for each."""
    away = [g for g in parameters if not g.array.tensors()[0].is_cpu and g.array.stored is None]
    if by_entry:
        away = [g for g in away if g.times(g.array, g.array.indices, g.axes).route.factored]
        away = [g for g in away if not g._is_outer_product]
    if away:
        squares_of(away)


def sum_and_squares(squares: Product, centre: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Σ g_i and Σ g_i², about ``centre`` if given, from the same slices of the materialized route of the latter."""
    ((plan, operands),) = squares.plans()
    assert isinstance(plan, Plan)
    shape, budget = squares.left.shape[1:], squares.budget._replace(max_bytes=squares.budget.max_bytes // 2)
    results = [allocate(shape, budget.dtype, budget.device).zero_() for _ in range(2)]
    centres = [] if centre is None else [centre.to(budget.dtype).view(shape)]
    for (piece, _), (summed, squared, *middle), _ in plan.slices(operands, results + centres):
        block = piece.to(budget.dtype, copy=True) if isinstance(piece, Tensor) else piece.materialize(budget)
        if middle:
            block -= middle[0]
        if block.is_cpu and summed.numel() >= LONG_ROW:  # each row is used twice while it is in cache
            for row in range(len(block)):
                summed += block[row]
                squared.addcmul_(block[row], block[row])
        else:
            summed += block.sum(0)
            squared += block.square_().sum(0)
        del block  # before the next is made
    return results[0], results[1]
