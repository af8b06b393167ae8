"""Sums of the gradients in each group of examples, still as their factors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from exgrad.checks import describe, require_count
from exgrad.einsum.expression import Einsum, unused_name
from exgrad.einsum.memory import to_device
from exgrad.einsum.segments import Numbers, Segments, take_segments
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError


def checked_groups(index: Any, count: int, size: int | None) -> tuple[Numbers, int]:
    groups = np.asarray(index.detach().cpu() if isinstance(index, torch.Tensor) else index)
    if groups.shape != (count,) or (count and groups.dtype.kind not in "iu"):
        raise ExgradError(
            f"index is {describe(index)}, expected {count} integers: each example's group. For names, take the codes "
            "from numpy.unique(names, return_inverse=True)."
        )
    groups = groups.astype(np.int64)
    size = int(groups.max(initial=-1)) + 1 if size is None else require_count(size, "size", least=0)
    if count and not 0 <= groups.min() <= groups.max() < size:
        raise ExgradError(
            f"index runs from {groups.min()} to {groups.max()}, but the groups are numbered from 0 to {size - 1}. "
            "Leave out an example with g[mask] first, or pass a larger size."
        )
    return groups, size


def grouped(array: EinsumSum, groups: Numbers, size: int, dtype: torch.dtype) -> EinsumSum:
    if (stored := array.stored) is not None:
        sums = stored.new_zeros(size, *stored.shape[1:], dtype=dtype)
        return EinsumSum.of(
            sums.index_add(0, to_device(groups, array.device), stored.to(dtype)), array.indices
        )
    return EinsumSum([_regrouped(term, groups, size) for term in array.terms])


def _regrouped(term: Einsum, groups: Numbers, size: int) -> Einsum:
    """The examples become rows, which a table of segments gives to their groups."""
    example, device = term.output[0], term.tensors()[0].device
    if (taken := take_segments(term, example)) and example not in taken[0].indices:
        rest, row, examples = taken
        return rest.times(
            Segments.of(np.where(examples < 0, -1, groups[examples]), size, device), (row, example)
        )
    member = unused_name("member", term.indices)
    segments = Segments.of(groups, size, device)
    table = (
        segments
        if term.can_rearrange(example)
        else segments.index_select(1, torch.arange(size, device=device))
    )
    return term.rename({example: member}).times(table, (member, example)).keeping(term.output)
