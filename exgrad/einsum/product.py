"""The product of two unevaluated sums, by the cheaper of two routes.

*Factored:* multiply out, and plan each pair of terms as one einsum. *Materialized:* compute slices of both sums,
and multiply those. Ghost norms and products of Gram matrices are orders that the planner finds on the first route.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import isqrt, prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.cache import Cache
from exgrad.einsum.cost import DEFAULT_MAX_BYTES, Budget, Cost
from exgrad.einsum.expression import Einsum, Indices
from exgrad.einsum.operands import Operand
from exgrad.einsum.plan import AnyPlan, add_up, plan_for
from exgrad.einsum.sums import EinsumSum

_CLEAR_WIN = 1.25
_MOST_PAIRS = 64  # planning more pairs of terms takes longer than materializing the sums


class Route(NamedTuple):
    factored: bool
    plans: list[AnyPlan]
    cost: Cost
    # A factored square that can cancel is compared with each term times itself, position by position.
    uncancelled: Sequence[AnyPlan] = ()
    paired: bool = False  # or its one plan keeps the positions of both sides, and the diagonal is that


class Product:
    """``einsum(left_indices, right_indices -> output)`` of two sums. ``materialized`` forbids the factored route."""

    def __init__(
        self,
        left: EinsumSum,
        right: EinsumSum,
        equation: tuple[Indices, Indices, Indices],
        dtype: torch.dtype,
        max_bytes: int = DEFAULT_MAX_BYTES,
        materialized: bool = False,
    ) -> None:
        self.left, self.right, self.equation = left, right, equation
        needs_graph = left.requires_grad or (right is not left and right.requires_grad)
        self.budget = Budget(dtype, left.device, max_bytes, needs_graph and torch.is_grad_enabled())
        key = left.signature, left is right or right.signature, equation, self.budget, materialized
        self.route = _routes.get(key, self._choose, materialized)

    def materialized(self) -> Product:
        return Product(self.left, self.right, self.equation, self.budget.dtype, self.budget.max_bytes, True)

    def plans(self) -> list[tuple[AnyPlan, Sequence[Operand]]]:
        if not self.route.factored:
            return [(self.route.plans[0], self._whole_operands())]
        pairs = [left.operands + right.operands for left in self.left.terms for right in self.right.terms]
        return list(zip(self.route.plans, pairs, strict=True))

    def run(self, onto: Tensor | None = None) -> Tensor:
        """The result, added to ``onto`` if that is given."""
        if not self.route.paired:
            return add_up(self.plans(), onto, add=onto is not None)
        result = self.run_with_uncancelled()[0]
        return result if onto is None else onto.add_(result)

    def run_with_uncancelled(self) -> tuple[Tensor, Tensor | None]:
        """A square, and the size that it would have without cancellation, if the route can suffer from that."""
        if self.route.paired:
            pairs = add_up(self.plans()).flatten(len(self.equation[2]))
            return pairs.sum(-1), pairs[..., :: isqrt(pairs.shape[-1]) + 1].sum(-1)
        if not self.route.uncancelled:
            return add_up(self.plans()), None
        twins = [term.operands * 2 for term in self.left.terms]
        return add_up(self.plans()), add_up(list(zip(self.route.uncancelled, twins, strict=True)))

    def _whole_operands(self) -> tuple[Operand, Operand]:
        left, right = self.left.stored, self.right.stored
        return self.left if left is None else left, self.right if right is None else right

    def _choose(self, materialized: bool) -> Route:
        plan = plan_for(Einsum(self._whole_operands(), self.equation[:2], self.equation[2]), self.budget)
        whole = Route(False, [plan], plan.cost)
        nothing_to_factor = self.left.stored is not None and self.right.stored is not None
        if materialized or nothing_to_factor or len(self.left.terms) * len(self.right.terms) > _MOST_PAIRS:
            return whole
        factored = min(self._factored_routes(), key=self._rank)
        # A factored product that can cancel may have to be checked or redone, so it has to win clearly.
        handicap = _CLEAR_WIN if self.left.can_cancel else 1
        return factored if self._rank(factored, handicap) < self._rank(whole) else whole

    def _rank(self, route: Route, handicap: float = 1) -> tuple[bool, float]:
        return route.cost.scratch > self.budget.max_bytes, self.budget.time(route.cost) * handicap

    def _factored_routes(self) -> Iterator[Route]:
        left_indices, right_indices, output = self.equation
        lefts = [term.relabel(left_indices, right_indices) for term in self.left.terms]
        einsums = []
        for i, left in enumerate(lefts):
            for j, right in enumerate(self.right.terms):
                if self.left is not self.right or i != j:  # a route's key does not tell what two terms share
                    right = right.rounded()
                einsums.append(left.join(right.relabel(right_indices, left.indices), output))
        plans, checks = [plan_for(einsum, self.budget) for einsum in einsums], []
        if self.left is self.right and left_indices == right_indices and self.left.can_cancel:
            checks = [plan_for(term.join(term, output), self.budget) for term in lefts]
        yield Route(True, plans, reduce(Cost.then, [plan.cost for plan in plans + checks]), checks)
        if len(checks) == 1:
            theirs = [index for index in einsums[0].summed if index not in lefts[0].indices]
            einsum = einsums[0].keeping((*output, *lefts[0].summed, *theirs))
            size = prod(einsum.rounded().shape) * self.budget.dtype.itemsize
            if size <= min(self.budget.prices.cache_bytes, self.budget.max_bytes // 8):
                plan = plan_for(einsum, self.budget)
                yield Route(True, [plan], plan.cost.beside(Cost(0, 2 * size, 2 * size)), paired=True)


_routes: Cache[Route] = Cache(size=4096)
