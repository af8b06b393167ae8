"""Runs a capture: cut the graph, take one backward pass, and turn what it gives into terms."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from exgrad.capture import nodes
from exgrad.capture.backward import Seeds, deltas_at, for_each_column, gradients_at, mixture, visit
from exgrad.capture.cut import Cut, Cutter, Ownership, carries_batch, cutter_for
from exgrad.capture.gathering import Captured, Gathering, Options
from exgrad.capture.graph import Graph, Link
from exgrad.capture.guards import Undisturbed
from exgrad.capture.loop import loop_over_graph, loop_over_node
from exgrad.capture.nodes import Edge, Gradients
from exgrad.capture.owners import Owners
from exgrad.capture.probe import probe
from exgrad.capture.rerun import Unwatched, rerun_or_record
from exgrad.capture.rules import RULES
from exgrad.capture.shared import pull_back
from exgrad.capture.sites import read_site, separate_pooled
from exgrad.capture.structure import State
from exgrad.capture.terms import merged
from exgrad.einsum.total import Total

WithoutRule: TypeAlias = list[tuple[int, list[tuple[int, Link]], Gradients]]  # vertex, inputs and δ


class Capture:
    """The per-example gradients by ``targets`` of ⟨seed, root⟩, where each example sums the entries that it owns.

    The graph is analysed once, and can then be run with many seeds.
    """

    def __init__(
        self,
        roots: Sequence[Edge],
        owners: Sequence[Owners],
        count: int,
        targets: Sequence[Tensor],
        split: bool = False,
    ) -> None:
        self.graph = Graph(roots, [nodes.edge_of(target) for target in targets])
        self.count, self.targets, self._split = count, targets, split
        self._owners = [
            owner for owner, root in zip(owners, self.graph.roots, strict=True) if root is not None
        ]
        self._root_owners = owners
        self._analysis: Cutter | None = None

    @property
    def states(self) -> list[dict[int, State]]:
        with self.undisturbed():
            return self._cutter.states

    @property
    def _cutter(self) -> Cutter:
        """Only while undisturbed: reading indices that a checkpoint saved runs its segment again."""
        self._analysis = self._analysis or cutter_for(self.graph, self._root_owners, self.count, self._split)
        return self._analysis

    @classmethod
    def of(
        cls, roots: Sequence[Tensor], owners: Sequence[Owners], count: int, targets: Sequence[Tensor]
    ) -> Capture:
        return cls([nodes.edge_of(root) for root in roots], owners, count, targets)

    @property
    def is_empty(self) -> bool:
        return not any(self.graph.roots)

    @property
    def is_plainly_fast(self) -> bool:
        """Whether structure alone shows that no target needs a pass per example."""
        with self.undisturbed():
            return self.count == 1 or self._cutter.is_plainly_fast

    def below(self, link: Link, owners: Owners, targets: Sequence[Tensor]) -> Capture:
        """A capture whose root is a tensor within this one's graph."""
        return Capture([self.graph.edge(link)], [owners], self.count, targets)

    def require_intact(self) -> None:
        """Raise now what a backward pass would: that the graph was freed, or a saved tensor was changed."""
        with self.undisturbed():
            for node in self.graph.nodes:
                nodes.check_saved_tensors(node)

    def summed(
        self, seeds: Sequence[Tensor], create_graph: bool = False, columns: bool = False
    ) -> list[Tensor | None]:
        """The ordinary gradient by each target: the sum over the examples."""
        links, live = [link for link in self.graph.targets if link is not None], self.seeded(seeds)
        run = partial(gradients_at, self.graph, links=links, create_graph=create_graph)
        with self.undisturbed(), torch.set_grad_enabled(create_graph):
            found = iter(() if not links else for_each_column(run, live) if columns else run(live))
        return [None if link is None else next(found) for link in self.graph.targets]

    def undisturbed(self) -> Undisturbed:
        return Undisturbed(self.graph, self.targets)

    def seeded(self, seeds: Sequence[Tensor]) -> Seeds:
        return [(root, seed) for root, seed in zip(self.graph.roots, seeds, strict=True) if root is not None]

    def probe(
        self, seeds: Seeds, options: Options, vertices: Collection[int]
    ) -> Mapping[int, Ownership | None]:
        if options.columns:  # whatever any column reaches, a generic mixture of them reaches too
            seeds = [(link, mixture(seed)) for link, seed in seeds]
        return probe(
            self.graph,
            seeds,
            self._owners,
            self.count,
            vertices,
            split=self._split,
            second_order=options.create_graph,
        )

    def run(self, seeds: Sequence[Tensor], options: Options) -> Captured:
        """With ``options.strict``, it stops before any loop, and only ``slow`` is of use."""
        live = self.seeded(seeds)
        with self.undisturbed(), torch.set_grad_enabled(options.create_graph):
            if not live or options.create_graph or options.columns or not (cut := self._cutter.recordable):
                return self._captured(live, options, Unwatched())
            memo = self._cutter.memos[options.max_bytes, live[0][1].device]
            return rerun_or_record(memo, self.graph, live, cut.stops, partial(self._captured, live, options))

    def _captured(self, seeds: Seeds, options: Options, watcher: Unwatched) -> Captured:
        state = Gathering(self.graph, self.count, options._replace(split=self._split))
        if seeds:
            self._gather(state, seeds, watcher)
        with watcher.watching:
            totals = [_total(state, position) for position in range(len(self.targets))]
        return Captured(totals, state.rules, state.slow)

    def _gather(self, state: Gathering, seeds: Seeds, watcher: Unwatched) -> None:
        graph = self.graph
        cut = self._cutter.cut(graph, partial(self.probe, seeds, state.options))
        for position, reason in cut.slow.items():
            state.give_up(1 << position, reason)
        nested = partial(_nested, self.count, state.options)
        without_rule: WithoutRule = []
        waiting: list[tuple[int, Gradients]] = []

        def read(vertex: int, deltas: Gradients) -> None:
            if inputs := read_site(state, vertex, cut.sites[vertex], deltas, nested):
                without_rule.append((vertex, inputs, deltas))

        def receive(vertex: int, deltas: Gradients) -> None:
            rule, deltas = RULES.get(graph.kinds[vertex]), watcher.receive(vertex, deltas)
            if rule is not None and rule.early:
                with watcher.watching:
                    read(vertex, deltas)
            else:
                waiting.append((vertex, deltas))

        watcher.begin(state)
        if cut.sites and state.options.columns:
            waiting += _deltas_by_column(graph, seeds, cut)
        elif cut.sites:
            visit(graph, seeds, cut.stops, receive, state.options.create_graph)
        watcher.end()
        with watcher.watching:
            while waiting:
                read(*waiting.pop())
            separate_pooled(state)
            self._descend(state, seeds, cut, without_rule)

    def _descend(self, state: Gathering, seeds: Seeds, cut: Cut, without_rule: WithoutRule) -> None:
        """From the cut to the targets."""
        graph = self.graph
        for vertex, inputs, _ in without_rule:
            reason = f"{nodes.name_of(graph.nodes[vertex])} has no rule"
            for _, link in inputs:
                # Pulling the batch's activations back for each example would cost no less than the loop.
                whole = self.count > 1 and carries_batch(graph, link, self.count)
                (state.give_up if whole else state.note_slow)(graph.reach(link), reason)
        if state.slow and state.options.strict:
            return
        for vertex, inputs, deltas in without_rule:
            if wanted := [(slot, link) for slot, link in inputs if state.is_wanted(link)]:
                loop_over_node(state, vertex, wanted, deltas, cut.sites[vertex].owners)
        pull_back(state, cut)
        if state.lost:
            state.arrived = {p: terms for p, terms in state.arrived.items() if not state.lost >> p & 1}
            state.rules = [*((mask & ~state.lost, name) for mask, name in state.rules), (state.lost, "loop")]
            loop_over_graph(state, seeds, self._owners)


def _deltas_by_column(graph: Graph, seeds: Seeds, cut: Cut) -> list[tuple[int, Gradients]]:
    def run(column: Seeds) -> Gradients:
        return tuple(delta for deltas in deltas_at(graph, column, cut.stops).values() for delta in deltas)

    stacked = iter(for_each_column(run, seeds))
    return [(vertex, tuple(next(stacked) for _ in graph.shapes(vertex))) for vertex in cut.stops.vertices]


def _nested(
    count: int,
    options: Options,
    roots: Sequence[Tensor],
    owners: Sequence[Owners],
    seeds: Sequence[Tensor],
    targets: Sequence[Tensor],
) -> Captured:
    return Capture.of(roots, owners, count, targets).run(seeds, options._replace(strict=False))


def _total(state: Gathering, position: int) -> Total | None:
    terms, link = state.arrived.get(position), state.graph.targets[position]
    if not terms or link is None or not prod(shape := state.graph.shape(link)):
        return None
    total = Total.sum(terms, len(state.leading), shape)
    return total if total is None or len(total.terms) == 1 else Total(merged(total.terms, state.dtype(link)))
