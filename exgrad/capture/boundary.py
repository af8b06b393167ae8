"""The boundary in a graph: above it each example has rows of its own, and below it all share everything."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from itertools import chain
from typing import TypeAlias

from exgrad.graph.passes import Stops
from exgrad.graph.topology import Edge, Mask, Topology
from exgrad.ops.base import OPS
from exgrad.ownership.structure import parameter_views

Inputs: TypeAlias = list[tuple[int, Edge]]  # some of a node's, with their slots
_USES_BETWEEN_PAUSES = 32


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
        # In a loop with many uses of each target, some nodes along the way that are sure to run.
        is_loop = len(self.uses) > 4 * len(topology.targets)
        some_uses = self.stops.node_ids[_USES_BETWEEN_PAUSES::_USES_BETWEEN_PAUSES] if is_loop else []
        self.pauses = [user for use in some_uses for user in topology.consumers[use][:1]]
        self.aliased = {node_id for node_id in self.uses if _shares_delta(topology, node_id)}
        self.shared_roots = [root for root in topology.roots if root and root.node_id in self.shared]
        # The shared inputs that are computed, and not just a parameter or a view of one, with their uses.
        self.computed = [
            (node_id, edge)
            for node_id, inputs in self.uses.items()
            for _, edge in inputs
            if edge.node_id not in parameter_views(topology)
        ]


boundary_of = lru_cache(maxsize=256)(Boundary)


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
