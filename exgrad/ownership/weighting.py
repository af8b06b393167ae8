"""The test behind both probes. Backward is linear: weight each example's seed, and an entry that comes back scaled by
one example's weight, in every pass, belongs to that example.

The weights are signed powers of two, which scale exactly in any precision, so faint mixing shows too.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from exgrad.ops.base import Table
from exgrad.ops.tables import NOBODY, collapse

_EXPONENTS = 16  # from -8 to 7; with the sign, a weight spells one digit of an example's number
_BASE = 2 * _EXPONENTS
_LEAST_PASSES = 3
_REORDERED_SUM = 1e-6  # not even a CPU always adds in the same order


class Weights(NamedTuple):
    """The first ``digits`` passes spell out a random code for each example. The others, drawn anew, confirm it."""

    values: Tensor  # (pass, example)
    numbering: Tensor  # the example that each code stands for
    digits: int


@lru_cache(maxsize=16)
def weights_for(count: int, device: torch.device) -> Weights:
    generator = torch.Generator().manual_seed(count)
    digits = next(digits for digits in range(1, 7) if _BASE**digits >= count)
    codes, *others = [
        torch.randperm(_BASE**digits, generator=generator, device="cpu")[:count]
        for _ in range(max(_LEAST_PASSES, digits + 1) - digits + 1)
    ]
    symbols = torch.stack([codes // _BASE**digit for digit in range(digits)] + others) % _BASE
    values = torch.exp2((symbols % _EXPONENTS - _EXPONENTS // 2).float()) * torch.where(
        symbols < _EXPONENTS, 1, -1
    )
    numbering = torch.zeros(_BASE**digits, dtype=torch.int32, device="cpu")  # an unused code fails the check
    numbering[codes] = torch.arange(count, dtype=torch.int32, device="cpu")
    return Weights(values.to(device), numbering.to(device), digits)


class ScalingTest:
    """About one gradient, gathered pass by pass. ``plain`` stacks one or more forms of it, from unweighted seeds.

    Without ``noise``, each entry is judged alone, and has to scale all but exactly. An accelerator's atomic adds leave
    errors that follow the summands, which a sum may be far smaller than. So with ``noise``, each row goes to the owner
    of its largest entry, and may be off by that share of it.
    """

    def __init__(self, plain: Tensor, weights: Weights, noise: Tensor | float | None = None) -> None:
        self._plain, self._weights, self._by_rows = plain, weights, noise is not None
        precision, self._sizes = torch.finfo(plain.dtype), plain.abs()
        self._margin = min(_REORDERED_SUM, 8 * precision.eps) if noise is None else noise
        if self._by_rows:
            self._sizes, self._largest = self._sizes.max(-1, keepdim=True)
        # Scaling is inexact near underflow, so entries this small prove nothing. Half precision has no such room.
        self._negligible = 0.0 if plain.dtype == torch.float16 else precision.tiny * 2.0**20
        self._silent = self._sizes <= self._negligible
        self._pending: list[tuple[int, Tensor]] = []
        self._code = torch.zeros_like(self._sizes, dtype=torch.int32)
        self._owners: Tensor | None = None
        self._holds = plain.isfinite().all()

    def observe(self, number: int, weighted: Tensor) -> None:
        self._pending.append((number, weighted))
        if self._owners is None:
            sides = [
                side.gather(-1, self._largest) if self._by_rows else side for side in (weighted, self._plain)
            ]
            ratio = (sides[0] / sides[1]).float().nan_to_num_(1, 1, 1)
            exponent = ratio.abs().log2_().round_().add_(_EXPONENTS // 2).clamp_(0, _EXPONENTS - 1)
            self._code += (exponent.int() + _EXPONENTS * (ratio < 0)) * _BASE**number
            if number + 1 < self._weights.digits:
                return
            self._owners = self._weights.numbering[self._code]
        while self._pending:
            number, weighted = self._pending.pop()
            weights = self._weights.values[number].to(weighted.dtype)[self._owners]
            error, weights = (weighted - self._plain * weights).abs(), weights.abs()
            margin = self._sizes * weights * self._margin + weights.clamp_min(1) * (
                self._negligible * 2.0**-12
            )
            self._holds &= (error <= torch.where(self._silent, self._negligible * 2.0**9, margin)).all()

    def verdict(self) -> Table | None:
        assert self._owners is not None
        # Both in one copy, for which an accelerator waits once.
        table = (
            self._owners.masked_fill(self._silent, NOBODY)
            .masked_fill_(~self._holds, NOBODY - 1)
            .cpu()
            .numpy()
        )
        owners = None if table.size and table.flat[0] < NOBODY else collapse(table, 0)
        return None if owners is None else np.asarray(owners[0], dtype=np.int64)
