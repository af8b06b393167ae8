"""Which example owns an entry of a tensor: the only one whose loss has a gradient there.

Owners are a *stride* where they follow a pattern: the entry at row-major position p belongs to example
``p // stride % count``. Reshaping leaves a stride as it is. Otherwise they are a *table*, as in ``ops/tables.py``.
Either may name an owner for an entry that has no gradient at all.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.memory import to_device
from exgrad.graph.nodes import Shape
from exgrad.ops.base import Table
from exgrad.ops.tables import NOBODY, collapse, reshaped

Owners: TypeAlias = int | Table
ONE_EACH = 1  # the stride of the losses: entry i belongs to example i


@lru_cache(maxsize=4096)
def locate(stride: int, shape: Shape, count: int) -> tuple[int, int] | None:
    """The axis that examples run along and their stride within it, unless they straddle axes."""
    step = 1
    for axis in range(len(shape) - 1, -1, -1):
        span = step * shape[axis]
        if span > stride:
            return (axis, stride // step) if stride % step == 0 and span % (stride * count) == 0 else None
        step = span
    return None


def as_table(owners: Owners, shape: Shape, count: int) -> Table:
    if not isinstance(owners, int):
        return owners
    return reshaped(
        np.arange(count).reshape(1, -1, 1), (prod(shape) // count // owners, count, owners), shape
    )


def on_device(owners: Owners, shape: Sequence[int], count: int, device: torch.device) -> Tensor:
    """The table as a tensor, which broadcasts to ``shape``."""
    return to_device(as_table(owners, tuple(shape), count), device)


def joined(first: Table, second: Table) -> Table | None:
    """The owners of a tensor that two operations use, unless they give an entry to different examples."""
    agree = (first == second) | (first == NOBODY) | (second == NOBODY)
    return np.asarray(np.maximum(first, second)) if agree.all() else None


def simplest(table: Table, shape: Shape, count: int) -> Owners:
    """A stride if one fits, which costs nothing to follow further. Otherwise the shortest form of the table."""
    for axis in reversed(range(table.ndim)):
        if table.shape[axis] > 1 and (table == (first := table.take([0], axis))).all():
            table = first
    for axis, size in enumerate(table.shape):
        others = tuple([other for other in range(table.ndim) if other != axis])
        if size % count or (line := collapse(table, others)) is None:
            continue
        line = line.reshape(-1)
        if line.max() < count - 1 or not (line == 0).any():  # a stride would claim too much for the absent
            continue
        for inner in {size // count, 1, int((line == 1).argmax())}:
            if (
                inner
                and size % (inner * count) == 0
                and joined(line, np.arange(size) // inner % count) is not None
            ):
                return inner * prod(shape[axis + 1 :])
    return table


def rows_by_example(owners: Owners, shape: Shape, count: int) -> Table:
    """(example, position): the row-major places of each example's entries, padded with the number of all entries."""
    flat = np.broadcast_to(as_table(owners, shape, count), shape).reshape(-1)
    order = flat.argsort(kind="stable")
    bounds = flat[order].searchsorted(np.arange(count + 1))
    places = bounds[:-1, None] + np.arange(max(1, np.diff(bounds).max()))
    return np.where(places < bounds[1:, None], order.take(places, mode="clip"), len(flat))


def has_rows_in_order(owners: Owners, shape: Sequence[int]) -> bool:
    """Whether row i belongs to example i alone."""
    stride, count = prod(shape[1:]), shape[0]
    if isinstance(owners, int):
        return count == 1 or owners == stride
    return joined(owners, as_table(stride, tuple(shape), count)) is not None
