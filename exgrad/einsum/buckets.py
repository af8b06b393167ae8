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
from exgrad.einsum.operands import Operand
from exgrad.einsum.segments import Numbers, Segments

Mask = NDArray[np.bool_]
_PADDING = 0.25  # the share of rows that a bucket may add


class Grouping(NamedTuple):
    classes: Indices  # the indices whose values together name a segment
    rows: Indices  # the indices that have segments along all of those


class Bucket(NamedTuple):
    segments: Numbers  # their numbers, row-major over the classes
    rows: dict[str, tuple[Numbers, Mask]]  # by index: (segment, position), and which of those are padding


def grouping_for(einsum: Einsum) -> Grouping | None:
    """None where an ordinary plan does well, as for a bias: it would gather or scatter no more than a row at a time."""
    sorted_by: dict[str, list[str]] = {}
    for operand, axes in einsum.factors():
        if type(operand) is Segments and axes[0] not in einsum.output and einsum.can_rearrange(axes[0]):
            sorted_by.setdefault(axes[0], []).append(axes[1])
    for row, own in sorted_by.items():
        classes = [index for index in own if sum([index in other for other in sorted_by.values()]) > 1]
        if not classes:
            rivals = [einsum.output, *[axes for axes in einsum.inputs if row not in axes]]
            wide = _width(einsum, row)
            classes = [
                c for c in own if any(c in axes and _entries(einsum, axes, c) > wide for axes in rivals)
            ]
        classes = list(dict.fromkeys(classes))
        grouping = Grouping(
            tuple(classes), tuple([r for r, other in sorted_by.items() if set(classes) <= set(other)])
        )
        if classes and all(_can_gather(part, axes, grouping) for part, axes in einsum.factors()):
            return grouping
    return None


def _entries(einsum: Einsum, indices: Indices, *left_out: str) -> int:
    return prod([einsum.size(index) for index in indices if index not in left_out])


def _width(einsum: Einsum, row: str) -> int:
    """The numbers that one row holds."""
    parts = [axes for part, axes in einsum.factors() if row in axes and not isinstance(part, OneHot)]
    return max(1, sum([_entries(einsum, axes, row) for axes in parts]))


def _can_gather(operand: Operand, axes: Indices, grouping: Grouping) -> bool:
    rows, classes = (
        [index for index in axes if index in indices] for indices in (grouping.rows, grouping.classes)
    )
    if rows:
        return len(rows) == 1 and (not classes or type(operand) is Segments)
    if not classes or isinstance(operand, Tensor):
        return True
    return len(classes) == 1 and (
        isinstance(operand, OneHot) or operand.can_rearrange(axes.index(classes[0]))
    )


