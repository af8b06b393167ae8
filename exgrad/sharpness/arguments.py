"""Checks of the numbers that users pass."""

import math
from typing import Any

from exgrad.checks import require_count
from exgrad.errors import ExgradError
from exgrad.solvers import Limits

MAX_STEPS = 1000
MAX_BYTES = 2**30


def size(name: str, value: Any, *, zero: bool) -> float:
    try:
        if not isinstance(value, str | bool) and 0 <= float(value) < math.inf and (zero or value > 0):
            return float(value)
    except (TypeError, ValueError):
        pass
    least = "of zero or more" if zero else "above zero"
    raise ExgradError(f"{name}={value!r} is not a usable size. Pass one finite number {least}.")


def solver_limits(rtol: Any, max_steps: Any, max_bytes: Any, seed: Any) -> Limits:
    return Limits(
        rtol=None if rtol is None else size("rtol", rtol, zero=False),
        max_steps=require_count(max_steps, "max_steps"),
        max_bytes=int(size("max_bytes", max_bytes, zero=True)),
        seed=require_count(seed, "seed", least=0),
    )
