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
from exgrad.graph.topology import Edge, Mask, Topology
from exgrad.ops.base import MIXED, OPS, UNKNOWN, Unowned
from exgrad.ownership.owners import simplest
from exgrad.ownership.probe import Verdicts
from exgrad.ownership.structure import Ownership, State, data_rows, parameter_views

Inputs: TypeAlias = list[tuple[int, Edge]]  # some of a node's, with their slots


class Boundary:
    """It follows from which nodes are owned, whatever their sizes. The targets in ``skipped`` play no part."""

    def __init__(self, topology: Topology, unowned: frozenset[int], skipped: Mask) -> None:
        targets = [edge.node_id for edge, mask in topology.targets_at.items() if mask & ~skipped]
        self.shared = _shared(topology, unowned, targets)
        # The owned nodes that use shared inputs, or that are targets themselves.
        self.uses: dict[int, Inputs] = {node_id: [] for node_id in targets if node_id not in self.shared}
        for node_id, inputs in enumerate(topology.inputs):
            for slot, edge in inputs if node_id not in self.shared else ():
                if edge.node_id in self.shared and topology.reach(edge) & ~skipped:
                    self.uses.setdefault(node_id, []).append((slot, edge))
        self.stops = Stops(topology, self.uses)
        # The shared nodes to which each one hands terms, and from how many each one gets them.
        self.inputs = {node_id: [edge.node_id for _, edge in used] for node_id, used in self.uses.items()}
        self.inputs |= {
            node_id: [edge.node_id for _, edge in topology.inputs[node_id]] for node_id in self.shared
        }
        users = Counter(chain.from_iterable(self.inputs.values()))
        self.user_counts = {node_id: users[node_id] for node_id in self.inputs}
        self.sources = [node_id for node_id in self.inputs if not users[node_id]]
        self.aliased = {node_id for node_id in self.uses if _shares_delta(topology, node_id)}
        self.shared_roots = [root for root in topology.roots if root and root.node_id in self.shared]
        self.computed_tables = [
            (node_id, edge)
            for node_id, inputs in self.uses.items()
            for _, edge in inputs
            if OPS[topology.op_types[node_id]].looks_up_rows and edge.node_id not in parameter_views(topology)
        ]


_boundary = lru_cache(maxsize=256)(Boundary)


class Division:
    """One graph's boundary, the owners above it, and the targets for which there is none."""

    def __init__(self, graph: Graph, ownership: Ownership, count: int) -> None:
        self._graph, self.ownership, self._count = graph, ownership, count
        topology, states, self.probing_passes = graph.topology, ownership.states, 0
        unowned = {edge: state for edge, state in states.items() if type(state) is Unowned}
        self._unowned = frozenset([edge.node_id for edge in unowned])
        # One example owns everything, but its parameters still have uses that rules can factor.
        if count == 1:
            self._unowned |= parameter_views(topology)
        self._mixed = sum([topology.targets_at.get(edge, 0) for edge in _those_that_are(MIXED, unowned)])
        self.owners: Mapping[Edge, State] = states
        self.boundary = _boundary(topology, self._unowned, self._mixed | graph.replicated)
        unknown = {edge.node_id for edge in _those_that_are(UNKNOWN, unowned)}
        self.needs_probe = bool(self._batch_tables() or (unknown and unknown & self._doubtful()))

    def probed(self, probe: Callable[[Collection[int]], Verdicts]) -> Division:
        """The probe's verdicts depend on values, so they serve one pass only."""
        topology, doubtful = self._graph.topology, self._doubtful()
        division = Division(self._graph, self.ownership, self._count)
        # The operations that use the targets are nearly always owned, and then nothing else matters.
        nearest = doubtful & _first_uses(topology)
        for node_ids in (nearest, doubtful - nearest):
            if node_ids and division.boundary.shared & doubtful:
                owners, owned, passes = probe(node_ids)
                division.probing_passes += passes
                short = {
                    edge: simplest(t, self._graph.shape(edge), self._count) for edge, t in owners.items()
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
        for node_id, edge in self._batch_tables():
            if self._count in graph.shape(edge):
                found.append((reach(edge), slow.mixed(f"by {graph.nodes[node_id].name} after it")))
        return found

    def rows_of_several_losses(self) -> list[Edge]:
        """The shared inputs that hold a batch, whose outputs (row, ...) were flattened into the losses."""
        graph, boundary = self._graph, self.boundary
        views = parameter_views(graph.topology)
        computed = [edge for used in boundary.uses.values() for _, edge in used if edge.node_id not in views]
        owned = [node for at, node in enumerate(graph.nodes) if at not in boundary.shared] if computed else []
        rows = {shape[0] for node in owned for shape in node.shapes if shape and prod(shape) == self._count}
        return [edge for edge in computed if (rows - {1, self._count}) & set(data_rows(graph, edge))]

    def _batch_tables(self) -> list[tuple[int, Edge]]:
        tables = self.boundary.computed_tables
        return [
            (node_id, edge) for node_id, edge in tables if slow.carries_batch(self._graph, edge, self._count)
        ]

    def _doubtful(self) -> set[int]:
        """What the probe may test. A view is as owned as what it views, and a leaf's gradient is what we avoid."""
        topology = self._graph.topology
        targets = {edge.node_id for edge in topology.targets_at}
        mixed = {edge.node_id for edge, state in self.ownership.states.items() if state is MIXED}
        return {
            node_id
            for node_id in self.boundary.shared & self._unowned - mixed
            if topology.op_types[node_id] != LEAF
            and (node_id in targets or not OPS[topology.op_types[node_id]].view)
        }


def _those_that_are(verdict: Unowned, states: Mapping[Edge, Unowned]) -> list[Edge]:
    return [edge for edge in states if states[edge] is verdict] if verdict in states.values() else []


def _shared(topology: Topology, unowned: frozenset[int], targets: list[int]) -> set[int]:
    """From the targets up to the first owned nodes, and all that lies below those passed."""
    shared: set[int] = set()
    stack = [node_id for node_id in targets if node_id in unowned]
    while stack:
        if (node_id := stack.pop()) not in shared:
            shared.add(node_id)
            stack += [consumer for consumer in topology.consumers[node_id] if consumer in unowned]
            stack += [edge.node_id for _, edge in topology.inputs[node_id]]
    return shared


def _shares_delta(topology: Topology, node_id: int) -> bool:
    """Whether its δ is likely to be another tensor's too, since a sum hands one δ to all its inputs."""
    op_type = topology.op_types[node_id]
    if op_type in ("Add", "Sub") or OPS[op_type].view:
        return True
    while len(topology.consumers[node_id]) == 1:
        (node_id,) = topology.consumers[node_id]
        if not OPS[topology.op_types[node_id]].view:
            return topology.op_types[node_id] in ("Add", "Sub")
    return not topology.consumers[node_id]  # the seed may be the user's


def _first_uses(topology: Topology) -> set[int]:
    found = {edge.node_id for edge in topology.targets_at}
    for node_id, op_type in enumerate(topology.op_types):
        if node_id in found and (op_type == LEAF or OPS[op_type].view):
            found.update(topology.consumers[node_id])
    return found
