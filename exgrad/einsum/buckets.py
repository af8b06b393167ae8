"""Runs an einsum with ``Segments`` for what its rows cost.

Segments of similar length form a *bucket*, whose rows are gathered into ``(segment, position)`` with little padding.
Each bucket is then an ordinary einsum, for which the planner finds an order of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.expression import Einsum, Factor, Indices, unused_name
from exgrad.einsum.memory import allocate, to_device
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.operands import Operand, can_rearrange
from exgrad.einsum.segments import Numbers, Segments
from exgrad.einsum.steps import line_up, regroup

Mask = NDArray[np.bool_]
_PADDING = 0.25  # the share of rows that a bucket may add


class Grouping(NamedTuple):
    classes: Indices  # the indices whose values together name a segment
    rows: Indices  # the indices that have segments along all of those


class Bucket(NamedTuple):
    classes: dict[str, Numbers]  # by index: each segment's class
    rows: dict[str, tuple[Numbers, Mask]]  # by index: (segment, position), and which of those are padding


def grouping_for(einsum: Einsum) -> Grouping | None:
    """None where an ordinary plan does well, as for a bias: it would gather or scatter no more than a row at a time."""
    sorted_by: dict[str, list[str]] = {}
    for operand, axes in einsum.factors():
        if type(operand) is Segments and axes[0] not in einsum.output and einsum.can_rearrange(axes[0]):
            sorted_by.setdefault(axes[0], []).append(axes[1])
    for row, own in sorted_by.items():
        shared = [index for index in own if sum(index in other for other in sorted_by.values()) > 1]
        classes = tuple(dict.fromkeys(shared or [index for index in own if _outweighs(einsum, index, row)]))
        rows = tuple(index for index, other in sorted_by.items() if set(classes) <= set(other))
        if classes and all(_can_gather(part, axes, classes, rows) for part, axes in einsum.factors()):
            return Grouping(classes, rows)
    return None


def _outweighs(einsum: Einsum, index: str, row: str) -> bool:
    """Whether the output, or an operand without these rows, has more numbers for each class than a row has."""
    rivals = [axes for axes in (einsum.output, *einsum.inputs) if index in axes and row not in axes]
    return any(_entries(einsum, axes, index) > _width(einsum, row) for axes in rivals)


def _entries(einsum: Einsum, indices: Indices, *left_out: str) -> int:
    return prod([einsum.size(index) for index in indices if index not in left_out])


def _width(einsum: Einsum, row: str) -> int:
    """The numbers that one row holds."""
    parts = [axes for part, axes in einsum.factors() if row in axes and not isinstance(part, OneHot)]
    return max(1, sum([_entries(einsum, axes, row) for axes in parts]))


def _can_gather(operand: Operand, axes: Indices, classes: Indices, rows: Indices) -> bool:
    class_dims = [dim for dim, index in enumerate(axes) if index in classes]
    if own_rows := set(axes) & set(rows):
        return len(own_rows) == 1 and (not class_dims or type(operand) is Segments)
    if len(class_dims) > 1:
        return isinstance(operand, Tensor)
    return not class_dims or isinstance(operand, OneHot) or can_rearrange(operand, *class_dims)


class BucketedPlan:
    """It stands in for a ``Plan``. Its price is that of one bucket, as if all segments were equally long."""

    returns_result = False

    def __init__(
        self, einsum: Einsum, grouping: Grouping, budget: Budget, plan_for: Callable[[Einsum, Budget], Any]
    ) -> None:
        self.budget, self.inputs, self.output = budget, einsum.inputs, einsum.output
        self._classes, self._rows = grouping
        self._plan_for, self._inner = plan_for, budget._replace(max_bytes=max(1, budget.max_bytes // 2))
        self._segment = unused_name("segment", einsum.indices)
        self._kept = tuple(index for index in self._classes if index in self.output)
        self._others = tuple(index for index in self.output if index not in self._kept)
        self.cost = self.exact_cost(einsum.rounded().operands)

    def on(self, operands: Sequence[Operand]) -> Einsum:
        return Einsum(tuple(operands), self.inputs, self.output)

    def describe(self, operands: Sequence[Operand]) -> str:
        typical = self._typical(self.on(operands))[0]
        steps = self._plan_for(typical, self._inner).describe(typical.operands)
        return f"gather the rows of each {' and '.join(self._classes)}, in buckets of similar length; {steps}"

    def exact_cost(self, operands: Sequence[Operand]) -> Cost:
        typical, gathered = self._typical(self.on(operands))
        inner: Cost = self._plan_for(typical, self._inner).cost
        size = (gathered + prod(typical.shape)) * self.budget.dtype.itemsize
        return inner.beside(Cost(0, 3 * size, min(size, self._inner.slice_bytes))).beside(Cost(calls=8))

    def run(self, operands: Sequence[Operand]) -> Tensor:
        out = torch.zeros(self.on(operands).shape, dtype=self.budget.dtype, device=self.budget.device)
        self.write(operands, out, add=True)
        return out

    def write(self, operands: Sequence[Operand], out: Tensor, add: bool) -> None:
        einsum = self.on(operands)
        flat = regroup(self.output, self._kept, *zip(self._others))(out if add else out.zero_())
        for bucket in self._buckets(einsum):
            part = self._gathered(einsum, bucket)
            plan = self._plan_for(part, self._inner)
            targets = np.zeros(1, dtype=np.int64)  # along the first axis of ``flat``
            for index in self._kept:
                targets = targets * einsum.size(index) + bucket.classes[index]
            if self.budget.differentiable:
                values = plan.run(part.operands)
            elif _is_a_range(targets):
                plan.write(
                    part.operands, flat.narrow(0, int(targets[0]), len(targets)).view(part.shape), True
                )
                continue
            else:
                values = allocate(part.shape, flat.dtype, flat.device)
                plan.write(part.operands, values, False)
            flat.index_add_(0, to_device(targets, flat.device), values if self._kept else values[None])
        if flat.data_ptr() != out.data_ptr():  # its layout demanded a copy
            window = line_up(self.output, self._kept + self._others)(out)
            window.copy_(flat.view(window.shape))

    def _buckets(self, einsum: Einsum) -> Iterator[Bucket]:
        sizes = [einsum.size(index) for index in self._classes]
        keys = [self._keys(einsum, row) for row in self._rows]
        orders = [own.argsort(kind="stable") for own in keys]
        counts = np.stack([np.bincount(own + 1, minlength=prod(sizes) + 1) for own in keys])
        starts = counts.cumsum(1)
        lengths = counts[:, 1:]
        longest = np.where(lengths.all(0), lengths.max(0), 0)
        left = (-longest).argsort(kind="stable")[: np.count_nonzero(longest)]
        width = max([_width(einsum, row) for row in self._rows])
        result = _entries(einsum, self._others) if self._kept else 0
        spare_rows = self.budget.prices.call_bytes / 4 / width  # they take as long as starting another bucket
        while len(left):
            own = longest[left]
            wasteful = (own[0] - own).cumsum() > _PADDING * own.cumsum() + spare_rows
            fitting = self._inner.slice_bytes // ((int(own[0]) * width + result) * self.budget.dtype.itemsize)
            size = max(1, min(fitting, int(wasteful.argmax()) if wasteful.any() else len(left)))
            segments = np.sort(left[:size])
            left = left[size:]
            rows = {}
            for row, order, start, length in zip(self._rows, orders, starts, lengths, strict=True):
                # Padding repeats a segment's own last row, so that second derivatives see no mixing.
                positions = np.arange(length[segments].max())
                last = length[segments, None] - 1
                rows[row] = order[start[segments, None] + np.minimum(positions, last)], positions > last
            yield Bucket(dict(zip(self._classes, np.unravel_index(segments, sizes), strict=True)), rows)

    def _keys(self, einsum: Einsum, row: str) -> Numbers:
        """Each row's segment, or -1."""
        keys = np.zeros(einsum.size(row), dtype=np.int64)
        for index in self._classes:
            own = [part for part, axes in einsum.factors() if axes == (row, index)]
            ids = np.stack([part.numbers() for part in own if type(part) is Segments])
            valid = (keys >= 0) & (ids[0] >= 0) & (ids == ids[0]).all(0)
            keys = np.where(valid, keys * einsum.size(index) + ids[0], -1)
        return keys

    def _arranged(self, einsum: Einsum, change: Callable[[Operand, list[str], list[int]], Operand]) -> Einsum:
        """One bucket's einsum. ``change`` gives an operand the segments' axis for these indices, at these axes."""
        factors: list[Factor] = []
        for operand, axes in einsum.factors():
            if type(operand) is Segments and axes[0] in self._rows and axes[1] in self._classes:
                continue
            if picked := [index for index in axes if index in self._rows or index in self._classes]:
                operand = change(operand, picked, [axes.index(index) for index in picked])
                at = axes.index(picked[0]) if len(picked) == 1 else 0
                others = [index for index in axes if index not in picked or index in self._rows]
                axes = (*others[:at], self._segment, *others[at:])
            factors.append((operand, axes))
        return Einsum.of((self._segment, *self._others) if self._kept else self._others, *factors)

    def _gathered(self, einsum: Einsum, bucket: Bucket) -> Einsum:
        device = self.budget.device
        unmasked = set(self._rows)
        done: dict[tuple[object, ...], Operand] = {}  # twins stay one object, so that their steps are shared

        def gather(operand: Operand, picked: list[str], dims: list[int]) -> Operand:
            positions, padding = bucket.rows.get(picked[0]) or (bucket.classes[picked[0]], None)
            if isinstance(operand, Tensor):
                unmasked.discard(picked[0])
                if len(dims) > 1:
                    ids = tuple([to_device(bucket.classes[index], device) for index in picked])
                    return operand.movedim(dims, tuple(range(len(dims))))[ids]
            if (key := (id(operand), dims[0], positions.tobytes())) not in done:
                done[key] = _taken(operand, dims[0], positions, padding, device)
            return done[key]

        part = self._arranged(einsum, gather)
        for row in unmasked:
            part = part.times(to_device(~bucket.rows[row][1], device), (self._segment, row))
        return part

    def _typical(self, einsum: Einsum) -> tuple[Einsum, int]:
        """A stand-in for the one bucket, and the entries that it gathers."""
        uncut = {axes[1]: part.trailing[0] for part, axes in einsum.factors() if type(part) is Segments}
        mean_length = max(map(einsum.size, self._rows)) / prod(uncut[index] for index in self._classes)
        count = ceil(_entries(einsum, self._classes) * min(1, mean_length))
        done: dict[int, Operand] = {}

        def stand_in(operand: Operand, picked: list[str], dims: list[int]) -> Operand:
            shape = [size for dim, size in enumerate(operand.shape) if dim not in dims]
            at = dims[0] if len(dims) == 1 else 0
            shape[at:at] = [count, ceil(mean_length)] if picked[0] in self._rows else [count]
            if isinstance(operand, OneHot) and operand.free not in dims:
                return OneHot(torch.empty(shape[:-1], dtype=torch.long, device="meta"), shape[-1])
            return done.setdefault(id(operand), torch.empty(shape, dtype=self.budget.dtype, device="meta"))

        typical = self._arranged(einsum, stand_in)
        if self._segment not in typical.indices:
            typical = typical.times(torch.empty(count, device="meta"), (self._segment,))
        return typical, count * ceil(mean_length) * _width(einsum, self._rows[0])


def _is_a_range(numbers: Numbers) -> bool:
    return bool(numbers[-1] - numbers[0] == len(numbers) - 1 and (np.diff(numbers) == 1).all())


def _taken(operand: Operand, dim: int, rows: Numbers, padding: Mask | None, device: torch.device) -> Operand:
    """With the axes of ``rows`` in place of this one, and zeros for the padding if it is a tensor."""
    flat = rows.reshape(-1)
    operand = operand.plain() if isinstance(operand, Segments) else operand
    if _is_a_range(flat):
        operand = operand.narrow(dim, int(flat[0]), len(flat))
    else:
        operand = operand.index_select(dim, to_device(flat, device))
        if isinstance(operand, Tensor) and padding is not None and padding.any():
            operand.index_fill_(dim, to_device(np.flatnonzero(padding), device), 0)
    return operand if padding is None else operand.unflatten(dim, rows.shape)
