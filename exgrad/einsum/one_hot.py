"""One-hot rows as an operand that is never stored: products with it gather, compare or scatter by index."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from math import prod
from typing import Any

import torch
from torch import Tensor

from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.operands import Deferred, Shape, rounded_shape
from exgrad.einsum.steps import Alignment, Kernel, Steps, Value


@dataclass(frozen=True, eq=False)
class OneHot(Deferred):
    """``one_hot(ids - first, classes)``, with a row of zeros for an id out of range."""

    ids: Tensor
    classes: int
    first: int = 0

    @property
    def shape(self) -> Shape:
        return (*self.ids.shape, self.classes)

    @property
    def signature(self) -> Hashable:
        return OneHot, rounded_shape(self.shape)

    def rounded(self) -> OneHot:
        *shape, classes = rounded_shape(self.shape)
        return OneHot(torch.empty(shape, dtype=torch.long, device="meta"), classes)

    def tensors(self) -> Sequence[Tensor]:
        return (self.ids,)

    def map(self, change: Callable[[Tensor], Tensor]) -> OneHot:
        return replace(self, ids=change(self.ids))

    def narrow(self, dim: int, start: int, length: int) -> OneHot:
        if dim == self.ids.ndim:
            return OneHot(self.ids, length, self.first + start)
        return replace(self, ids=self.ids.narrow(dim, start, length))

    def index_select(self, dim: int, index: Tensor) -> OneHot | Tensor:
        if dim == self.ids.ndim:
            return self.ids[..., None] == index + self.first
        return replace(self, ids=self.ids.index_select(dim, index))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> OneHot:
        return replace(self, ids=self.ids.unflatten(dim, sizes))

    def can_rearrange(self, dim: int) -> bool:
        return dim < self.ids.ndim

    def materialize(self, budget: Budget) -> Tensor:
        classes = torch.arange(self.first, self.first + self.classes, device=self.ids.device)
        return (self.ids[..., None] == classes).to(budget.dtype)

    def resolve(self) -> tuple[Tensor, Tensor]:
        """The ids clamped into range, and which of them were in range."""
        ids = self.ids.long() - self.first
        clamped = ids.clamp(0, self.classes - 1)
        return clamped, clamped == ids


@dataclass(frozen=True)
class Gather(Kernel):
    """One-hot rows times a tensor, summed over the class: (*the ids' axes, *the tensor's other axes)."""

    order: Shape  # the tensor's axes as (*shared with the ids, class, *others)
    shared: Shape  # where the ids have the shared axes

    def __call__(self, *inputs: Any) -> Tensor:
        ids, valid = inputs[0].resolve()
        grids = [
            torch.arange(ids.shape[dim], device=ids.device).view(-1, *[1] * (ids.ndim - dim - 1))
            for dim in self.shared
        ]
        picked = inputs[1].permute(self.order)[(*grids, ids)]
        return torch.where(valid.view(ids.shape + (1,) * (picked.ndim - ids.ndim)), picked, 0)


@dataclass(frozen=True)
class Match(Kernel):
    """One-hot rows times one-hot rows, summed over the class."""

    left: Alignment
    right: Alignment
    dtype: torch.dtype

    def __call__(self, *inputs: Any) -> Tensor:
        left, right = (torch.where(valid, ids, -1) for ids, valid in map(OneHot.resolve, inputs))
        left = self.left(left)
        return ((left == self.right(right)) & (left >= 0)).to(self.dtype)


@dataclass(frozen=True)
class Scatter(Kernel):
    """One-hot rows times a tensor that lacks the class: (*kept axes of the ids, class, *other axes)."""

    ids: Shape  # the ids' axes, the kept ones first
    kept: int
    values: Alignment  # to (*the ids' axes in that order, *other axes)

    def __call__(self, *inputs: Any) -> Tensor:
        shape, rows, values = self._rows(*inputs)
        zeros = values.new_zeros(prod(shape[: self.kept + 1]), values.shape[1])
        return zeros.index_add_(0, rows, values).view(shape)

    def write(self, out: Tensor, add: bool, *inputs: Any) -> None:
        if not out.is_contiguous():
            return super().write(out, add, *inputs)
        _, rows, values = self._rows(*inputs)
        (out if add else out.zero_()).view(-1, values.shape[1]).index_add_(0, rows, values)

    def _rows(self, one_hot: OneHot, values: Tensor) -> tuple[Shape, Tensor, Tensor]:
        ids, valid = (part.permute(self.ids) for part in one_hot.resolve())
        values = self.values(values)
        kept, others = ids.shape[: self.kept], values.shape[ids.ndim :]
        values = torch.where(valid.view(ids.shape + (1,) * len(others)), values, 0)
        starts = torch.arange(prod(kept), device=ids.device)[:, None] * one_hot.classes
        rows = (starts + ids.reshape(prod(kept), -1)).flatten()
        return (*kept, one_hot.classes, *others), rows, values.reshape(len(rows), prod(others))


def gather_all(steps: Steps, values: list[Value]) -> tuple[list[Value], list[Value]]:
    """Free every other value of each one-hot's class index. Returns them, and the one-hots still to be scattered."""
    for pair in permutations(range(len(values)), 2):
        first, second = (values[position] for position in pair)
        both = isinstance(first.pending, OneHot) and isinstance(second.pending, OneHot)
        # One picks the other's rows, so store the smaller.
        if both and first.indices[-1] in second.indices[:-1]:
            smaller = min(pair, key=lambda position: steps.count(values[position].indices))
            values[smaller] = steps.materialized(values[smaller])
    scatters = []
    while one_hot := next((value for value in values if isinstance(value.pending, OneHot)), None):
        values.pop([value is one_hot for value in values].index(True))
        label = one_hot.indices[-1]
        if label in steps.output:
            scatters.append(one_hot)
        if not values or not (label in steps.output or any(label in value.indices for value in values)):
            values.append(one_hot)  # matched with itself, it leaves which ids are in range
        values = [_gather(steps, one_hot, value) if label in value.indices else value for value in values]
    return values, scatters


def _gather(steps: Steps, one_hot: Value, value: Value) -> Value:
    *ids, label = one_hot.indices
    others = tuple(index for index in value.indices if index not in one_hot.indices)
    indices = (*ids, *others)
    cost = Cost(0, 3 * steps.bytes(indices), steps.bytes(indices))
    if isinstance(value.pending, OneHot):
        match = Match(
            Alignment.of(ids, indices), Alignment.of(value.indices[:-1], indices), steps.budget.dtype
        )
        return steps.add(match, [one_hot, value], indices, cost)
    shared = [index for index in ids if index in value.indices]
    value = steps.materialized(value)
    gather = Gather(value.dims((*shared, label, *others)), one_hot.dims(shared))
    return steps.add(gather, [one_hot, value], indices, cost)


def scatter(steps: Steps, one_hot: Value, value: Value, kept: set[str]) -> Value:
    *ids, label = one_hot.indices
    batch = tuple(index for index in ids if index in kept)
    ordered = (*batch, *(index for index in ids if index not in kept))
    others = tuple(index for index in value.indices if index not in ids)
    kernel = Scatter(one_hot.dims(ordered), len(batch), Alignment.of(value.indices, ordered + others))
    size = steps.bytes(ordered + others)
    return steps.add(kernel, [one_hot, value], (*batch, label, *others), Cost(0, 4 * size, size))
