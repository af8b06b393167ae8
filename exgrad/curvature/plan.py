"""What an exact quantity will cost, in backward passes for the whole batch and in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from exgrad.checks import describe_bytes
from exgrad.einsum.explanation import Explanation

PLANNED = "diagonal", "trace", "fro", "spectral"
_MANY = 150  # an estimate from 16 probes takes about as long
_MOST_ROWS = 12


class Stage(NamedTuple):
    work: str
    passes: int
    iterative: bool = False  # then the passes are a typical number


class Plan(Explanation):
    """A table to print, with its total as ``passes``, and the peak memory to expect as ``bytes``."""

    passes: int
    bytes: int


def iteration(size: int, dtype: torch.dtype, passes_per_product: int = 1) -> Stage:
    """Small classifiers took 6 to 37 products, and the most before training, when eigenvalues lie close."""
    products = min(size, 24 if dtype == torch.float64 else 16)
    return Stage("Lanczos iteration, typically", products * passes_per_product, iterative=True)


def plan_of(stages: Sequence[Stage], size: int, cheaper: str | None) -> Plan:
    """``cheaper`` is the call to advise if they take long."""
    total = sum(stage.passes for stage in stages)
    if len(stages) > _MOST_ROWS:
        stages = sorted(stages, key=lambda stage: -stage.passes)
        shown, others = stages[: _MOST_ROWS - 1], stages[_MOST_ROWS - 1 :]
        stages = [*shown, Stage(f"{len(others)} smaller stages", sum(stage.passes for stage in others))]
    roughly = ", roughly" * any(stage.iterative for stage in stages)
    rows = [("passes", "work"), *((f"{stage.passes:,}", stage.work) for stage in stages)]
    rows.append((f"{total:,}", f"in all{roughly}, with about {describe_bytes(size)} of memory"))
    width = max(len(passes) for passes, _ in rows)
    lines = [f"{passes:>{width}}  {work}" for passes, work in rows]
    plan = Plan("\n".join(lines + [f"{cheaper} takes far fewer."] * bool(cheaper and total > _MANY)))
    plan.passes, plan.bytes = total, size
    return plan
