"""What a plan may use, and the planner's cost model."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

DEFAULT_MAX_BYTES = 2**28
CACHE_BYTES = 2**23  # on a CPU, scratch arrays this small stay in cache and in the allocator's pool
VECTOR_LANES = 16  # matrix and convolution kernels work on this many columns or channels at once
_FLOPS_PER_BYTE = 6  # arithmetic that a processor does in the time that it moves one byte


class Budget(NamedTuple):
    """What a plan depends on besides its einsum."""

    dtype: torch.dtype
    device: torch.device
    max_bytes: int = DEFAULT_MAX_BYTES
    differentiable: bool = False  # a graph keeps every slice alive, so nothing is sliced or written in place

    @property
    def slice_bytes(self) -> int:
        """The scratch memory to aim for. Libraries take some that the costs do not know of."""
        limit = self.max_bytes * 3 // 4
        return min(limit, CACHE_BYTES) if self.device.type == "cpu" else limit


class Cost(NamedTuple):
    flops: float = 0
    moved: float = 0  # bytes read and written
    scratch: int = 0  # bytes held besides the operands and the result

    @property
    def time(self) -> float:
        return self.flops + _FLOPS_PER_BYTE * self.moved

    def beside(self, other: Cost) -> Cost:
        """Both pieces of work, with the scratch of both held at once."""
        return Cost(self.flops + other.flops, self.moved + other.moved, self.scratch + other.scratch)

    def then(self, other: Cost) -> Cost:
        """Both pieces of work, the second after the first has freed its scratch."""
        return Cost(self.flops + other.flops, self.moved + other.moved, max(self.scratch, other.scratch))

    def repeated(self, times: float) -> Cost:
        return Cost(self.flops * times, self.moved * times, self.scratch)


CALL = Cost(moved=2**17)  # starting a kernel and its threads takes as long as moving this much


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums of many products need at least single precision."""
    return dtype if dtype is torch.float64 else torch.float32


def full_precision() -> AbstractContextManager[object]:
    """Suspends autocast, which would run our products in half precision inside the caller's region."""
    guard: AbstractContextManager[object] = torch._C._DisableAutocast()
    return guard
