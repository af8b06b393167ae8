"""Chooses the kernel for a product of two arrays, and has those that work entry by entry."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from exgrad.einsum.cost import Cost
from exgrad.einsum.matmul import matmul
from exgrad.einsum.steps import Steps, Value, line_up

LONG_ROW = 2**15  # entries that are worth a call of their own
_LONGEST_RUNNING_SUM = 2**14  # vector_norm adds in sequence, so longer rows lose digits in float32


def summed_alone(steps: Steps, value: Value, kept: set[str]) -> Value:
    indices = tuple(index for index in value.indices if index in kept)
    if indices == value.indices:
        return value
    kernel = partial(torch.sum, dim=value.dims(index for index in value.indices if index not in kept))
    return steps.add("sum", kernel, [steps.materialized(value)], indices, steps.pass_over(value.indices))


def contract(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """Their product, summed over the indices that are not kept."""
    left = steps.materialized(left)
    right = steps.materialized(right)
    shared = set(left.indices) & set(right.indices)
    summed = shared - kept
    if steps.count(summed) > 1 and steps.count(set(left.indices) ^ set(right.indices)) > 1:
        return matmul(steps, left, right, shared - summed, summed)
    # These spare the array of products. A norm has no second derivative at zero, and a graph would keep every row.
    if summed and set(left.indices) == set(right.indices) and not steps.budget.differentiable:
        lean = _sum_of_squares(steps, left, right, summed) or _accumulate(steps, left, right, summed)
        if lean:
            return lean
    return _multiply(steps, left, right, summed)


def _multiply(steps: Steps, left: Value, right: Value, summed: set[str]) -> Value:
    every = tuple(dict.fromkeys(left.indices + right.indices))
    if set(every) == set(steps.output):
        every = steps.output
    first = line_up(left.indices, every)
    second = line_up(right.indices, every)
    dims = [dim for dim, index in enumerate(every) if index in summed]

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        product = first(a) * second(b)
        return product.sum(dims) if dims else product

    def write(out: Tensor, add: bool, a: Tensor, b: Tensor) -> Tensor:
        return out.addcmul_(first(a), second(b)) if add else torch.mul(first(a), second(b), out=out)

    cost = steps.pass_over(left.indices, right.indices)
    if summed:
        cost = cost.beside(Cost(steps.count(every), 2 * steps.bytes(every), steps.bytes(every)))
    indices = tuple(index for index in every if index not in summed)
    return steps.add("multiply", multiply, [left, right], indices, cost, None if summed else write)


def _sum_of_squares(steps: Steps, left: Value, right: Value, summed: set[str]) -> Value | None:
    """For an array times itself, if some of the summed axes are one contiguous row."""
    row: list[str] = []
    for index in reversed(left.by_layout(left.indices)):
        follows_on = left.strides[left.indices.index(index)] == steps.count(row)
        if index not in summed or not follows_on or steps.count([*row, index]) > _LONGEST_RUNNING_SUM:
            break
        row.append(index)
    if not row or (left.register, left.indices) != (right.register, right.indices):
        return None
    row_dims = left.dims(row)
    dims = sorted(left.dims(summed))
    has_others = len(dims) > len(row)

    def sum_of_squares(tensor: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(tensor, 2, row_dims, has_others)
        return norms.mul_(norms).sum(dims) if has_others else norms.mul_(norms)

    indices = tuple(index for index in left.indices if index not in summed)
    return steps.add("sum squares", sum_of_squares, [left], indices, steps.pass_over(left.indices))


def _accumulate(steps: Steps, left: Value, right: Value, summed: set[str]) -> Value | None:
    """For a sum over the outermost axis on a CPU: one long row after the other."""
    indices = tuple(index for index in left.indices if index not in summed)
    is_outermost = summed == {left.by_layout(left.indices)[0]}
    if not is_outermost or steps.count(indices) < LONG_ROW or steps.budget.device.type != "cpu":
        return None
    first = line_up(left.indices, (*summed, *indices))
    second = line_up(right.indices, (*summed, *indices))

    def write(out: Tensor | None, add: bool, a: Tensor, b: Tensor) -> Tensor:
        rows = zip(first(a).unbind(), second(b).unbind(), strict=True)
        out = a.new_empty(first(a).shape[1:]) if out is None else out
        if not add:
            torch.mul(*next(rows), out=out)
        for pair in rows:
            out.addcmul_(*pair)
        return out

    cost = steps.pass_over(left.indices, right.indices).beside(Cost(calls=steps.count(summed)))
    return steps.add("accumulate", partial(write, None, False), [left, right], indices, cost, write)
