"""Kernels, and the growing list of them that the planner builds, with the layout and the price of what each gives.

A kernel knows axes by position only. So two steps that differ just in their index names are equal, and run once, and
one kernel serves arrays of any size.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.expression import Einsum, Indices
from exgrad.einsum.operands import Deferred, Operand, Shape, copying_cost, materialize, row_major_strides


class Kernel(ABC):
    @abstractmethod
    def __call__(self, *inputs: Any) -> Tensor: ...

    def write(self, out: Tensor, add: bool, *inputs: Any) -> None:
        """Put the result into ``out``, or add it; where the kernel can, with no array in between."""
        (out.add_ if add else out.copy_)(self(*inputs))

    @property
    def writes_directly(self) -> bool:
        """Whether ``write`` needs no array in between, so that one array can serve slice after slice."""
        return False


@dataclass(frozen=True)
class Materialize(Kernel):
    budget: Budget
    directly: bool

    def __call__(self, *inputs: Any) -> Tensor:
        return materialize(inputs[0], self.budget)

    def write(self, out: Tensor, add: bool, *inputs: Any) -> None:
        if self.directly and not add:
            inputs[0].materialize(self.budget, out)
        else:
            super().write(out, add, *inputs)

    @property
    def writes_directly(self) -> bool:
        return self.directly


class Alignment(NamedTuple):
    """Reorders a tensor's axes and inserts axes of length one, for broadcasting."""

    order: Shape | None
    inserted: Shape

    @classmethod
    def of(cls, indices: Sequence[str], target: Sequence[str]) -> Alignment:
        order = tuple(indices.index(index) for index in target if index in indices)
        inserted = tuple(dim for dim, index in enumerate(target) if index not in indices)
        return cls(None if list(order) == sorted(order) else order, inserted)

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.order is not None:
            tensor = tensor.permute(*self.order)
        for dim in self.inserted:
            tensor = tensor.unsqueeze(dim)
        return tensor


class Step(NamedTuple):
    kernel: Kernel
    inputs: Shape  # registers: the operands come first, then each step's result


class Value(NamedTuple):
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
        self.steps: list[Step] = []
        self.descriptions: list[str] = []
        self.cost = Cost()
        self.sizes, self.output, self.budget = einsum.sizes, einsum.output, budget
        self.first_free_register = len(einsum.operands)
        self.last_result_bytes = 0

    def operand(self, register: int, operand: Operand, indices: Indices) -> Value:
        ready = isinstance(operand, Tensor) and operand.dtype == self.budget.dtype
        return Value(register, indices, operand.stride(), None if ready else operand)

    def materialized(self, value: Value) -> Value:
        if (operand := value.pending) is None:
            return value
        nested = self.budget._replace(max_bytes=self.budget.max_bytes // 2)
        cost = operand.cost(nested) if isinstance(operand, Deferred) else copying_cost(operand.shape, nested)
        kernel = Materialize(nested, isinstance(operand, Deferred) and operand.fills_directly(nested))
        return self.add(kernel, [value], value.indices, cost, result_counted=True)._replace(
            strides=value.strides
        )

    def cheapest(self, *ways: Callable[[], Value]) -> Value:
        """Add the steps of whichever way costs least."""
        length, cost, last = len(self.steps), self.cost, self.last_result_bytes
        times = []
        for way in ways:
            way()
            times.append(self.budget.time(self.cost))
            del self.steps[length:], self.descriptions[length:]
            self.cost, self.last_result_bytes = cost, last
        return ways[times.index(min(times))]()

    def add(
        self, kernel: Kernel, inputs: list[Value], indices: Indices, cost: Cost, result_counted: bool = False
    ) -> Value:
        step = Step(kernel, tuple(value.register for value in inputs))
        if step not in self.steps:
            self.steps.append(step)
            names = " × ".join(f"[{' '.join(value.indices)}]" for value in inputs)
            self.descriptions.append(f"{type(kernel).__name__.lower()} {names} → [{' '.join(indices)}]")
            self.last_result_bytes = 0 if result_counted else self.bytes(indices)
            launch = self.budget.device.type != "cpu"
            self.cost = self.cost.beside(cost).beside(
                Cost(0, self.last_result_bytes, self.last_result_bytes, launch)
            )
        strides = row_major_strides([self.sizes[index] for index in indices])
        return Value(self.first_free_register + self.steps.index(step), indices, strides)

    def pass_over(self, *arrays: Indices) -> Cost:
        return Cost(self.count(set().union(*arrays)), sum(map(self.bytes, arrays)))

    def count(self, indices: Iterable[str]) -> int:
        return prod([self.sizes[index] for index in indices])

    def bytes(self, indices: Iterable[str]) -> int:
        return self.count(indices) * self.budget.dtype.itemsize
