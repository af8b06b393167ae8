"""How one forward pass divides among its examples: the owners, the boundary, and the targets that have none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from math import prod

import numpy as np

from exgrad.capture import slow
from exgrad.capture.boundary import boundary_of
from exgrad.capture.slow import Findings
from exgrad.graph.nodes import LEAF
from exgrad.graph.topology import Edge, Topology
from exgrad.ops.base import MIXED, OPS, SHARED, UNKNOWN, Unowned
from exgrad.ops.tables import NOBODY
from exgrad.ownership.owners import simplest
from exgrad.ownership.probe import Verdicts
from exgrad.ownership.structure import Ownership, State, data_rows, parameter_views


class Division:
    def __init__(self, ownership: Ownership) -> None:
        self.ownership, self.graph, self.count = ownership, ownership.graph, ownership.count
        self.owners: Mapping[Edge, State] = ownership.states
        self._probing_passes = 0
        topology = self.graph.topology
        unowned = [(edge, state) for edge, state in self.owners.items() if type(state) is Unowned]
        self._mixed = [edge for edge, state in unowned if state is MIXED]
        self._mixed_targets = sum([topology.targets_at.get(edge, 0) for edge in self._mixed])
        # One example owns everything, but its parameters still have uses that rules can factor.
        views = parameter_views(topology) if self.count == 1 else ()
        self._draw_boundary(frozenset([edge.node_id for edge, _ in unowned]).union(views))
        unknown = {edge.node_id for edge, state in unowned if state is UNKNOWN}
        self.needs_probe = bool(self._batch_tables() or (unknown and unknown & self._doubtful()))

    def probed(self, probe: Callable[[Collection[int]], Verdicts]) -> Division:
        """The probe's verdicts depend on values, so they serve one pass only."""
        division, doubtful = Division(self.ownership), self._doubtful()
        # The operations that use the targets are nearly always owned, and then nothing else matters.
        nearest = doubtful & _first_uses(self.graph.topology)
        for node_ids in (nearest, doubtful - nearest):
            if node_ids and division.boundary.shared & doubtful:
                tables, owned, passes = probe(node_ids)
                short = {edge: simplest(t, self.graph.shape(edge), self.count) for edge, t in tables.items()}
                division.owners = {**division.owners, **short}
                division._probing_passes += passes
                division._draw_boundary(division._unowned - owned)
        return division

    def findings(self) -> Findings:
        """What is known before the pass."""
        graph, reach, findings = self.graph, self.graph.topology.reach, Findings(self.count)
        if self._probing_passes:
            everything = sum(graph.topology.targets_at.values())
            findings.costs.append(
                (everything, slow.probing(graph, self.ownership.obstacles, self._probing_passes))
            )
        findings.leave_to_loop(self._mixed_targets, slow.BATCH_NORM)
        findings.leave_to_loop(graph.replicated, slow.DATA_PARALLEL)
        for root in self.boundary.shared_roots:
            findings.leave_to_loop(reach(root), slow.mixed("after it"))
        for node_id, edge in self._batch_tables():
            if self.count in graph.shape(edge):
                findings.leave_to_loop(reach(edge), slow.mixed(f"by {graph.nodes[node_id].name} after it"))
        for edge in self._rows_of_several_losses():
            findings.note_slow(reach(edge), slow.SEVERAL_OUTPUTS)
        return findings

    def may_need_loop(self) -> bool:
        """Whether reading a pass may leave a target to the loop, which needs the whole graph afterwards."""
        graph, boundary = self.graph, self.boundary
        inputs = [edge for used in boundary.uses.values() for _, edge in used]
        outputs = [edge for node_id in boundary.uses for edge in graph.topology.outputs[node_id]]
        tables = [table for edge in outputs if isinstance(table := self.owners[edge], np.ndarray)]
        return (
            bool(self.findings().needs_loop)
            or any(graph.dtype(edge).is_complex for edge in inputs + outputs)
            or any(self.owners[edge] is not SHARED for _, edge in boundary.computed)
            or (self.ownership.split and any(table.min() == NOBODY for table in tables))
        )

    def _draw_boundary(self, unowned: frozenset[int]) -> None:
        self._unowned = unowned
        self.boundary = boundary_of(self.graph.topology, unowned, self._mixed_targets | self.graph.replicated)

    def _rows_of_several_losses(self) -> list[Edge]:
        """The shared inputs that hold a batch, whose outputs (row, ...) were flattened into the losses."""
        graph, boundary = self.graph, self.boundary
        if not boundary.computed:
            return []
        owned = [node for node_id, node in enumerate(graph.nodes) if node_id not in boundary.shared]
        rows = {shape[0] for node in owned for shape in node.shapes if shape and prod(shape) == self.count}
        return [
            edge for _, edge in boundary.computed if (rows - {1, self.count}) & set(data_rows(graph, edge))
        ]

    def _batch_tables(self) -> list[tuple[int, Edge]]:
        """The shared inputs that look computed from the batch, and whose rows a use looks up."""
        return [
            (node_id, edge)
            for node_id, edge in self.boundary.computed
            if OPS[self.graph.nodes[node_id].op_type].looks_up_rows
            and slow.carries_batch(self.graph, edge, self.count)
        ]

    def _doubtful(self) -> set[int]:
        """What the probe may test. A view is as owned as what it views, and a leaf's gradient is what we avoid."""
        topology = self.graph.topology
        targets = {edge.node_id for edge in topology.targets_at}
        return {
            node_id
            for node_id in self.boundary.shared & self._unowned - {edge.node_id for edge in self._mixed}
            if topology.op_types[node_id] != LEAF
            and (node_id in targets or not OPS[topology.op_types[node_id]].view)
        }


def _first_uses(topology: Topology) -> set[int]:
    found = {edge.node_id for edge in topology.targets_at}
    for node_id, op_type in enumerate(topology.op_types):
        if node_id in found and (op_type == LEAF or OPS[op_type].view):
            found.update(topology.consumers[node_id])
    return found
