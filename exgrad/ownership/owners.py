"""Which example owns an entry of a tensor: the only one whose loss has a gradient there.

Owners are a *stride* where they follow a pattern: the entry at row-major position p belongs to example
``p // stride % count``. Reshaping leaves a stride as it is. Otherwise they are a tensor of example numbers.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

Owners: TypeAlias = int | Tensor
NOBODY = -1  # no loss has a gradient at this entry


@lru_cache(maxsize=4096)
def locate(stride: int, shape: tuple[int, ...], count: int) -> tuple[int, int] | None:
    """The axis that examples run along and their stride within it, unless they straddle axes."""
    step = 1
    for axis in range(len(shape) - 1, -1, -1):
        span = step * shape[axis]
        if span > stride:
            return (axis, stride // step) if stride % step == 0 and span % (stride * count) == 0 else None
        step = span
    return None


def spelled_out(owners: Owners, shape: Sequence[int], count: int, device: torch.device) -> Tensor:
    if isinstance(owners, Tensor):
        return owners.reshape(shape)
    return (torch.arange(prod(shape), device=device) // owners % count).view(tuple(shape))


def collapse(owners: Tensor, dim: int) -> Tensor | None:
    """The owners with this axis of length one, if they do not vary along it."""
    highest = owners.amax(dim, keepdim=True)
    return highest if bool(((owners == highest) | (owners == NOBODY)).all()) else None


def rows_by_example(owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """From owners (group, row): each example's rows (group, example, position), and which are not padding."""
    ordered, order = owners.long().sort(dim=1, stable=True)
    examples = torch.arange(count + 1, device=owners.device).repeat(len(owners), 1)
    bounds = torch.searchsorted(ordered.contiguous(), examples)
    places = bounds[:, :-1, None] + torch.arange(max(1, int(bounds.diff().max())), device=owners.device)
    rows = order.gather(1, places.clamp_max(owners.shape[1] - 1).flatten(1)).view(places.shape)
    return rows, places < bounds[:, 1:, None]


def has_rows_in_order(owners: Owners, shape: Sequence[int]) -> bool:
    """Whether row i belongs to example i alone."""
    stride, count = prod(shape[1:]), shape[0]
    if isinstance(owners, int):
        return count == 1 or owners == stride
    return bool(((owners == spelled_out(stride, shape, count, owners.device)) | (owners == NOBODY)).all())
