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
        self._blanks = list(blanks.values())
        self.memos: defaultdict[Hashable, Memo[None]] = defaultdict(Memo)  # by what is computed from it

    def __len__(self) -> int:
        return len(self._totals)

    def fill(self, tensors: Sequence[Tensor]) -> list[Total | None]:
        filling = dict(zip(map(id, self._blanks), tensors, strict=False))
        return [total and total.map(lambda blank: filling[id(blank)]) for total in self._totals]

    @cached_property
    def scaled(self) -> Template:
        """With one more tensor, which weights the first axis."""
        weights = torch.empty(0, device="meta")
        return Template(
            [total and total.scaled(weights, (0,)) for total in self._totals], [*self._blanks, weights]
        )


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


def scaled(totals: Sequence[Total | None], weights: Tensor) -> Sequence[Total | None]:
    """Times ``weights`` along the first axis."""
    if isinstance(totals, Filled) and all(tensor.device == weights.device for tensor in totals.tensors):
        return Filled(totals.template.scaled, [*totals.tensors, weights])
    return [total and total.scaled(weights.to(total.device), (0,)) for total in totals]


def tensors_in(totals: Sequence[Total | None]) -> Sequence[Tensor]:
    """Each once."""
    if isinstance(totals, Filled):
        return totals.tensors
    return list({id(tensor): tensor for total in totals if total for tensor in total.tensors()}.values())
