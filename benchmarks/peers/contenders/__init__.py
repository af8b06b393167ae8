"""Ways to compute a quantity. Each takes a `Workload`, does its one-off set-up, and returns a `Call`."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    run: Callable  # measured; it leaves nothing behind, so each call pays for freeing what it allocates
    before: Callable = lambda: None  # not measured; precedes each run
    read: Callable = lambda result: result  # not measured; turns the result into torch's layout
    warm_ups: int = 0  # runs in which it compiles or plans, and which count neither as time nor as memory
    release: Callable = lambda: None  # gives back memory kept from earlier runs, so that its peak counts it
    peak_bytes: int | None = None  # for a contender whose allocator `memory.peak_of` cannot see


class NotApplicable(Exception):
    """The contender has nothing to add on this workload, and is left out of the results."""
