"""The last tier: one backward pass per example, over one node or over the whole graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from exgrad.capture.boundary import Inputs
from exgrad.capture.collector import TermCollector
from exgrad.capture.uses import OwnedDeltas
from exgrad.checks import require_memory
from exgrad.einsum.expression import Einsum, axis_names
from exgrad.graph.columns import for_each_column
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Seeds, gradients_at, through_node
from exgrad.graph.topology import Link
from exgrad.ownership.owners import Owners, on_device


def loop_over_graph(collector: TermCollector, seeds: Seeds, owners: Sequence[Owners]) -> None:
    links = [link for link, mask in collector.topology.targets_at.items() if mask & collector.needs_loop]
    run = partial(gradients_at, collector.graph, links=links)
    for link, terms in zip(links, _loop(collector, run, seeds, owners, links), strict=True):
        collector.deliver(collector.topology.targets_at[link], terms)


def loop_over_node(collector: TermCollector, vertex: int, inputs: Inputs, owned: OwnedDeltas) -> None:
    slots, links = zip(*inputs, strict=True)
    run = partial(through_node, collector.graph, vertex, slots=slots)
    seeds = [(Link(vertex, output), delta) for output, (delta, _) in owned.items()]
    found = _loop(collector, run, seeds, [owners for _, owners in owned.values()], links)
    for link, terms in zip(links, found, strict=True):
        collector.add(link, terms, f"loop over {collector.graph.nodes[vertex].name}")


def _loop(
    collector: TermCollector,
    run: Callable[[Seeds], Grads],
    seeds: Seeds,
    owners: Sequence[Owners],
    links: Sequence[Link],
) -> list[list[Einsum]]:
    """The results must outlive the graph, so they are kept whole."""
    count, columns, first = collector.count, len(collector.columns), seeds[0][1]
    each = sum(prod(collector.graph.shape(link)) * collector.dtype(link).itemsize for link in links)
    subject, remedy = (
        "The slow path, which keeps every example's gradient,",
        "Use a smaller batch, or fewer parameters.",
    )
    require_memory(count * prod(first.shape[:columns]) * each, first.device, subject, remedy)
    tables = [
        on_device(owner, seed.shape[columns:], count, seed.device)
        for owner, (_, seed) in zip(owners, seeds, strict=True)
    ]
    rows: list[list[Tensor | None]] = [[] for _ in links]
    for example in range(count):
        own = [
            (link, torch.where(t == example, seed, 0)) for t, (link, seed) in zip(tables, seeds, strict=True)
        ]
        for found, gradient in zip(rows, for_each_column(run, own) if columns else run(own), strict=True):
            found.append(gradient)
    results: list[list[Einsum]] = []
    for found in rows:
        some = next((gradient for gradient in found if gradient is not None), None)
        if some is None:
            results.append([])
            continue
        stacked = torch.stack([torch.zeros_like(some) if row is None else row for row in found], columns)
        found.clear()
        results.append([Einsum.stored(stacked, collector.leading + axis_names(some.ndim - columns))])
    return results
