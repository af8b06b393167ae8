"""Ragged examples: a term sums over rows, and one-hot rows say which example each of them belongs to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.einsum.expression import Einsum
from exgrad.einsum.memory import to_device
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.operands import Derived, Operand

Numbers = NDArray[np.int64]


class Segments(OneHot):
    """``(row, class)``, for classes that each have many rows. ``buckets.py`` multiplies them class by class."""

    on_host: Numbers  # the ids once more, so that grouping the rows makes no accelerator wait

    @classmethod
    def of(cls, ids: Numbers, classes: int, device: torch.device) -> Segments:
        return cls(to_device(ids, device), classes).changed(on_host=ids)

    def narrow(self, dim: int, start: int, length: int) -> Segments:
        part = super().narrow(dim, start, length)
        return part if dim else part.changed(on_host=self.on_host[start : start + length])

    def index_select(self, dim: int, index: Tensor) -> Operand:
        if dim:
            return super().index_select(dim, index)
        return self.changed(base=self.base.index_select(0, index), on_host=self.on_host[index.cpu().numpy()])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Derived:
        return self.plain().unflatten(dim, sizes)

    def plain(self) -> OneHot:
        return OneHot(self.base, *self.trailing).changed(cuts=self.cuts)

    def numbers(self) -> Numbers:
        """Each row's class, or -1 for one that has none."""
        ids = self.on_host - self.first
        return np.where((ids >= 0) & (ids < self.shape[1]), ids, -1)


def row_index(term: Einsum, of: str | None = None) -> str | None:
    """The index along which the term's rows are sorted into classes: into those of the index ``of``, if given."""
    found = [axes[0] for part, axes in term.factors() if type(part) is Segments and of in (None, axes[1])]
    return found[0] if found else None


def take_segments(term: Einsum, index: str) -> tuple[Einsum, str, Numbers] | None:
    """The term without its segments along ``index``, the index of their rows, and each row's class."""
    found = [(part, axes[0]) for part, axes in term.factors() if type(part) is Segments and axes[1] == index]
    if len(found) != 1 or len(term.operands) == 1:
        return None
    ((segments, row),) = found
    if row in term.output or not term.can_rearrange(row):
        return None
    others = [(part, axes) for part, axes in term.factors() if part is not segments or axes != (row, index)]
    return Einsum.of(term.output, *others), row, segments.numbers()


def select(term: Einsum, index: str, positions: Tensor) -> Einsum:
    """As ``term.select``. Of segments it keeps only the chosen classes' rows, so that no other's NaN can reach them."""
    if (taken := take_segments(term, index)) is None:
        return term.select(index, positions)
    rest, row, ids = taken
    chosen = positions.cpu().numpy()
    order = ids.argsort(kind="stable")
    starts, ends = (ids[order].searchsorted(chosen, side) for side in ("left", "right"))
    new = np.repeat(np.arange(len(chosen)), ends - starts)
    rows = order[np.arange(len(new)) + (ends - (ends - starts).cumsum())[new]]
    rest = rest.select(index, positions).select(row, positions.new_tensor(rows if len(rows) else [0]))
    if not len(rows):  # an einsum needs a row
        rest = rest.map(lambda part: torch.zeros_like(part) if part.is_floating_point() else part)
        new = np.array([-1])
    return rest.times(Segments.of(new, len(chosen), positions.device), (row, index))
