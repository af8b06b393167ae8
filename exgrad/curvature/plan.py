"""What an exact quantity will cost, in backward passes for the whole batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from exgrad.einsum.explanation import Explanation

PLANNED = "diagonal", "trace", "fro", "spectral"
_MANY = 150  # an estimate from 16 probes takes about as long


class Stage(NamedTuple):
    work: str
    passes: int
    iterative: bool = False  # then the passes are a typical number


class Plan(Explanation):
    """A table to print, and its total as ``passes``."""

    passes: int


def iteration(size: int, dtype: torch.dtype, passes_per_product: int = 1) -> Stage:
    """Small classifiers took 6 to 37 products, and the most before training, when eigenvalues lie close."""
    products = min(size, 24 if dtype == torch.float64 else 16)
    return Stage("Lanczos iteration, typically", products * passes_per_product, iterative=True)


def plan_of(stages: Sequence[Stage], cheaper: str | None) -> Plan:
    """``cheaper`` is the call to advise if they take long."""
    total = sum(stage.passes for stage in stages)
    rows = [("passes", "work"), *((f"{stage.passes:,}", stage.work) for stage in stages)]
    rows.append((f"{total:,}", "in all, roughly" if any(stage.iterative for stage in stages) else "in all"))
    width = max(len(passes) for passes, _ in rows)
    lines = [f"{passes:>{width}}  {work}" for passes, work in rows]
    plan = Plan("\n".join(lines + [f"{cheaper} takes far fewer."] * bool(cheaper and total > _MANY)))
    plan.passes = total
    return plan
