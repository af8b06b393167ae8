"""The boundary in a graph: above it each example has rows of its own, and below it all share everything."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from itertools import chain
from math import prod
from typing import TypeAlias

from exgrad.capture import slow
from exgrad.capture.slow import SlowReason
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF
from exgrad.graph.passes import Stops
from exgrad.graph.topology import Link, Mask, Topology
from exgrad.ops.base import MIXED, OPS, UNKNOWN, Unowned
from exgrad.ownership.owners import simplest
from exgrad.ownership.probe import Verdicts
from exgrad.ownership.structure import Ownership, State, data_rows, parameter_views

Inputs: TypeAlias = list[tuple[int, Link]]  # some of a vertex's, with their slots


class Boundary:
    """It follows from which vertices are owned, whatever their sizes. The targets in ``skipped`` play no part."""

    def __init__(self, topology: Topology, unowned: frozenset[int], skipped: Mask) -> None:
        targets = [link.vertex for link, mask in topology.targets_at.items() if mask & ~skipped]
        self.shared = _shared(topology, unowned, targets)
        # The owned vertices that use shared inputs, or that are targets themselves.
        self.uses: dict[int, Inputs] = {vertex: [] for vertex in targets if vertex not in self.shared}
        for vertex, inputs in enumerate(topology.inputs):
            for slot, link in inputs if vertex not in self.shared else ():
                if link.vertex in self.shared and topology.reach(link) & ~skipped:
                    self.uses.setdefault(vertex, []).append((slot, link))
        self.stops = Stops(topology, self.uses)
        # The shared vertices to which each one hands terms, and from how many each one gets them.
        self.inputs = {vertex: [link.vertex for _, link in used] for vertex, used in self.uses.items()}
        self.inputs |= {
            vertex: [link.vertex for _, link in topology.inputs[vertex]] for vertex in self.shared
        }
        users = Counter(chain.from_iterable(self.inputs.values()))
        self.user_counts = {vertex: users[vertex] for vertex in self.inputs}
        self.sources = [vertex for vertex in self.inputs if not users[vertex]]
        self.aliased = {vertex for vertex in self.uses if _shares_delta(topology, vertex)}
        self.shared_roots = [root for root in topology.roots if root and root.vertex in self.shared]
        self.computed_tables = [
            (vertex, link)
            for vertex, inputs in self.uses.items()
            for _, link in inputs
            if OPS[topology.op_types[vertex]].looks_up_rows and link.vertex not in parameter_views(topology)
        ]


_boundary = lru_cache(maxsize=256)(Boundary)


class Division:
    """One graph's boundary, the owners above it, and the targets for which there is none."""

    def __init__(self, graph: Graph, ownership: Ownership, count: int) -> None:
        self._graph, self.ownership, self._count = graph, ownership, count
        topology, states, self.probing_passes = graph.topology, ownership.states, 0
        unowned = {link: state for link, state in states.items() if type(state) is Unowned}
        self._unowned = frozenset([link.vertex for link in unowned])
        # One example owns everything, but its parameters still have uses that rules can factor.
        if count == 1:
            self._unowned |= parameter_views(topology)
        self._mixed = sum([topology.targets_at.get(link, 0) for link in _those_that_are(MIXED, unowned)])
        self.owners: Mapping[Link, State] = states
        self.boundary = _boundary(topology, self._unowned, self._mixed | graph.replicated)
        unknown = {link.vertex for link in _those_that_are(UNKNOWN, unowned)}
        self.needs_probe = bool(self._batch_tables() or (unknown and unknown & self._doubtful()))

    def probed(self, probe: Callable[[Collection[int]], Verdicts]) -> Division:
        """The probe's verdicts depend on values, so they serve one pass only."""
        topology, doubtful = self._graph.topology, self._doubtful()
        division = Division(self._graph, self.ownership, self._count)
        # The operations that use the targets are nearly always owned, and then nothing else matters.
        nearest = doubtful & _first_uses(topology)
        for vertices in (nearest, doubtful - nearest):
            if vertices and division.boundary.shared & doubtful:
                owners, owned, passes = probe(vertices)
                division.probing_passes += passes
                short = {
                    link: simplest(t, self._graph.shape(link), self._count) for link, t in owners.items()
                }
                division.owners = {**division.owners, **short}
                division._unowned -= owned
                division.boundary = _boundary(
                    topology, division._unowned, self._mixed | self._graph.replicated
                )
        return division

    def slow_targets(self) -> list[tuple[Mask, SlowReason]]:
        """Those that need the loop over the whole graph."""
        graph, reach = self._graph, self._graph.topology.reach
        found = [(self._mixed, slow.BATCH_NORM)] if self._mixed else []
        found += [(graph.replicated, slow.DATA_PARALLEL)] if graph.replicated else []
        found += [(reach(root), slow.mixed("after it")) for root in self.boundary.shared_roots]
        for vertex, link in self._batch_tables():
            if self._count in graph.shape(link):
                found.append((reach(link), slow.mixed(f"by {graph.nodes[vertex].name} after it")))
        return found

    def rows_of_several_losses(self) -> list[Link]:
        """The shared inputs that hold a batch, whose outputs (row, ...) were flattened into the losses."""
        graph, boundary = self._graph, self.boundary
        views = parameter_views(graph.topology)
        computed = [link for used in boundary.uses.values() for _, link in used if link.vertex not in views]
        owned = [node for at, node in enumerate(graph.nodes) if at not in boundary.shared] if computed else []
        rows = {shape[0] for node in owned for shape in node.shapes if shape and prod(shape) == self._count}
        return [link for link in computed if (rows - {1, self._count}) & set(data_rows(graph, link))]

    def _batch_tables(self) -> list[tuple[int, Link]]:
        tables = self.boundary.computed_tables
        return [
            (vertex, link) for vertex, link in tables if slow.carries_batch(self._graph, link, self._count)
        ]

    def _doubtful(self) -> set[int]:
        """What the probe may test. A view is as owned as what it views, and a leaf's gradient is what we avoid."""
        topology = self._graph.topology
        targets = {link.vertex for link in topology.targets_at}
        mixed = {link.vertex for link, state in self.ownership.states.items() if state is MIXED}
        return {
            vertex
            for vertex in self.boundary.shared & self._unowned - mixed
            if topology.op_types[vertex] != LEAF
            and (vertex in targets or not OPS[topology.op_types[vertex]].view)
        }


