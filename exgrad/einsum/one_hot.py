"""One-hot rows as an operand that is never stored: products with it gather, compare or scatter by index."""

from __future__ import annotations

from functools import partial
from itertools import permutations

import torch
from torch import Tensor

from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.operands import Derived, Operand, copying_cost
from exgrad.einsum.steps import Kernel, Steps, Value, line_up, put, regroup, shape_of


class OneHot(Derived):
    """``one_hot(ids, classes)``, with a row of zeros for an id out of range."""

    base: Tensor

    def __init__(self, ids: Tensor, classes: int) -> None:
        super().__init__(ids, ids.ndim, (classes,))

    @property
    def first(self) -> int:
        """The id of its first class."""
        return sum([start for _, start, _ in self.cuts])

    def index_select(self, dim: int, index: Tensor) -> Operand:
        if dim == self.free:
            return self.base[..., None] == index + self.first
        return super().index_select(dim, index)

    def materialize(self, budget: Budget) -> Tensor:
        classes = torch.arange(self.first, self.first + self.shape[-1], device=self.base.device)
        return (self.base[..., None] == classes).to(budget.dtype)

    def cost(self, budget: Budget) -> Cost:
        return copying_cost(self, budget)

    def resolve(self) -> tuple[Tensor, Tensor]:
        """Each row's class, clamped into range, and which of them were in range."""
        ids = self.base.long() - self.first
        clamped = ids.clamp(0, self.shape[-1] - 1)
        return clamped, clamped == ids


def gather_all(steps: Steps, values: list[Value]) -> tuple[list[Value], list[Value]]:
    """Free every other value of each one-hot's class index. Returns them, and the one-hots still to be scattered."""
    for pair in permutations(range(len(values)), 2):
        first, second = (values[position] for position in pair)
        both = isinstance(first.pending, OneHot) and isinstance(second.pending, OneHot)
        if both and first.indices[-1] in second.indices[:-1]:
            # One picks the other's rows, so store the smaller.
            smaller = min(pair, key=lambda position: steps.count(values[position].indices))
            values[smaller] = steps.materialized(values[smaller])
    scatters = []
    while one_hot := next((value for value in values if isinstance(value.pending, OneHot)), None):
        values.remove(one_hot)
        label = one_hot.indices[-1]
        if label in steps.output:
            scatters.append(one_hot)
        if not values or not (label in steps.output or any(label in value.indices for value in values)):
            values.append(one_hot)  # matched with itself, it leaves which ids are in range
        values = [_gather(steps, one_hot, value) if label in value.indices else value for value in values]
    return values, scatters


def _gather(steps: Steps, one_hot: Value, value: Value) -> Value:
    """One-hot rows times an array, summed over the class: (*the ids' axes, *the array's other axes)."""
    *axes, label = one_hot.indices
    shared = [index for index in axes if index in value.indices]
    others = [index for index in value.indices if index not in one_hot.indices]
    indices = (*axes, *others)
    cost = Cost(0, 3 * steps.bytes(indices), steps.bytes(indices))
    spread = line_up(axes, indices)
    if isinstance(value.pending, OneHot):
        kernel = partial(_match, spread, line_up(value.indices[:-1], indices), steps.budget.dtype)
        return steps.add("match", kernel, [one_hot, value], indices, cost)
    grids = [(axes.index(index), line_up([index], axes)) for index in shared]
    order = value.dims((*shared, label, *others))

    def gather(rows: OneHot, tensor: Tensor) -> Tensor:
        ids, valid = rows.resolve()
        positions = [grid(torch.arange(ids.shape[dim], device=ids.device)) for dim, grid in grids]
        return torch.where(spread(valid), tensor.permute(order)[(*positions, ids)], 0)

    return steps.add("gather", gather, [one_hot, steps.materialized(value)], indices, cost)


def _match(first: Kernel, second: Kernel, dtype: torch.dtype, left: OneHot, right: OneHot) -> Tensor:
    ids, valid = left.resolve()
    return ((first(ids) == second(right.base.long() - right.first)) & first(valid)).to(dtype)


def scatter(steps: Steps, one_hot: Value, value: Value, kept: set[str]) -> Value:
    """One-hot rows times an array that lacks the class: (*kept axes of the ids, class, *the array's other axes)."""
    *axes, label = one_hot.indices
    batch = [index for index in axes if index in kept]
    summed = [index for index in axes if index not in kept]
    others = [index for index in value.indices if index not in axes]
    every = batch + summed + others
    by_batch = regroup(axes, batch, summed)
    spread = line_up(axes, every)
    arranged = line_up(value.indices, every)
    as_rows = regroup(every, batch + summed, others)
    shape = shape_of([one_hot, value], (*batch, label, *others))

    def add_to(out: Tensor, rows: OneHot, tensor: Tensor) -> Tensor:
        ids, valid = rows.resolve()
        ids = by_batch(ids)
        targets = ids + torch.arange(len(ids), device=ids.device)[:, None] * rows.shape[-1]
        values = as_rows(torch.where(spread(valid), arranged(tensor), 0))
        return out.view(-1, values.shape[1]).index_add_(0, targets.flatten(), values).view_as(out)

    def kernel(rows: OneHot, tensor: Tensor) -> Tensor:
        return add_to(tensor.new_zeros(shape(rows, tensor)), rows, tensor)

    def write(out: Tensor, add: bool, rows: OneHot, tensor: Tensor) -> Tensor:
        if out.is_contiguous():
            return add_to(out if add else out.zero_(), rows, tensor)
        return put(out, add, kernel(rows, tensor))

    cost = Cost(0, 4 * steps.bytes(every), steps.bytes(every))
    return steps.add("scatter", kernel, [one_hot, value], (*batch, label, *others), cost, write)
