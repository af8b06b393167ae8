"""Sums of networks apart from their tensors, so that what is recorded for one set of tensors serves the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from exgrad.einsum.total import Total
from exgrad.recording import Memo


class Template:
    def __init__(self, totals: Sequence[Total | None], tensors: Sequence[Tensor]) -> None:
        blanks = {id(tensor): torch.empty(0, device="meta") for tensor in tensors}
        self._totals = [total and total.map(lambda tensor: blanks[id(tensor)]) for total in totals]
        self._slots = {id(blank): slot for slot, blank in enumerate(blanks.values())}
        self.memos: defaultdict[Hashable, Memo[None]] = defaultdict(Memo)  # by what is computed from it

    def __len__(self) -> int:
        return len(self._totals)

    def fill(self, tensors: Sequence[Tensor]) -> list[Total | None]:
        return [total and total.map(lambda blank: tensors[self._slots[id(blank)]]) for total in self._totals]


class Filled(Sequence[Total | None]):
    """A template with tensors. The sums are built only if someone asks for them."""

    def __init__(self, template: Template, tensors: Sequence[Tensor]) -> None:
        self.template, self.tensors = template, tensors

    def __len__(self) -> int:
        return len(self.template)

    def __getitem__(self, position: Any) -> Any:
        return self._totals[position]

    def __iter__(self) -> Iterator[Total | None]:
        return iter(self._totals)

    @cached_property
    def _totals(self) -> list[Total | None]:
        return self.template.fill(self.tensors)


def tensors_in(totals: Sequence[Total | None]) -> Sequence[Tensor]:
    """Each once."""
    if isinstance(totals, Filled):
        return totals.tensors
    return list({id(tensor): tensor for total in totals if total for tensor in total.tensors()}.values())
