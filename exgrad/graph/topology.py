"""How the nodes between some roots and some targets are joined, whatever their sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from typing import NamedTuple, TypeAlias

Mask: TypeAlias = int  # a set of targets, with one bit for each
# An edge whose node is numbered in the order that the walk found it.
Found: TypeAlias = tuple[int | None, int]


class Edge(NamedTuple):
    """One output of a node, and so one tensor of the forward pass."""

    node_id: int
    output: int


class Topology:
    """The nodes that lead to a target, by *ids* that put inputs before the operations that use them.

    It holds no node, so all forward passes that ran the same operations share one, and what is cached under it.
    ``op_types`` and ``inputs`` describe every node below the roots, in the order that a walk found them.
    """

    def __init__(
        self,
        op_types: Sequence[str],
        inputs: Sequence[Sequence[Found]],
        roots: Sequence[Found],
        targets: Sequence[Found],
    ) -> None:
        self.all_op_types, self.distinct_op_types = op_types, frozenset(op_types)
        self.ids: dict[int, int] = {}  # by the walk's numbers
        self.inputs: list[list[tuple[int, Edge]]] = []  # (slot, edge), for the inputs that lead to a target
        self.consumers: list[list[int]] = []
        self.below: list[Mask] = []  # the targets that a node's inputs lead to
        self.targets_at: dict[Edge, Mask] = {}

        used = {found for some in (roots, *inputs) for found in some}
        wanted: dict[int | None, dict[int, Mask]] = {}
        for position, (number, output) in enumerate(targets):
            if (number, output) in used:
                outputs = wanted.setdefault(number, {})
                outputs[output] = outputs.get(output, 0) | 1 << position
        children = {at: [child for child, _ in some if child is not None] for at, some in enumerate(inputs)}
        for number in TopologicalSorter(children).static_order():
            self._add(number, inputs[number], wanted.get(number, {}))
        self.op_types = [op_types[number] for number in self.ids]
        self.roots = [self._edge(*found) for found in roots]
        self.targets = [self._edge(*found) for found in targets]
        reached = {edge for some in self.inputs for _, edge in some} | set(filter(None, self.roots))
        self.edges = sorted(reached)  # all that a gradient reaches, from the targets up
        self.outputs: list[list[Edge]] = [[] for _ in self.ids]  # those edges, by node
        for edge in self.edges:
            self.outputs[edge.node_id].append(edge)
        self.downwards = [edge for edge in reversed(self.edges) if self.below[edge.node_id]]

    def __len__(self) -> int:
        return len(self.ids)

    def reach(self, edge: Edge) -> Mask:
        """The targets at or below an edge."""
        return self.below[edge.node_id] | self.targets_at.get(edge, 0)

    def edges_below(self, start: Iterable[Edge], barrier: Edge | None = None) -> set[Edge]:
        """These edges, and those that they lead to without passing through ``barrier``."""
        found, stack = set(), list(start)
        while stack:
            if (edge := stack.pop()) not in found and edge != barrier:
                found.add(edge)
                stack += [below for _, below in self.inputs[edge.node_id]]
        return found

    def _edge(self, number: int | None, output: int) -> Edge | None:
        if number is None or number not in self.ids:
            return None
        edge = Edge(self.ids[number], output)
        return edge if self.reach(edge) else None

    def _add(self, number: int, given: Sequence[Found], own: dict[int, Mask]) -> None:
        inputs = [(slot, edge) for slot, found in enumerate(given) if (edge := self._edge(*found))]
        if not inputs and not own:
            return
        node_id = self.ids[number] = len(self.ids)
        below = 0
        for _, edge in inputs:
            below |= self.reach(edge)
            self.consumers[edge.node_id].append(node_id)
        self.inputs.append(inputs)
        self.consumers.append([])
        self.below.append(below)
        self.targets_at.update({Edge(node_id, output): mask for output, mask in own.items()})


@lru_cache(maxsize=4096)
def positions_in(mask: Mask) -> tuple[int, ...]:
    return tuple(position for position, bit in enumerate(bin(mask)[:1:-1]) if bit == "1")
