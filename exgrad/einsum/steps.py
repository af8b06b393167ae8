"""The growing list of kernels that the planner builds, with the layout and the price of what each gives.

A kernel knows axes by position only. So two steps that differ just in their index names run once, and one kernel
serves arrays of any size.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod
from operator import methodcaller
from typing import NamedTuple, TypeAlias

from torch import Tensor

from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.expression import Einsum, Indices, output_axes
from exgrad.einsum.operands import Operand, Shape, materialize, materializing_cost, row_major_strides

Kernel: TypeAlias = Callable[..., Tensor]
Writer: TypeAlias = Callable[..., object]  # of (out, add, *inputs): as ``put``, with no array in between


class Step(NamedTuple):
    kernel: Kernel
    write: Writer | None
    inputs: Shape  # registers: the operands come first, then each step's result
    cost: Cost
    result_bytes: int  # what the cost leaves out
    description: str


@dataclass(frozen=True, eq=False)
class Value:
    """What the planner knows of an operand, or of a step's result."""

    register: int
    indices: Indices
    strides: Shape
    pending: Operand | None = None  # an operand that is not yet a tensor of the working dtype

    def by_layout(self, indices: Collection[str]) -> Indices:
        """These of its indices, outermost in memory first."""
        ordered = sorted(zip(self.indices, self.strides, strict=True), key=lambda pair: -pair[1])
        return tuple(index for index, _ in ordered if index in indices)

    def dims(self, indices: Iterable[str]) -> Shape:
        return tuple(map(self.indices.index, indices))


class Steps:
    def __init__(self, einsum: Einsum, budget: Budget) -> None:
        self.steps: dict[Hashable, Step] = {}  # by what they compute
        self.sizes = einsum.sizes
        self.output = einsum.output
        self.budget = budget
        self.first_free_register = len(einsum.operands)

    def total_cost(self) -> Cost:
        costs = [
            step.cost.beside(Cost(0, step.result_bytes, step.result_bytes)) for step in self.steps.values()
        ]
        launches = 0 if self.budget.device.type == "cpu" else len(costs)
        return reduce(Cost.beside, costs, Cost(calls=launches))

    def operand(self, register: int, operand: Operand, indices: Indices) -> Value:
        ready = isinstance(operand, Tensor) and operand.dtype == self.budget.dtype
        return Value(register, indices, operand.stride(), None if ready else operand)

    def materialized(self, value: Value) -> Value:
        if value.pending is None:
            return value
        nested = self.budget._replace(max_bytes=self.budget.max_bytes // 2)
        kernel = partial(materialize, budget=nested)
        cost = materializing_cost(value.pending, nested)
        result = self.add("materialize", kernel, [value], value.indices, cost, result_counted=True)
        return replace(result, strides=value.strides)

    def cheapest(self, *ways: Callable[[], Value]) -> Value:
        """Add the steps of whichever way costs least."""
        times = []
        for way in ways:
            earlier = self.steps.copy()
            way()
            times.append(self.budget.time(self.total_cost()))
            self.steps = earlier
        return ways[times.index(min(times))]()

    def add(
        self,
        name: str,
        kernel: Kernel,
        inputs: list[Value],
        indices: Indices,
        cost: Cost,
        write: Writer | None = None,
        result_counted: bool = False,
    ) -> Value:
        registers = tuple(value.register for value in inputs)
        named = [index for value in inputs for index in value.indices] + list(indices)
        key = name, registers, tuple(map(named.index, named))
        factors = " × ".join(f"[{' '.join(value.indices)}]" for value in inputs)
        description = f"{name} {factors} → [{' '.join(indices)}]"
        result_bytes = 0 if result_counted else self.bytes(indices)
        self.steps.setdefault(key, Step(kernel, write, registers, cost, result_bytes, description))
        strides = row_major_strides([self.sizes[index] for index in indices])
        return Value(self.first_free_register + list(self.steps).index(key), indices, strides)

    def pass_over(self, *arrays: Indices) -> Cost:
        return Cost(self.count(set().union(*arrays)), sum(map(self.bytes, arrays)))

    def count(self, indices: Iterable[str]) -> int:
        return prod([self.sizes[index] for index in indices])

    def bytes(self, indices: Iterable[str]) -> int:
        return self.count(indices) * self.budget.dtype.itemsize


def regroup(indices: Sequence[str], *groups: Sequence[str]) -> Kernel:
    """Gives a tensor one axis for each group of its indices, and copies it if its layout demands that."""
    order = [indices.index(index) for group in groups for index in group]
    calls = [] if order == sorted(order) else [methodcaller("permute", order)]
    for dim, group in enumerate(groups):
        if not group:
            calls.append(methodcaller("unsqueeze", dim))
        elif len(group) > 1:
            calls.append(methodcaller("flatten", dim, dim + len(group) - 1))

    def apply(tensor: Tensor) -> Tensor:
        for call in calls:
            tensor = call(tensor)
        return tensor

    return apply


def line_up(indices: Sequence[str], target: Sequence[str]) -> Kernel:
    """Gives a tensor the target's axes, with length one for those that it lacks."""
    return regroup(indices, *([index] if index in indices else [] for index in target))


def shape_of(inputs: Sequence[Value], indices: Indices) -> Callable[..., list[int]]:
    """Reads the exact sizes of these indices off a kernel's inputs."""
    axes = output_axes(tuple(value.indices for value in inputs), indices)
    return lambda *arrays: [arrays[number].shape[dim] for number, dim in axes]


def put(out: Tensor, add: bool, result: Tensor) -> Tensor:
    return out.add_(result) if add else out.copy_(result)
