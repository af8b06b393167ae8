"""A growing list of kernels, with the indices and the layout of what each gives, and their price."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.einsum import kernels
from exgrad.einsum.cost import Cost
from exgrad.einsum.network import Indices, Network
from exgrad.einsum.operands import Formable, Operand, Shape, row_major_strides

VECTOR_LANES = 16  # matrix and convolution kernels work on this many columns or channels at once


class Step(NamedTuple):
    kernel: kernels.Kernel
    sources: Shape  # slots: the operands come first, then each step's result


class Value(NamedTuple):
    slot: int
    indices: Indices
    strides: Shape
    unformed: Operand | None = None  # an operand that is not yet a tensor of the working dtype

    def by_layout(self, indices: Collection[str]) -> Indices:
        """These of its indices, outermost in memory first."""
        ordered = sorted(zip(self.indices, self.strides, strict=True), key=lambda pair: -pair[1])
        return tuple(index for index, _ in ordered if index in indices)

    def dims(self, indices: Iterable[str]) -> Shape:
        return tuple(self.indices.index(index) for index in indices)


class Steps:
    def __init__(self, network: Network, dtype: torch.dtype, max_bytes: int) -> None:
        self.steps: list[Step] = []
        self.descriptions: list[str] = []
        self.cost = Cost()
        self.sizes, self.dtype, self.max_bytes = network.sizes, dtype, max_bytes
        self.output, self.first_free_slot = network.output, len(network.operands)
        self.last_result_bytes = 0
        self.on_cpu = all(tensor.is_cpu for tensor in network.tensors())

    def operand(self, slot: int, operand: Operand, indices: Indices) -> Value:
        strides = (
            operand.stride() if isinstance(operand, Tensor | Formable) else row_major_strides(operand.shape)
        )
        ready = isinstance(operand, Tensor) and operand.dtype == self.dtype
        return Value(slot, indices, strides, None if ready else operand)

    def formed(self, value: Value) -> Value:
        if value.unformed is None:
            return value
        size = self.bytes(value.indices)
        nested_bytes = self.max_bytes // 2
        cost, directly = Cost(0, 2 * size, size), False
        if isinstance(value.unformed, Formable):
            cost = value.unformed.cost(self.dtype, nested_bytes)
            directly = value.unformed.forms_directly(self.dtype, nested_bytes)
        form = kernels.Form(self.dtype, nested_bytes, directly)
        result = self.add(form, [value], value.indices, cost, result_counted=True)
        return result._replace(strides=value.strides)

    def cheapest(self, *ways: Callable[[], Value]) -> Value:
        """Add the steps of whichever way costs least."""
        length, cost, last = len(self.steps), self.cost, self.last_result_bytes
        times = []
        for way in ways:
            way()
            times.append(self.cost.time)
            del self.steps[length:], self.descriptions[length:]
            self.cost, self.last_result_bytes = cost, last
        return ways[times.index(min(times))]()

    def add(
        self,
        kernel: kernels.Kernel,
        sources: list[Value],
        indices: Indices,
        cost: Cost,
        result_counted: bool = False,
    ) -> Value:
        step = Step(kernel, tuple(source.slot for source in sources))
        if step not in self.steps:
            self.steps.append(step)
            names = " × ".join(f"[{' '.join(source.indices)}]" for source in sources)
            self.descriptions.append(f"{type(kernel).__name__.lower()} {names} → [{' '.join(indices)}]")
            self.last_result_bytes = 0 if result_counted else self.bytes(indices)
            self.cost = self.cost.beside(cost).beside(Cost(0, self.last_result_bytes, self.last_result_bytes))
        strides = row_major_strides([self.sizes[index] for index in indices])
        return Value(self.first_free_slot + self.steps.index(step), indices, strides)

    def pass_over(self, *arrays: Indices) -> Cost:
        return Cost(self.count(set().union(*arrays)), sum(self.bytes(indices) for indices in arrays))

    def count(self, indices: Iterable[str]) -> int:
        return prod(self.sizes[index] for index in indices)

    def bytes(self, indices: Iterable[str]) -> int:
        return self.count(indices) * self.dtype.itemsize


def alignment(indices: Sequence[str], target: Sequence[str]) -> kernels.Alignment:
    order = tuple(indices.index(index) for index in target if index in indices)
    inserted = tuple(dim for dim, index in enumerate(target) if index not in indices)
    return kernels.Alignment(None if list(order) == sorted(order) else order, inserted)
