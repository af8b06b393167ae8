"""A plan: a network's schedule, run in slices that keep its scratch memory small. Plans are cached."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from math import ceil, prod
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from exgrad.einsum.cost import CACHE_BYTES, Cost
from exgrad.einsum.memory import allocate
from exgrad.einsum.network import Network
from exgrad.einsum.operands import Formable, Operand
from exgrad.einsum.schedule import Schedule, Scratch

_SLICE_OVERHEAD = Cost(flops=2e6)
_WORTH_FITTING_THE_CACHE = 1.2  # how much more work slices may take on paper, and still be faster
Value = TypeVar("Value")


class Budget(NamedTuple):
    """What a plan depends on besides its network."""

    dtype: torch.dtype
    device: torch.device
    max_bytes: int
    differentiable: bool = False  # a graph keeps every slice alive, so nothing is sliced or written in place


class Cache(Generic[Value]):
    """A bounded cache whose keys hold no tensors."""

    def __init__(self, size: int = 4096) -> None:
        self._entries: dict[Hashable, Value] = {}
        self._size = size

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self._entries.get(key)
        if value is None:
            value = make()
            if len(self._entries) >= self._size:
                self._entries.pop(next(iter(self._entries)), None)
            self._entries[key] = value
        return value


class Plan:
    """Built from shapes alone, and run on any operands of those shapes."""

    def __init__(self, network: Network, budget: Budget) -> None:
        self.budget, self.shape, self.equation = budget, network.shape, network.equation
        self._inputs, self._output, self._sizes = network.inputs, network.output, network.sizes
        self.slices: dict[str, int] = {}
        self.schedule = Schedule(network, budget.dtype, budget.max_bytes)
        self.cost = self.schedule.cost
        if not budget.differentiable:
            self._slice(network)

    def __str__(self) -> str:
        steps = "; ".join(self.schedule.descriptions) or "as stored"
        slices = ", ".join(f"{length} {index}" for index, length in self.slices.items())
        return f"{steps} (in slices of {slices})" if slices else steps

    def run(self, operands: Sequence[Operand]) -> Tensor:
        """The result, which may be a view of an operand if ``schedule.is_view``."""
        if not self.slices and (self.budget.differentiable or prod(self.shape) < CACHE_BYTES // 4):
            return self.schedule.run(operands)
        out = allocate(self.shape, self.budget.dtype, self.budget.device)
        self.write(operands, out, add=False)
        return out

    def write(self, operands: Sequence[Operand], out: Tensor, add: bool) -> None:
        if not self.slices:
            return self.schedule.write(operands, out, add)
        # A fresh array for each slice would seldom be the one in cache, and would often need its pages mapped.
        scratch: Scratch = {}
        earlier = None
        for part, window, first in self.parts(operands, out):
            shapes = [operand.shape for operand in part]
            if shapes != earlier:
                scratch, earlier = {}, shapes
            self.schedule.write(part, window, add or not first, scratch)

    def parts(
        self, operands: Sequence[Operand], out: Tensor
    ) -> Iterator[tuple[Sequence[Operand], Tensor, bool]]:
        """Each slice's operands, its window of ``out``, and whether it is the first in that window."""
        whole = Network(tuple(operands), self._inputs[: len(operands)], self._output)
        for starts in product(*(range(0, self._sizes[index], step) for index, step in self.slices.items())):
            network, window, first = whole, out, True
            for (index, step), start in zip(self.slices.items(), starts, strict=True):
                length = min(step, self._sizes[index] - start)
                network = network.narrow(index, start, length)
                if index in self._output:
                    window = window.narrow(self._output.index(index), start, length)
                else:
                    first = first and start == 0
            yield network.operands, window, first

    def _slice(self, network: Network) -> None:
        """Shorten one index after another: down to the limit at any price, and to the cache where it pays."""
        limit = self.budget.max_bytes * 3 // 4  # libraries take some memory that the costs do not know of
        target = min(limit, CACHE_BYTES) if self.budget.device.type == "cpu" else limit
        affordable = self.cost.time * _WORTH_FITTING_THE_CACHE
        # A slice of a kernel or of an image's positions has to be cut from the whole, which the costs understate.
        awkward = {
            index
            for operand, axes in network.factors()
            for dim, index in enumerate(axes)
            if isinstance(operand, Formable) and not operand.slices_cheaply(dim)
        }
        while self.cost.scratch > target:
            goal = limit if self.cost.scratch > limit else target
            options = [
                self._priced(network, {**self.slices, index: length})
                for index, size in self._sizes.items()
                if self.cost.scratch > limit or index not in awkward
                for length in _shorter(size, self.slices.get(index, size), self.cost.scratch / goal)
            ]
            options = [option for option in options if option[2].scratch < 0.95 * self.cost.scratch]
            if self.cost.scratch <= limit:
                options = [option for option in options if option[2].time <= affordable]
            if not options:
                return
            self.slices, self.schedule, self.cost = min(
                options, key=lambda option: option[2].time * max(1, option[2].scratch / goal) ** 0.25
            )

    def _priced(self, network: Network, slices: dict[str, int]) -> tuple[dict[str, int], Schedule, Cost]:
        for index, length in slices.items():
            network = network.narrow(index, 0, length)
        schedule = Schedule(network, self.budget.dtype, self.budget.max_bytes, self.schedule.order)
        cost = schedule.cost.beside(_SLICE_OVERHEAD)
        if any(index not in self._output for index in slices):  # the slices add up in the result
            cost = cost.beside(Cost(0, prod(network.shape) * self.budget.dtype.itemsize))
        return (
            slices,
            schedule,
            cost.repeated(prod(self._sizes[index] / step for index, step in slices.items())),
        )


def _shorter(size: int, length: int, excess: float) -> set[int]:
    """Slice lengths to try for an index. Round ones split evenly between threads and vector lanes."""
    if length == 1:
        return set()
    wanted = {max(1, int(length / excess)), ceil(length / 2)}
    balanced = {ceil(size / ceil(size / step)) for step in wanted}
    return {step - step % next(unit for unit in (16, 2, 1) if unit <= step) for step in balanced} - {length}


_plans: Cache[Plan] = Cache()


def plan_for(network: Network, budget: Budget) -> Plan:
    return _plans.get((network.signature, budget), lambda: Plan(network, budget))