class BucketedPlan:
    """It stands in for a ``Plan``. Its price is that of one bucket, as if all segments were equally long."""

    writes_directly = returns_result = False

    def __init__(
        self, einsum: Einsum, grouping: Grouping, budget: Budget, plan_for: Callable[[Einsum, Budget], Any]
    ) -> None:
        self.budget, self.inputs, self.output = budget, einsum.inputs, einsum.output
        self._classes, self._rows = grouping
        self._plan_for, self._inner = plan_for, budget._replace(max_bytes=max(1, budget.max_bytes // 2))
        self._segment = unused_name("segment", einsum.indices)
        self._placed = tuple([index for index in self._classes if index in self.output])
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
        einsum = self.on(operands)
        order = (*self._placed, *[index for index in self.output if index not in self._placed])
        shape, count = tuple(map(einsum.size, order)), _entries(einsum, self._placed)
        flat = torch.zeros(
            count, *shape[len(self._placed) :], dtype=self.budget.dtype, device=self.budget.device
        )
        self._add_to(flat, einsum)
        return flat.view(shape).permute(tuple(map(order.index, self.output)))

    def write(self, operands: Sequence[Operand], out: Tensor, add: bool) -> None:
        moved = out.movedim(tuple(map(self.output.index, self._placed)), tuple(range(len(self._placed))))
        rest = moved.shape[len(self._placed) :]
        if len(self._placed) < 2 or moved.is_contiguous():
            flat = moved if len(self._placed) == 1 else moved.view(-1, *rest) if self._placed else moved[None]
            self._add_to(flat if add else flat.zero_(), self.on(operands))
        else:
            (out.add_ if add else out.copy_)(self.run(operands))

    def _add_to(self, flat: Tensor, einsum: Einsum) -> None:
        """``flat`` has one axis in front for the classes in the output."""
        sizes = tuple(map(einsum.size, self._classes))
        for bucket in self._buckets(einsum):
            classes = dict(zip(self._classes, np.unravel_index(bucket.segments, sizes), strict=True))
            part = self._gathered(einsum, bucket, classes)
            plan, at = self._plan_for(part, self._inner), np.arange(1)
            if self._placed:
                at = np.ravel_multi_index(
                    [classes[c] for c in self._placed], tuple(map(einsum.size, self._placed))
                )
            if _is_a_range(at) and not self.budget.differentiable:
                plan.write(
                    part.operands, flat.narrow(0, int(at[0]), len(at)) if self._placed else flat[0], True
                )
                continue
            if self.budget.differentiable:
                values = plan.run(part.operands)
            else:
                plan.write(part.operands, values := allocate(part.shape, flat.dtype, flat.device), False)
            flat.index_add_(0, to_device(at, flat.device), values if self._placed else values[None])

    def _buckets(self, einsum: Einsum) -> Iterator[Bucket]:
        count, orders, starts, lengths = _entries(einsum, self._classes), [], [], []
        for row in self._rows:
            keys = self._keys(einsum, row)
            lengths.append(np.bincount(keys + 1, minlength=count + 1))
            starts.append(lengths[-1].cumsum()[:-1])
            orders.append(keys.argsort(kind="stable"))
            lengths[-1] = lengths[-1][1:]
        longest = np.where(np.all(lengths, 0), np.max(lengths, 0), 0)
        left = (-longest).argsort(kind="stable")[: np.count_nonzero(longest)]
        width = max([_width(einsum, row) for row in self._rows])
        result = _entries(einsum, self.output, *self._placed) if self._placed else 0
        spare_rows = self.budget.prices.call_bytes / 4 / width  # they take as long as starting another bucket
        while len(left):
            own = longest[left]
            wasteful = (own[0] - own).cumsum() > _PADDING * own.cumsum() + spare_rows
            fitting = self._inner.slice_bytes // ((int(own[0]) * width + result) * self.budget.dtype.itemsize)
            size = max(1, min(fitting, int(wasteful.argmax()) if wasteful.any() else len(left)))
            segments, left, rows = np.sort(left[:size]), left[size:], {}
            for row, order, start, length in zip(self._rows, orders, starts, lengths, strict=True):
                # Padding repeats a segment's own last row, so that second derivatives see no mixing.
                positions, last = np.arange(length[segments].max()), length[segments, None] - 1
                rows[row] = order[start[segments, None] + np.minimum(positions, last)], positions > last
            yield Bucket(segments, rows)

    def _keys(self, einsum: Einsum, row: str) -> Numbers:
        """Each row's segment, or -1."""
        keys, valid = np.zeros(einsum.size(row), dtype=np.int64), np.full(einsum.size(row), True)
        for index in self._classes:
            first, *others = [
                s.numbers() for s, axes in einsum.factors() if type(s) is Segments and axes == (row, index)
            ]
            keys, valid = keys * einsum.size(index) + first, valid & (first >= 0)
            for other in others:
                valid &= other == first
        return np.where(valid, keys, -1)

    def _arranged(self, einsum: Einsum, change: Callable[[Operand, Indices, list[str]], Operand]) -> Einsum:
        """One bucket's einsum. ``change`` gives an operand the segments' axis in place of those with these indices."""
        factors: list[Factor] = []
        for operand, axes in einsum.factors():
            if type(operand) is Segments and axes[0] in self._rows and axes[1] in self._classes:
                continue
            if picked := [index for index in axes if index in self._rows or index in self._classes]:
                others, at = (
                    [i for i in axes if i not in picked],
                    axes.index(picked[0]) if len(picked) == 1 else 0,
                )
                new = (self._segment, *[index for index in picked if index in self._rows])
                operand, axes = change(operand, axes, picked), (*others[:at], *new, *others[at:])
            factors.append((operand, axes))
        others = [index for index in self.output if index not in self._placed]
        return Einsum.of((self._segment, *others) if self._placed else tuple(others), *factors)

    def _gathered(self, einsum: Einsum, bucket: Bucket, classes: dict[str, Numbers]) -> Einsum:
        device, unmasked = self.budget.device, set(self._rows)
        done: dict[tuple[object, ...], Operand] = {}  # twins stay one object, so that their steps are shared

        def gather(operand: Operand, axes: Indices, picked: list[str]) -> Operand:
            dims = tuple(map(axes.index, picked))
            places, padding = bucket.rows.get(picked[0]) or (classes[picked[0]], None)
            if isinstance(operand, Tensor):
                unmasked.discard(picked[0])
                if len(dims) > 1:
                    ids = tuple([to_device(classes[index], device) for index in picked])
                    return operand.movedim(dims, tuple(range(len(dims))))[ids]
            if (key := (id(operand), dims, places.tobytes())) not in done:
                done[key] = _taken(operand, dims[0], places, padding, device)
            return done[key]

        part = self._arranged(einsum, gather)
        for row in unmasked:
            part = part.times(to_device(~bucket.rows[row][1], device), (self._segment, row))
        return part

    def _typical(self, einsum: Einsum) -> tuple[Einsum, int]:
        """A stand-in for the one bucket, and the entries that it gathers."""
        uncut = {axes[1]: part.all_classes for part, axes in einsum.factors() if type(part) is Segments}
        rows, total = max(map(einsum.size, self._rows)), prod(map(uncut.__getitem__, self._classes))
        count, length = ceil(_entries(einsum, self._classes) * min(1, rows / total)), ceil(rows / total)
        done: dict[int, Operand] = {}

        def stand_in(operand: Operand, axes: Indices, picked: list[str]) -> Operand:
            shape = [einsum.size(index) for index in axes if index not in picked]
            at = axes.index(picked[0]) if len(picked) == 1 else 0
            shape[at:at] = [count, length] if picked[0] in self._rows else [count]
            if isinstance(operand, OneHot) and axes[-1] not in picked:
                return OneHot(torch.empty(shape[:-1], dtype=torch.long, device="meta"), shape[-1])
            return done.setdefault(id(operand), torch.empty(shape, dtype=self.budget.dtype, device="meta"))

        typical = self._arranged(einsum, stand_in)
        if self._segment not in typical.indices:
            typical = typical.times(torch.empty(count, device="meta"), (self._segment,))
        return typical, count * length * _width(einsum, self._rows[0])


def _is_a_range(numbers: Numbers) -> bool:
    return bool(numbers[-1] - numbers[0] == len(numbers) - 1 and (np.diff(numbers) == 1).all())


def _taken(
    operand: Operand, dim: int, places: Numbers, padding: Mask | None, device: torch.device
) -> Operand:
    """With the axes of ``places`` in place of this one, and zeros for the padding if it is a tensor."""
    flat = places.reshape(-1)
    operand = operand.plain() if isinstance(operand, Segments) else operand
    if _is_a_range(flat):
        operand = operand.narrow(dim, int(flat[0]), len(flat))
    else:
        operand = operand.index_select(dim, to_device(flat, device))
        if isinstance(operand, Tensor) and padding is not None and padding.any():
            operand.index_fill_(dim, to_device(np.flatnonzero(padding), device), 0)
    return operand if padding is None else operand.unflatten(dim, places.shape)