def _those_that_are(verdict: Unowned, states: Mapping[Link, Unowned]) -> list[Link]:
    return [link for link in states if states[link] is verdict] if verdict in states.values() else []


def _shared(topology: Topology, unowned: frozenset[int], targets: list[int]) -> set[int]:
    """From the targets up to the first owned vertices, and all that lies below those passed."""
    shared: set[int] = set()
    stack = [vertex for vertex in targets if vertex in unowned]
    while stack:
        if (vertex := stack.pop()) not in shared:
            shared.add(vertex)
            stack += [consumer for consumer in topology.consumers[vertex] if consumer in unowned]
            stack += [link.vertex for _, link in topology.inputs[vertex]]
    return shared


def _shares_delta(topology: Topology, vertex: int) -> bool:
    """Whether its δ is likely to be another tensor's too, since a sum hands one δ to all its inputs."""
    op_type = topology.op_types[vertex]
    if op_type in ("Add", "Sub") or OPS[op_type].view:
        return True
    while len(topology.consumers[vertex]) == 1:
        (vertex,) = topology.consumers[vertex]
        if not OPS[topology.op_types[vertex]].view:
            return topology.op_types[vertex] in ("Add", "Sub")
    return not topology.consumers[vertex]  # the seed may be the user's


def _first_uses(topology: Topology) -> set[int]:
    found = {link.vertex for link in topology.targets_at}
    for vertex, op_type in enumerate(topology.op_types):
        if vertex in found and (op_type == LEAF or OPS[op_type].view):
            found.update(topology.consumers[vertex])
    return found
