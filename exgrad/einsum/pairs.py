"""Chooses the kernel for a product of two arrays, and has those that work entry by entry."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from exgrad.einsum.cost import Cost
from exgrad.einsum.matmul import matmul
from exgrad.einsum.operands import Shape
from exgrad.einsum.steps import Alignment, Kernel, Steps, Value

LONG_ROW = 2**15  # entries that are worth a call of their own
_LONGEST_RUNNING_SUM = 2**14  # vector_norm adds in sequence, so longer rows lose digits in float32


@dataclass(frozen=True)
class Sum(Kernel):
    dims: Shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sum(self.dims)


@dataclass(frozen=True)
class SumOfSquares(Kernel):
    """Makes no array of squares, if some of the summed axes are one contiguous row."""

    row: Shape
    others: Shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        tensor = inputs[0]
        if not self.row or tensor.requires_grad:  # a norm has no second derivative at zero
            return (tensor * tensor).sum(self.row + self.others)
        norms: Tensor = torch.linalg.vector_norm(tensor, 2, self.row, bool(self.others))
        return norms.mul_(norms).sum(self.row + self.others) if self.others else norms.mul_(norms)


@dataclass(frozen=True)
class Multiply(Kernel):
    left: Alignment
    right: Alignment
    summed: Shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        product = self.left(inputs[0]) * self.right(inputs[1])
        return product.sum(self.summed) if self.summed else product

    def write(self, out: Tensor, add: bool, *inputs: Tensor) -> None:
        if self.summed:
            super().write(out, add, *inputs)
        elif add:
            out.addcmul_(self.left(inputs[0]), self.right(inputs[1]))
        else:
            torch.mul(self.left(inputs[0]), self.right(inputs[1]), out=out)

    @property
    def writes_directly(self) -> bool:
        return not self.summed


@dataclass(frozen=True)
class Accumulate(Kernel):
    """A product summed over its first axis, one long row after the other, with no array of products."""

    left: Alignment
    right: Alignment

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.write(out := inputs[0].new_empty(self.left(inputs[0]).shape[1:]), False, *inputs)
        return out

    def write(self, out: Tensor, add: bool, *inputs: Tensor) -> None:
        rows = zip(self.left(inputs[0]).unbind(), self.right(inputs[1]).unbind(), strict=True)
        if not add:
            torch.mul(*next(rows), out=out)
        for left, right in rows:
            out.addcmul_(left, right)

    @property
    def writes_directly(self) -> bool:
        return True


def summed_alone(steps: Steps, value: Value, kept: set[str]) -> Value:
    summed = [index for index in value.indices if index not in kept]
    if not summed:
        return value
    value, indices = steps.materialized(value), tuple(index for index in value.indices if index in kept)
    return steps.add(Sum(value.dims(summed)), [value], indices, steps.pass_over(value.indices))


def contract(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """Their product, summed over the indices that are not kept."""
    left, right = steps.materialized(left), steps.materialized(right)
    shared = set(left.indices) & set(right.indices)
    summed = shared - kept
    if steps.count(summed) > 1 and steps.count(set(left.indices) ^ set(right.indices)) > 1:
        return matmul(steps, left, right, shared - summed, summed)
    if summed and left == right and left.by_layout(left.indices)[-1] in summed:
        return _sum_of_squares(steps, left, summed)
    alike = len(shared) == len(left.indices) == len(right.indices)
    # A graph of rows would hold as much as the array of products, and take longer.
    by_rows = steps.budget.device.type == "cpu" and not steps.budget.differentiable
    if alike and by_rows and len(summed) == 1 and left.by_layout(shared)[0] in summed:
        order = (*summed, *(index for index in left.indices if index in kept))
        if steps.count(order[1:]) >= LONG_ROW:
            accumulate = Accumulate(Alignment.of(left.indices, order), Alignment.of(right.indices, order))
            cost = steps.pass_over(left.indices, right.indices).beside(Cost(calls=steps.count(summed)))
            return steps.add(accumulate, [left, right], order[1:], cost)
    every = (*left.indices, *(index for index in right.indices if index not in shared))
    if set(every) == set(steps.output):
        every = steps.output
    dims = tuple(dim for dim, index in enumerate(every) if index in summed)
    cost = steps.pass_over(left.indices, right.indices)
    if summed:
        cost = cost.beside(Cost(steps.count(every), 2 * steps.bytes(every), steps.bytes(every)))
    multiply = Multiply(Alignment.of(left.indices, every), Alignment.of(right.indices, every), dims)
    return steps.add(multiply, [left, right], tuple(index for index in every if index in kept), cost)


def _sum_of_squares(steps: Steps, value: Value, summed: set[str]) -> Value:
    row: list[str] = []
    for index in reversed(value.by_layout(value.indices)):
        follows_on = value.strides[value.indices.index(index)] == steps.count(row)
        if index not in summed or not follows_on or steps.count([*row, index]) > _LONGEST_RUNNING_SUM:
            break
        row.append(index)
    kernel = SumOfSquares(
        value.dims(row), value.dims(i for i in value.indices if i in summed and i not in row)
    )
    indices = tuple(index for index in value.indices if index not in summed)
    return steps.add(kernel, [value, value], indices, steps.pass_over(value.indices))
