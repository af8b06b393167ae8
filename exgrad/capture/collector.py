"""The state of one run: terms on their way down to the targets, and the targets that turned out slow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.capture.slow import SlowReason
from exgrad.capture.terms import COLUMN, EXAMPLE, evened, is_one_sweep, merged
from exgrad.einsum.cost import DEFAULT_MAX_BYTES, working_dtype
from exgrad.einsum.expression import Einsum, Indices
from exgrad.einsum.reshaping import with_common_shape
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Node, SavedTensors
from exgrad.graph.topology import Link, Mask, positions_in
from exgrad.ops.base import OPS, NodeInput, ParameterUse


class Options(NamedTuple):
    create_graph: bool = False
    columns: bool = False  # the seeds have a leading axis, which the results keep, before the example's
    strict: bool = False  # stop before any loop; then only the reasons for it are of use
    max_bytes: int = DEFAULT_MAX_BYTES


class Captured(NamedTuple):
    """``gradients`` has, for each target, (column, example, *axes), or None for zero. The axes split its shape."""

    gradients: list[EinsumSum | None]
    rules: list[tuple[Mask, str]]
    slow: dict[int, SlowReason]  # by a target's position
    # For ``explain``: what took more than the one pass, or holds more than the factors.
    costs: list[tuple[Mask, str]]


class TermCollector:
    def __init__(self, graph: Graph, count: int, options: Options, split: bool) -> None:
        self.graph, self.topology, self.count, self.options, self.split = (
            graph,
            graph.topology,
            count,
            options,
            split,
        )
        self.columns: Indices = (COLUMN,) if options.columns else ()
        self.leading: Indices = (*self.columns, EXAMPLE)
        self.saved_tensors = SavedTensors()
        self.pending: dict[Link, list[Einsum]] = defaultdict(list)  # per-example gradients by shared tensors
        self.arrived: dict[int, list[Einsum]] = defaultdict(list)  # by a target's position
        self.rules: list[tuple[Mask, str]] = []
        self.costs: list[tuple[Mask, str]] = []
        # Why a target took a pass per example, over a node or the graph.
        self.slow: dict[int, SlowReason] = {}
        self.needs_loop: Mask = 0  # the targets that need the loop over the whole graph
        self.borrowed: list[tuple[Tensor, int]] | None = None  # during the pass: what it must not overwrite

    def use(self, node: Node, slot: int, link: Link, deltas: Sequence[Any], leading: Indices) -> ParameterUse:
        shape = self.graph.nodes[link.vertex].shapes[link.output]
        return ParameterUse(node, slot, shape, 0, node.shapes[0], deltas, leading, self.saved_tensors)

    def through_view(self, output: Link, slot: int, link: Link, terms: Sequence[Einsum]) -> list[Einsum]:
        """The terms for one input of a view, from those for one of its outputs."""
        node, shape = self.graph.nodes[output.vertex], self.graph.shape(link)
        view, given = (
            OPS[node.op_type].view,
            NodeInput(node, slot, shape, output.output, node.shapes[output.output]),
        )
        return [view(given, term, len(self.leading)) for term in terms] if view and 0 not in shape else []

    def dtype(self, link: Link) -> torch.dtype:
        return working_dtype(self.graph.dtype(link))

    def add(self, link: Link, terms: Iterable[Einsum], rule: str) -> None:
        for term in terms:
            if 0 in self.graph.shape(link):
                break
            if is_one_sweep(term):  # evaluated now, it leaves less to keep, as for a bias or a norm's scale
                term = Einsum.stored(
                    EinsumSum([term]).dense(self.dtype(link), self.options.max_bytes), term.output
                )
            elif self.borrowed is not None:
                self.borrow(term.tensors())
            self.pending[link].append(term)
        self.rules.append((self.topology.reach(link), rule))

    def deliver(self, targets: Mask, terms: Sequence[Einsum]) -> None:
        for position in positions_in(targets):
            self.arrived[position] += terms

    def borrow(self, tensors: Iterable[Tensor | None]) -> None:
        if self.borrowed is not None:
            self.borrowed += [(tensor, tensor._version) for tensor in tensors if tensor is not None]

    def is_wanted(self, link: Link) -> bool:
        return not self.needs_loop or bool(self.topology.reach(link) & ~self.needs_loop)

    def note_slow(self, targets: Mask, reason: SlowReason) -> None:
        if self.count > 1:  # for one example, a pass per example is the fast path
            self.slow = dict.fromkeys(positions_in(targets), reason) | self.slow

    def leave_to_loop(self, targets: Mask, reason: SlowReason) -> None:
        self.note_slow(targets, reason)
        self.needs_loop |= targets

    def result(self) -> Captured:
        gradients: list[EinsumSum | None] = []
        for position, link in enumerate(self.topology.targets):
            terms = self.arrived.get(position)
            if link is None or not terms or 0 in (shape := self.graph.shape(link)):
                gradients.append(None)
                continue
            if len(terms) > 1 or terms[0].shape[len(self.leading) :] != shape:
                terms = merged(with_common_shape(terms, len(self.leading), shape), self.dtype(link))
            at = len(self.columns)
            gradients.append(
                EinsumSum([term if term.is_plain else evened(term, term.output[at]) for term in terms])
            )
        return Captured(gradients, self.rules, self.slow, self.costs)
