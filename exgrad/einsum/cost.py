"""The planner's cost model."""

from __future__ import annotations

from typing import NamedTuple

DEFAULT_MAX_BYTES = 2**28
CACHE_BYTES = 2**23  # on a CPU, scratch arrays this small stay in cache and in the allocator's pool
_FLOPS_PER_BYTE = 6  # arithmetic that a processor does in the time that it moves one byte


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
