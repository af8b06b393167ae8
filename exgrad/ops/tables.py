"""Owner tables, and how they pass through an operation that picks or places entries.

A table has the rank of its tensor, and holds for each entry the one example whose loss has a gradient there. An axis
along which that does not vary has length one. Tables are small, and stay on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from exgrad.graph.nodes import Shape
from exgrad.ops.base import SHARED, Table, Unowned

NOBODY = -1  # no loss has a gradient at this entry
# For each axis of one tensor: the other tensor's axis that it runs with, or the positions of the other's entries.
Positions: TypeAlias = Sequence[int | Table]


def gathered_from(table: Table, positions: Positions, shape: Shape) -> Table | Unowned:
    """The owners of an input of this shape, given that each entry of the output draws on it at ``positions``."""
    spanned = np.broadcast_shapes(table.shape, *[at.shape for at in positions if not isinstance(at, int)])
    is_short = [isinstance(at, int) and spanned[at] == 1 for at in positions]
    sizes = [1 if short else size for short, size in zip(is_short, shape, strict=True)]
    flat = np.zeros(spanned, dtype=np.int64)
    for at, size in zip(positions, sizes, strict=True):
        if size > 1:
            flat = flat * size + _spelled_out(at, spanned) % size
    owners = np.broadcast_to(table, spanned)
    claimed = owners != NOBODY
    flat, owners, found = flat[claimed], owners[claimed], np.full(prod(sizes), NOBODY)
    found[flat] = owners
    return found.reshape(sizes) if np.array_equal(found[flat], owners) else SHARED


def scattered_to(table: Table, positions: Positions, shape: Shape) -> Table:
    """The owners of an input of this shape, given that each of its entries goes to ``positions`` in the output."""
    unit = np.zeros([1] * len(shape), dtype=np.int64)
    index = [_spelled_out(at, shape) if table.shape[axis] != 1 else unit for axis, at in enumerate(positions)]
    return np.asarray(table[tuple(index)])


def _spelled_out(at: int | Table, shape: Shape) -> Table:
    return along(np.arange(shape[at]), at, len(shape)) if isinstance(at, int) else at


def only_along(axis: int, positions: Table, rank: int) -> Positions:
    """For an operation that leaves all other axes as they are."""
    positions = positions if positions.ndim == rank else along(positions, axis, rank)
    return [*range(axis), positions, *range(axis + 1, rank)]


def along(values: Table, axis: int, rank: int) -> Table:
    return values.reshape([-1 if other == axis else 1 for other in range(rank)])


def collapse(table: Table, axes: int | Shape) -> Table | None:
    """With these axes of length one, if no two examples meet along them."""
    highest: Table = table.max(axes, keepdims=True)
    return highest if highest.size == table.size or ((table == highest) | (table == NOBODY)).all() else None


def summed_to(table: Table, shape: Shape) -> Table | Unowned:
    """The owners of a tensor of this shape that was broadcast to the table's."""
    padded = (1,) * (table.ndim - len(shape)) + shape
    found = collapse(table, tuple([axis for axis, size in enumerate(padded) if size == 1]))
    return SHARED if found is None else found.reshape(found.shape[table.ndim - len(shape) :])


def reshaped(table: Table, old: Shape, new: Shape) -> Table:
    varying = [axis for axis, size in enumerate(table.shape) if size > 1]
    if old == new or not varying:
        return table if old == new else table.reshape([1] * len(new))
    first, end = varying[0], varying[-1] + 1
    outer, inner = prod(old[:first]), prod(old[end:])
    # The new axes that lie wholly outside, or wholly inside, the varying ones stay short.
    before = sum([outer % size == 0 for size in accumulate(new, mul)])
    after = sum([inner % size == 0 for size in accumulate(reversed(new), mul)])
    spanned = outer // prod(new[:before]), *old[first:end], inner // prod(new[len(new) - after :])
    values = table.reshape(1, *table.shape[first:end], 1)
    values = values if values.shape == spanned else np.broadcast_to(values, spanned)
    return values.reshape([1] * before + [*new[before : len(new) - after]] + [1] * after)


def to_host(*tensors: Tensor) -> list[Table]:
    """Indices or masks, with expanded axes of length one. An accelerator has to wait once for them all."""
    short = [t[tuple([slice(None) if stride else slice(1) for stride in t.stride()])] for t in tensors]
    if len(away := [tensor for tensor in short if not tensor.is_cpu]) > 1:
        pieces = iter(torch.cat([t.flatten().long() for t in away]).cpu().split([t.numel() for t in away]))
        short = [t if t.is_cpu else next(pieces).view(t.shape).to(t.dtype) for t in short]
    return [tensor.cpu().numpy() for tensor in short]
