"""The product of two unevaluated sums, by the cheaper of two routes.

*Factored:* multiply out, and plan each pair of terms as one network. *Formed:* compute slices of both sums,
and multiply those. Ghost norms and products of Gram matrices are the first route's orders.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.einsum.cost import CACHE_BYTES, Cost
from exgrad.einsum.network import Indices, Network
from exgrad.einsum.operands import Operand
from exgrad.einsum.plan import Budget, Cache, Plan, plan_for
from exgrad.einsum.total import Total, add_up
from exgrad.recording import atomic

_CLEAR_WIN = 1.25
_MOST_PAIRS = 64  # planning more pairs of terms takes longer than forming the sums
# A factored square's error is about eps times the size that it would have without cancellation.
_CANCELLATION = {torch.float32: 1 / 64, torch.float64: 1e-4}


class Route(NamedTuple):
    factored: bool
    plans: list[Plan]
    cost: Cost
    # A factored square that can cancel is compared with each term times itself, position by position.
    uncancelled: list[Plan]
    paired: int = 0  # or its one plan keeps so many summed indices twice, and the diagonal is that


class Product:
    """``einsum(left_indices, right_indices -> output)`` of two sums."""

    def __init__(
        self,
        left: Total,
        right: Total,
        indices: tuple[Indices, Indices, Indices],
        dtype: torch.dtype,
        max_bytes: int,
        *,
        formed: bool = False,
    ) -> None:
        self.left, self.right, self._indices = left, right, indices
        differentiable = (left.requires_grad or right.requires_grad) and torch.is_grad_enabled()
        self._budget = Budget(dtype, left.device, max_bytes, differentiable)
        key = left.signature, left is right or right.signature, indices, self._budget, formed
        self.route = _routes.get(key, lambda: self._choose(formed))

    def run(self, into: Tensor | None = None) -> Tensor:
        """The result, added to ``into`` if that is given."""
        if not self.route.factored:
            return add_up([(self.route.plans[0], self.whole_operands())], into, add=into is not None)
        if self.route.paired:
            result = self._by_pairs().sum((-2, -1))
            return result if into is None else into.add_(result)
        pairs = [left.operands + right.operands for left in self.left.terms for right in self.right.terms]
        return add_up(list(zip(self.route.plans, pairs, strict=True)), into, add=into is not None)

    def run_with_margin(self) -> tuple[Tensor, Tensor | None]:
        """A square, and for the factored route a margin that is negative or infinite where it lost its digits."""
        if self.route.paired:
            pairs = self._by_pairs()
            result = pairs.sum((-2, -1))
            return result, _margin(result, pairs.diagonal(0, -2, -1).sum(-1))
        result = self.run()
        if self.route.uncancelled:
            twins = [term.operands * 2 for term in self.left.terms]
            return result, _margin(result, add_up(list(zip(self.route.uncancelled, twins, strict=True))))
        return result, result if self.route.factored else None

    def _by_pairs(self) -> Tensor:
        (plan,), kept = self.route.plans, len(self._indices[2])
        positions = prod(plan.shape[kept : kept + self.route.paired])
        return plan.run(self.left.terms[0].operands * 2).reshape(*plan.shape[:kept], positions, positions)

    def redo(self, square: Tensor, doubtful: Tensor) -> Tensor:
        """A square with its doubtful entries from the formed route."""
        (indices, _, output), total, (dtype, _, max_bytes, _) = self._indices, self.left, self._budget
        if len(output) != 1 or not total.can_rearrange(dim := indices.index(output[0])):
            return Product(total, total, self._indices, dtype, max_bytes, formed=True).run()
        rows = doubtful.nonzero()[:, 0]
        total = total.index_select(dim, rows)
        return square.index_copy(
            0, rows, Product(total, total, self._indices, dtype, max_bytes, formed=True).run()
        )

    def whole_operands(self) -> tuple[Operand, Operand]:
        left, right = self.left.stored, self.right.stored
        return self.left if left is None else left, self.right if right is None else right

    def describe(self) -> str:
        if self.route.factored:
            return "factored: " + " + ".join(str(plan) for plan in self.route.plans)
        return f"formed: {self.route.plans[0]}"

    def _choose(self, formed: bool) -> Route:
        left_indices, right_indices, output = self._indices
        plan = plan_for(Network(self.whole_operands(), (left_indices, right_indices), output), self._budget)
        best = Route(False, [plan], plan.cost, [])
        nothing_to_factor = self.left.stored is not None and self.right.stored is not None
        if formed or nothing_to_factor or len(self.left.terms) * len(self.right.terms) > _MOST_PAIRS:
            return best
        factored = min(self._factored_routes(), key=self._rank)
        # A factored product that can cancel may have to be checked or redone, so it has to win clearly.
        return (
            factored
            if self._rank(factored, _CLEAR_WIN if can_cancel(self.left) else 1) < self._rank(best)
            else best
        )

    def _rank(self, route: Route, handicap: float = 1) -> tuple[bool, float]:
        return route.cost.scratch > self._budget.max_bytes, route.cost.time * handicap

    def _factored_routes(self) -> Iterator[Route]:
        left_indices, right_indices, output = self._indices
        lefts = [term.relabel(left_indices, right_indices) for term in self.left.terms]
        networks = [
            _joined(left, right, right_indices, output, twins=self.left is self.right and i == j)
            for i, left in enumerate(lefts)
            for j, right in enumerate(self.right.terms)
        ]
        plans, checks = [plan_for(network, self._budget) for network in networks], []
        if self.left is self.right and left_indices == right_indices and can_cancel(self.left):
            checks = [plan_for(term.join(term, output), self._budget) for term in lefts]
        yield Route(True, plans, reduce(Cost.then, [plan.cost for plan in plans + checks]), checks)
        if len(checks) == 1:
            mine = lefts[0].summed
            theirs = tuple(index for index in networks[0].summed if index not in lefts[0].sizes)
            network = networks[0]._replace(output=(*output, *mine, *theirs))
            size = prod(network.shape) * self._budget.dtype.itemsize
            if size <= min(CACHE_BYTES, self._budget.max_bytes // 8):
                plan = plan_for(network, self._budget)
                yield Route(True, [plan], plan.cost.beside(Cost(0, 2 * size, 2 * size)), [], len(mine))


_routes: Cache[Route] = Cache()


def _joined(left: Network, right: Network, indices: Indices, output: Indices, twins: bool) -> Network:
    if not twins:  # routes are cached, and their key does not tell which operands two terms share
        right = right.map(lambda tensor: tensor.view_as(tensor))
    return left.join(right.relabel(indices, tuple(left.sizes)), output)


def can_cancel(total: Total) -> bool:
    """Whether entries are sums, whose parts may be far larger than they are."""
    term = total.terms[0]
    return len(total.terms) > 1 or prod(term.sizes.values()) > prod(total.shape)


def is_cancelled(value: Tensor, uncancelled: Tensor) -> Tensor:
    """Where a difference of larger numbers has too few digits left."""
    return _margin(value, uncancelled) < 0


def _margin(value: Tensor, uncancelled: Tensor) -> Tensor:
    return torch.sub(value, uncancelled, alpha=_CANCELLATION[value.dtype])


def squared_norms(squares: Sequence[Product]) -> list[tuple[Tensor, bool]]:
    """Runs products made by ``square``. Gives each result, and whether the factored route failed it.

    That route squares the rounding error and the factors' range, so what cancels or overflows is redone.
    """
    runs = [product.run_with_margin() for product in squares]
    margins = [margin for _, margin in runs if margin is not None]
    if not margins or _is_sound(margins):  # one look at all, since each makes an accelerator wait
        return [(result, False) for result, _ in runs]
    return [
        (result, False)
        if margin is None or _is_sound([margin])
        else (product.redo(result, ~((margin >= 0) & margin.isfinite())), True)
        for product, (result, margin) in zip(squares, runs, strict=True)
    ]


def _is_sound(margins: list[Tensor]) -> bool:
    if len(margins) == 1:
        return _is_within_range(margins[0])
    return _is_within_range(torch.cat([margin.reshape(-1).to(margins[0].device) for margin in margins]))


@atomic
def _is_within_range(margins: Tensor) -> bool:
    least, most = torch.aminmax(margins)
    return least.item() >= 0 and most.item() < inf


def square(
    total: Total, dtype: torch.dtype, kept: Sequence[int], max_bytes: int, formed: bool = False
) -> Product:
    indices = total.indices
    output = tuple([indices[dim] for dim in kept])
    return Product(total, total, (indices, indices, output), dtype, max_bytes, formed=formed)


def root(squares: Tensor) -> Tensor:
    """The square root, with derivative zero at zero, as torch's norms have."""
    if not squares.requires_grad:
        return squares.sqrt()
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
