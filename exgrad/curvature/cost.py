"""What a quantity costs: its stages of backward passes for the whole batch, and how many of those run at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple, TypeAlias

import torch

from exgrad.capture import Capture
from exgrad.checks import describe_bytes
from exgrad.einsum.explanation import Explanation
from exgrad.ownership.structure import parameter_views
from exgrad.progress import patient_bar

Advance: TypeAlias = Callable[[int], None]  # counts so many passes as done
_FEW, _MANY = 32, 150  # passes: as many as an estimate from 16 probes takes, and as long as it takes
_MOST_ROWS = 12
# The gradients that one batched pass may handle. Each pass pays for each node, so a long graph of small tensors, such
# as an unrolled recurrence, gets more: under a fixed bound its passes too would grow with its length.
_LEAST_BYTES, _BYTES_PER_NODE, _MOST_BYTES = 2**26, 2**17, 2**31
_MOST_COLUMNS = 256


class Stage(NamedTuple):
    work: str
    passes: int
    run: Callable[[Advance], Iterable[Any]] = lambda _: ()  # takes them, and yields the result's summands
    iterative: bool = False  # then the passes are a typical number


class CostTable(Explanation):
    """A table to print, with its total as ``passes``, and the peak memory to expect as ``bytes``."""

    passes: int
    bytes: int


def cost_table(stages: Sequence[Stage], size: int, cheaper: str | None) -> CostTable:
    """``cheaper`` is the call to advise if they take long."""
    total = sum(stage.passes for stage in stages)
    roughly = ", roughly" * any(stage.iterative for stage in stages)
    if len(stages) > _MOST_ROWS:
        stages = sorted(stages, key=lambda stage: -stage.passes)
        shown, others = stages[: _MOST_ROWS - 1], stages[_MOST_ROWS - 1 :]
        stages = [*shown, Stage(f"{len(others)} smaller stages", sum(stage.passes for stage in others))]
    rows = [("passes", "work"), *((f"{stage.passes:,}", stage.work) for stage in stages)]
    rows.append((f"{total:,}", f"in all{roughly}, with about {describe_bytes(size)} of memory"))
    width = max(len(passes) for passes, _ in rows)
    lines = [f"{passes:>{width}}  {work}" for passes, work in rows]
    table = CostTable("\n".join(lines + [f"{cheaper} takes far fewer."] * bool(cheaper and total > _MANY)))
    table.passes, table.bytes = total, size
    return table


def iteration(size: int, dtype: torch.dtype, passes_per_product: int = 1) -> Stage:
    """Small classifiers took 6 to 37 products, and the most before training, when eigenvalues lie close."""
    products = min(size, 24 if dtype == torch.float64 else 16)
    return Stage("Lanczos iteration, typically", products * passes_per_product, iterative=True)


def run_stages(stages: Sequence[Stage]) -> Iterator[Any]:
    with exact_bar(sum(stage.passes for stage in stages)) as advance:
        for stage in stages:
            yield from stage.run(advance)


def exact_bar(passes: int) -> AbstractContextManager[Advance]:
    description = f"Exact curvature takes {passes:,} passes; estimate() takes far fewer"
    return patient_bar(description, passes) if passes > _FEW else nullcontext(lambda _: None)


def chunks(count: int, step: int, advance: Advance = lambda _: None) -> Iterator[slice]:
    for start in range(0, count, step):
        stop = min(count, start + step)
        yield slice(start, stop)
        advance(stop - start)


def entries_per_column(capture: Capture) -> int:
    """A pass stops above the views of weights, of which a recurrence has some at every step."""
    graph = capture.graph
    views = [graph.nodes[at] for at in parameter_views(graph.topology) if graph.topology.below[at]]
    return graph.entries() - sum(prod(shape) for node in views for shape in node.shapes)


def columns_per_pass(capture: Capture, itemsize: int, extra_entries: int = 0) -> int:
    each = max(1, (entries_per_column(capture) + extra_entries) * itemsize)
    allowed = min(_MOST_BYTES, max(_LEAST_BYTES, _BYTES_PER_NODE * len(capture.graph.nodes)))
    return max(1, min(_MOST_COLUMNS, allowed // each))
