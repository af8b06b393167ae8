"""Runs a capture: find the boundary, take one backward pass down to it, and turn what that gives into einsums."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.boundary import Boundary, Division, Inputs
from exgrad.capture.collector import Captured, Options, TermCollector
from exgrad.capture.loop import loop_over_graph, loop_over_node
from exgrad.capture.shared import pull_back
from exgrad.capture.uses import UseReader
from exgrad.graph.calls import Scope, on_exit
from exgrad.graph.columns import for_each_column, mixture
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import CUSTOM, Edge, Grads
from exgrad.graph.passes import Seeds, Visit, deltas_at, gradients_at, visit
from exgrad.graph.topology import Link, positions_in
from exgrad.ops.base import MIXED, OPS, Unowned
from exgrad.ops.tables import NOBODY
from exgrad.ops.unfusing import make_twice_differentiable
from exgrad.ownership.owners import Owners
from exgrad.ownership.probe import Verdicts, probe
from exgrad.ownership.structure import Ownership, State, parameter_views


class Capture:
    """The per-example gradients by ``targets`` of ⟨seed, root⟩, where each example sums the entries that it owns.

    The graph is analysed once, and can then be run with many seeds. All of it belongs within ``no_side_effects``.
    """

    def __init__(
        self,
        roots: Sequence[Tensor | Edge],
        owners: Sequence[Owners],
        count: int,
        targets: Sequence[Tensor],
        split: bool = False,
    ) -> None:
        self.graph, self.count, self.targets, self.split = Graph(roots, targets), count, targets, split
        self._root_owners, self._divisions = owners, dict[bool, Division]()
        self._live_owners = [
            owner for owner, root in zip(owners, self.graph.topology.roots, strict=True) if root
        ]

    def division(self, at_this_point: bool = False) -> Division:
        if at_this_point not in self._divisions:
            device = self.targets[0].device
            ownership = Ownership(
                self.graph, self._root_owners, self.count, self.split, at_this_point, device
            )
            self._divisions[at_this_point] = Division(self.graph, ownership, self.count)
        return self._divisions[at_this_point]

    @property
    def states(self) -> Mapping[Link, State]:
        """As far as they hold for derivatives of any order."""
        return self.division().owners

    @property
    def is_empty(self) -> bool:
        return not self._live_owners

    @property
    def is_plainly_fast(self) -> bool:
        """Whether structure alone shows that examples do not mix, and that rules cover every use of a target."""
        division, topology = self.division(), self.graph.topology
        op_types = {topology.op_types[vertex] for vertex in division.boundary.uses}
        return self.count == 1 or (
            not (division.needs_probe or division.slow_targets())
            and all(op_type != CUSTOM and OPS[op_type].rule for op_type in op_types)
            and division.boundary.shared <= parameter_views(topology)
        )

    def below(self, link: Link, owners: Owners, targets: Sequence[Tensor]) -> Capture:
        """A capture whose root is a tensor within this one's graph."""
        return Capture([self.graph.edge(link)], [owners], self.count, targets)

    def seeded(self, seeds: Sequence[Tensor]) -> Seeds:
        return [(root, seed) for root, seed in zip(self.graph.topology.roots, seeds, strict=True) if root]

    def summed(self, seeds: Sequence[Tensor], create_graph: bool = False, columns: bool = False) -> Grads:
        """The ordinary gradient by each target: the sum over the examples."""
        targets, live = self.graph.topology.targets, self.seeded(seeds)
        run = partial(gradients_at, self.graph, links=[link for link in targets if link])
        with Scope():
            self._set_grad_mode(create_graph)
            found = iter(() if not live else for_each_column(run, live) if columns else run(live))
        return tuple(next(found) if link else None for link in targets)

    def owners_of_target(self, seed: Tensor, create_graph: bool) -> Owners | None:
        """The owners of the one target, or None if several examples use an entry."""
        (link,) = self.graph.topology.targets
        assert link is not None
        state = self.division(at_this_point=not create_graph).owners[link]
        if not isinstance(state, Unowned) or state is MIXED:
            return None if isinstance(state, Unowned) else state
        owners, owned, _ = self.probe(self.seeded([seed]), Options(create_graph), [link.vertex])
        return owners.get(link, np.full([1] * len(self.graph.shape(link)), NOBODY)) if owned else None

    def probe(self, seeds: Seeds, options: Options, vertices: Collection[int]) -> Verdicts:
        if options.columns:  # whatever any column reaches, a generic mixture of them reaches too
            seeds = [(link, mixture(seed)) for link, seed in seeds]
        with torch.no_grad():
            return probe(
                self.graph, seeds, self._live_owners, self.count, vertices, self.split, options.create_graph
            )

    def run(self, seeds: Sequence[Tensor], options: Options, visit: Visit = visit) -> Captured:
        """Settle the boundary, read the uses in one backward pass, and carry their terms down to the targets."""
        live = self.seeded(seeds)
        division = self.settled_division(live, options)
        with Scope():
            self._set_grad_mode(options.create_graph)
            # A user's backward may overwrite the gradient that it gets. A hook seldom does, and then we start again.
            reader = self._read_uses(live, options, division, visit, copies=bool(self.graph.custom))
            reader = reader or self._read_uses(live, options, division, visit, copies=True)
            assert reader is not None
            self._descend(reader, live, division.boundary)
            return reader.collector.result()

    def settled_division(self, seeds: Seeds, options: Options) -> Division:
        """The one for a pass from these seeds, with the probe's verdicts where structure leaves a doubt."""
        division = self.division(at_this_point=not options.create_graph)
        return division.probed(partial(self.probe, seeds, options)) if division.needs_probe else division

    def reader(self, division: Division, options: Options) -> UseReader:
        collector = TermCollector(self.graph, self.count, options, self.split)
        if division.probing_passes:
            cost = slow.probing(self.graph, division.ownership.obstacles, division.probing_passes)
            collector.costs.append(((1 << len(self.targets)) - 1, cost))
        for targets, reason in division.slow_targets():
            collector.leave_to_loop(targets, reason)
        return UseReader(collector, division, partial(_nested, self.count, options))

    def _set_grad_mode(self, create_graph: bool) -> None:
        """Until the scope ends."""
        if create_graph != torch.is_grad_enabled():
            on_exit(partial(torch.set_grad_enabled, not create_graph))
            torch.set_grad_enabled(create_graph)
        if create_graph:
            make_twice_differentiable(self.graph)

    def _read_uses(
        self, seeds: Seeds, options: Options, division: Division, visit: Visit, copies: bool
    ) -> UseReader | None:
        """One backward pass, and the terms at the boundary. None if the pass overwrote a δ that they need."""
        reader = self.reader(division, options)
        collector, boundary = reader.collector, division.boundary
        if boundary.uses and options.columns:
            reader.waiting += _deltas_by_column(self.graph, seeds, boundary)
        elif boundary.uses:
            borrowed = collector.borrowed = []
            visit(self.graph, seeds, boundary.stops, reader.receive, copies)
            collector.borrowed = None
            if not copies and any(tensor._version != version for tensor, version in borrowed):
                return None
        reader.finish()
        return reader

    def _descend(self, reader: UseReader, seeds: Seeds, boundary: Boundary) -> None:
        """From the boundary to the targets."""
        graph, collector = self.graph, reader.collector
        for vertex, inputs, _ in reader.unread:
            for _, link in inputs:
                # Pulling the batch's activations back for each example would cost no less than the loop.
                note = (
                    collector.leave_to_loop
                    if slow.carries_batch(graph, link, self.count)
                    else collector.note_slow
                )
                note(graph.topology.reach(link), slow.unread(graph, vertex, link))
        if collector.slow and collector.options.strict:
            return
        for vertex, inputs, owned_deltas in reader.unread:
            wanted: Inputs = [(slot, link) for slot, link in inputs if collector.is_wanted(link)]
            if wanted:
                loop_over_node(collector, vertex, wanted, owned_deltas)
        pull_back(collector, boundary)
        if looped := collector.needs_loop:
            for position in positions_in(looped):
                collector.arrived.pop(position, None)
            collector.rules = [*((mask & ~looped, name) for mask, name in collector.rules), (looped, "loop")]
            loop_over_graph(collector, seeds, self._live_owners)


def _deltas_by_column(graph: Graph, seeds: Seeds, boundary: Boundary) -> list[tuple[int, Grads]]:
    def run(column: Seeds) -> Grads:
        return tuple(
            delta for deltas in deltas_at(graph, column, boundary.stops).values() for delta in deltas
        )

    stacked = iter(for_each_column(run, seeds))
    return [
        (vertex, tuple(next(stacked) for _ in graph.nodes[vertex].shapes))
        for vertex in boundary.stops.vertices
    ]


def _nested(
    count: int,
    options: Options,
    roots: Sequence[Tensor],
    owners: Sequence[Owners],
    seeds: Sequence[Tensor],
    targets: Sequence[Tensor],
) -> Captured:
    return Capture(roots, owners, count, targets).run(seeds, options._replace(strict=False))
