"""A plan: an einsum's schedule, run in slices that keep its scratch memory small."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import ceil, prod
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.cache import Cache
from exgrad.einsum.buckets import BucketedPlan, grouping_for
from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.expression import Einsum
from exgrad.einsum.memory import allocate, settle_allocator
from exgrad.einsum.operands import Operand
from exgrad.einsum.schedule import Schedule
from exgrad.einsum.steps import put

_SLICE_OVERHEAD = Cost(flops=2e6)
_WORTH_FITTING_THE_CACHE = 1.2  # how much more work slices may take on paper, and still be faster


class _Slicing(NamedTuple):
    longest: dict[str, int]  # for each sliced index
    schedule: Schedule
    cost: Cost


class Plan:
    """Built from rounded sizes alone, and run on any operands whose sizes round to those."""

    def __init__(self, einsum: Einsum, budget: Budget) -> None:
        settle_allocator()
        einsum = einsum.rounded()
        self.budget, self.inputs, self.output = budget, einsum.inputs, einsum.output
        self._sizes = einsum.sizes
        self.schedule = Schedule(einsum, budget)
        self.cost = self.schedule.cost
        self.longest: dict[str, int] = {}
        if not budget.differentiable:
            self._slice(einsum)
        self.run = self.schedule.run
        # Slices are put together in an array of ours, and a large result goes into reused memory.
        is_small = prod(einsum.shape) * budget.dtype.itemsize <= budget.prices.cache_bytes
        needs_no_array = budget.differentiable or (is_small and not self.longest)
        self.returns_result = self.schedule.makes_result and needs_no_array

    def describe(self, operands: Sequence[Operand]) -> str:
        steps = "; ".join(step.description for step in self.schedule.steps) or "as stored"
        slices = ", ".join(f"{length} {index}" for index, length in self._lengths(self.on(operands)).items())
        return f"{steps} (in slices of {slices})" if slices else steps

    def exact_cost(self, operands: Sequence[Operand]) -> Cost:
        einsum = self.on(operands)
        return self.cost if einsum.sizes == self._sizes else self._priced(einsum, self._lengths(einsum)).cost

    def on(self, operands: Sequence[Operand]) -> Einsum:
        return Einsum(tuple(operands), self.inputs, self.output)

    def write(self, operands: Sequence[Operand], out: Tensor, add: bool) -> None:
        if not self.longest:
            return self.schedule.write(operands, out, add)
        for part, (window,), first in self.slices(operands, [out]):
            self.schedule.write(part, window, add or not first)

    def slices(
        self, operands: Sequence[Operand], results: Sequence[Tensor]
    ) -> Iterator[tuple[Sequence[Operand], Sequence[Tensor], bool]]:
        """Each slice's operands, its windows of arrays shaped like the result, and whether it is the first there."""
        whole = self.on(operands)
        sizes, lengths = whole.sizes, self._lengths(whole)
        for starts in product(*(range(0, sizes[index], step) for index, step in lengths.items())):
            einsum, windows, first = whole, results, True
            for (index, step), start in zip(lengths.items(), starts, strict=True):
                length = min(step, sizes[index] - start)
                einsum = einsum.narrow(index, start, length)
                if index in self.output:
                    windows = [window.narrow(self.output.index(index), start, length) for window in windows]
                else:
                    first = first and start == 0
            yield einsum.operands, windows, first

    def _lengths(self, einsum: Einsum) -> dict[str, int]:
        """The slices for the exact sizes: as few as the longest allow, and about equal."""
        lengths = {}
        for index, longest in self.longest.items():
            if (size := einsum.size(index)) > longest:
                unit = _unit(longest)
                lengths[index] = ceil(size / ceil(size / longest) / unit) * unit
        return lengths

    def _slice(self, einsum: Einsum) -> None:
        """Shorten one index after another: down to the limit at any price, and to the cache where it pays."""
        limit, target, time = self.budget.max_bytes * 3 // 4, self.budget.slice_bytes, self.budget.time
        affordable = time(self.cost) * _WORTH_FITTING_THE_CACHE
        while self.cost.scratch > target:
            forced = self.cost.scratch > limit
            goal = limit if forced else target
            options = [
                self._priced(einsum, {**self.longest, index: length})
                for index, size in self._sizes.items()
                for length in _shorter(size, self.longest.get(index, size), self.cost.scratch / goal)
            ]
            options = [
                option
                for option in options
                if option.cost.scratch < 0.95 * self.cost.scratch
                and (forced or time(option.cost) <= affordable)
            ]
            if not options:
                return
            self.longest, self.schedule, self.cost = min(
                options, key=lambda option: time(option.cost) * max(1, option.cost.scratch / goal) ** 0.25
            )

    def _priced(self, einsum: Einsum, lengths: dict[str, int]) -> _Slicing:
        count = prod(einsum.size(index) / length for index, length in lengths.items())
        for index, length in lengths.items():
            einsum = einsum.narrow(index, 0, length)
        schedule = Schedule(einsum, self.budget, self.schedule.order)
        cost = schedule.cost.beside(_SLICE_OVERHEAD) if lengths else schedule.cost
        if any(index not in self.output for index in lengths):  # the slices add up in the result
            cost = cost.beside(Cost(0, prod(einsum.shape) * self.budget.dtype.itemsize))
        return _Slicing(lengths, schedule, cost.repeated(count))


def _shorter(size: int, length: int, excess: float) -> set[int]:
    """Slice lengths to try for an index."""
    wanted = {max(1, int(length / excess)), ceil(length / 2)}
    balanced = {ceil(size / ceil(size / step)) for step in wanted}
    return {step - step % _unit(step) for step in balanced} - {length}


def _unit(length: int) -> int:
    """Slices of round lengths split evenly between threads and vector lanes."""
    return 16 if length >= 16 else 2 if length >= 2 else 1


AnyPlan: TypeAlias = Plan | BucketedPlan
_plans: Cache[AnyPlan] = Cache(size=4096)


def plan_for(einsum: Einsum, budget: Budget) -> AnyPlan:
    return _plans.get((einsum.signature, budget), _new_plan, einsum, budget)


def _new_plan(einsum: Einsum, budget: Budget) -> AnyPlan:
    grouping = grouping_for(einsum.rounded())
    return BucketedPlan(einsum, grouping, budget, plan_for) if grouping else Plan(einsum, budget)


def add_up(
    parts: Sequence[tuple[AnyPlan, Sequence[Operand]]], out: Tensor | None = None, add: bool = False
) -> Tensor:
    """Run plans with results of one shape, and sum these: in a new tensor, in ``out``, or with ``add`` onto ``out``."""
    first, operands = parts[0]
    if out is None and len(parts) == 1 and first.returns_result:
        return first.run(operands)
    if first.budget.differentiable:
        total = reduce(torch.add, [plan.run(operands) for plan, operands in parts])
        return total if out is None else put(out, add, total)
    if out is None:
        out = allocate(first.on(operands).shape, first.budget.dtype, first.budget.device)
    for number, (plan, operands) in enumerate(parts):
        plan.write(operands, out, add=add or number > 0)
    return out
