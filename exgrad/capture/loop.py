"""The last tier: one backward pass per example, over one node or over the whole graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from exgrad.capture.reading import Flow, Reading
from exgrad.capture.uses import Unread
from exgrad.checks import require_memory
from exgrad.einsum.expression import Einsum, axis_names
from exgrad.graph.columns import for_each_column
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Seeds, gradients_at, through_node
from exgrad.graph.topology import Edge
from exgrad.ownership.owners import Owners, on_device
from exgrad.progress import patient_bar


def loop_over_graph(reading: Reading, seeds: Seeds) -> list[Flow]:
    targets = reading.graph.topology.targets_at
    edges = [edge for edge in targets if targets[edge] & reading.findings.needs_loop]
    run = partial(gradients_at, reading.graph, edges=edges)
    return list(map(Flow, edges, _loop(reading, run, seeds, reading.division.ownership.roots, edges)))


def loop_over_node(reading: Reading, unread: Unread) -> list[Flow]:
    inputs = {slot: edge for slot, edge in unread.inputs if reading.is_wanted(edge)}
    if not inputs:
        return []
    run = partial(through_node, reading.graph, unread.node_id, slots=list(inputs))
    seeds = [(Edge(unread.node_id, output), delta) for output, (delta, _) in unread.deltas.items()]
    owners = [owners for _, owners in unread.deltas.values()]
    found = _loop(reading, run, seeds, owners, list(inputs.values()))
    rule = f"loop over {reading.graph.nodes[unread.node_id].name}"
    return [Flow(edge, terms, rule) for edge, terms in zip(inputs.values(), found, strict=True)]


def _loop(
    reading: Reading,
    run: Callable[[Seeds], Grads],
    seeds: Seeds,
    owners: Sequence[Owners],
    edges: Sequence[Edge],
) -> list[list[Einsum]]:
    """The results must outlive the graph, so they are kept whole."""
    count, columns, first = reading.count, len(reading.columns), seeds[0][1]
    each = sum(prod(reading.graph.shape(edge)) * reading.dtype(edge).itemsize for edge in edges)
    subject = "The slow path, which keeps every example's gradient,"
    remedy = "Use a smaller batch, or fewer parameters."
    require_memory(count * prod(first.shape[:columns]) * each, first.device, subject, remedy)
    tables = [
        on_device(owner, seed.shape[columns:], count, seed.device)
        for owner, (_, seed) in zip(owners, seeds, strict=True)
    ]
    rows: list[list[Tensor | None]] = [[] for _ in edges]
    with patient_bar("A backward pass for each example", count) as advance:
        for example in range(count):
            own = [
                (edge, torch.where(t == example, seed, 0))
                for t, (edge, seed) in zip(tables, seeds, strict=True)
            ]
            for found, gradient in zip(rows, for_each_column(run, own) if columns else run(own), strict=True):
                found.append(gradient)
            advance()
    return [_stacked(reading, found) for found in rows]


def _stacked(reading: Reading, rows: list[Tensor | None]) -> list[Einsum]:
    """It empties ``rows``, so that only one parameter's gradients are held twice."""
    some, columns = next((row for row in rows if row is not None), None), len(reading.columns)
    if some is None:
        return []
    stacked = torch.stack([torch.zeros_like(some) if row is None else row for row in rows], columns)
    rows.clear()
    return [Einsum.stored(stacked, reading.leading + axis_names(some.ndim - columns))]
