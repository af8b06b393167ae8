"""The state of one capture: terms on their way down to the targets, and the targets that turned out slow."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.capture import nodes
from exgrad.capture.graph import Graph, Link, Mask, positions_in
from exgrad.capture.rules import Term, Use
from exgrad.capture.terms import COLUMN, EXAMPLE, settled
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.einsum.network import Indices, Network
from exgrad.einsum.precision import working_dtype
from exgrad.einsum.total import Total

COMPLEX = "complex arithmetic has no rule"


class Options(NamedTuple):
    create_graph: bool = False
    columns: bool = False  # the seeds have a leading axis, which the results keep, before the example's
    strict: bool = False
    max_bytes: int = DEFAULT_MAX_BYTES
    split: bool = False  # set by the capture, which was built for it


class Captured(NamedTuple):
    """``totals`` has, for each target, (column, example, *axes), or None for zero. The axes split its shape."""

    totals: Sequence[Total | None]
    rules: list[tuple[Mask, str]]
    slow: dict[int, str]


class Gathering:
    def __init__(self, graph: Graph, count: int, options: Options) -> None:
        self.graph, self.count, self.options = graph, count, options
        self.columns: Indices = (COLUMN,) if options.columns else ()
        self.leading: Indices = (*self.columns, EXAMPLE)
        self.reader = nodes.SavedTensors()
        self.pending: dict[Link, list[Network]] = {}  # per-example gradients by shared tensors
        self.pooled: dict[
            Hashable, list[tuple[Link, Term, Tensor]]
        ] = {}  # terms whose rows are not yet apart
        self.arrived: dict[int, list[Network]] = {}  # by a target's position
        self.rules: list[tuple[Mask, str]] = []
        self.slow: dict[int, str] = {}  # why a target took a pass per example, over a node or over the graph
        self.lost: Mask = 0  # the targets that need the loop over the whole graph

    def use(self, vertex: int, slot: int, link: Link, deltas: Sequence[Any], leading: Indices) -> Use:
        graph = self.graph
        return Use(
            graph.nodes[vertex], graph.kinds[vertex], slot, graph.shape(link), graph.shapes(vertex)[0],
            deltas, leading, self.reader, self.options.create_graph,
        )  # fmt: skip

    def dtype(self, link: Link) -> torch.dtype:
        return working_dtype(nodes.output_dtype(*self.graph.edge(link)))

    def add(self, link: Link, terms: Iterable[Network], rule: str | None = None) -> None:
        dtype, max_bytes = self.dtype(link), self.options.max_bytes
        self.pending.setdefault(link, []).extend([settled(term, dtype, max_bytes) for term in terms])
        if rule is not None:
            self.rules.append((self.graph.reach(link), rule))

    def deliver(self, targets: Mask, terms: Sequence[Network]) -> None:
        for position in positions_in(targets):
            self.arrived.setdefault(position, []).extend(terms)

    def is_wanted(self, link: Link) -> bool:
        return bool(self.graph.reach(link) & ~self.lost)

    def note_slow(self, targets: Mask, reason: str) -> None:
        if self.count > 1:  # for one example, a pass per example is the fast path
            self.slow = dict.fromkeys(positions_in(targets), reason) | self.slow

    def give_up(self, targets: Mask, reason: str) -> None:
        self.note_slow(targets, reason)
        self.lost |= targets
