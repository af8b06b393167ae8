"""What a plan may use, and the planner's cost model."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from functools import cache
from operator import add
from typing import NamedTuple

import torch

DEFAULT_MAX_BYTES = 2**28


class Prices(NamedTuple):
    """They are fixed, since measured ones would change the plans, and so the last digits, from run to run."""

    flops_per_byte: int  # arithmetic that the device does in the time that it moves one byte
    call_bytes: int  # starting a kernel takes as long as moving this much
    cache_bytes: int  # scratch arrays this small are the quickest


_ON_CPU = Prices(6, 2**17, 2**23)
# From data sheets, and not tuned: some 20 TFLOP/s in float32, 1 TB/s, 8 µs for a launch, and no cache worth fitting.
_ON_ACCELERATOR = Prices(20, 2**23, sys.maxsize)


@cache
def prices_on(device: torch.device) -> Prices:
    return _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR


class Budget(NamedTuple):
    """What a plan depends on besides its einsum."""

    dtype: torch.dtype
    device: torch.device
    max_bytes: int = DEFAULT_MAX_BYTES
    differentiable: bool = False  # a graph keeps every slice alive, so nothing is sliced or written in place

    @property
    def slice_bytes(self) -> int:
        """The scratch memory to aim for. Libraries take some that the costs do not know of."""
        return min(self.max_bytes * 3 // 4, self.prices.cache_bytes)

    @property
    def prices(self) -> Prices:
        return prices_on(self.device)

    def time(self, cost: Cost) -> float:
        return cost.flops + self.prices.flops_per_byte * (cost.moved + self.prices.call_bytes * cost.calls)


class Cost(NamedTuple):
    flops: float = 0
    moved: float = 0  # bytes read and written
    scratch: int = 0  # bytes held besides the operands and the result
    calls: float = 0  # of kernels. On a CPU they count only where one step makes many

    def beside(self, other: Cost) -> Cost:
        """Both pieces of work, with the scratch of both held at once."""
        return Cost(*map(add, self, other))

    def then(self, other: Cost) -> Cost:
        """Both pieces of work, the second after the first has freed its scratch."""
        return self.beside(other)._replace(scratch=max(self.scratch, other.scratch))

    def repeated(self, times: float) -> Cost:
        return Cost(self.flops * times, self.moved * times, self.scratch, self.calls * times)


def full_precision() -> AbstractContextManager[object]:
    """Suspends autocast, which would run our products in half precision inside the caller's region."""
    guard: AbstractContextManager[object] = torch._C._DisableAutocast()
    return guard
