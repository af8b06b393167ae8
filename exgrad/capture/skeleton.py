"""How the nodes between some roots and some targets are linked. It holds no node, so like graphs share one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from exgrad.capture import kinds, nodes
from exgrad.capture.nodes import Edge, Node
from exgrad.einsum.plan import Cache


class Link(NamedTuple):
    """One output of a vertex."""

    vertex: int
    output: int


Mask: TypeAlias = int  # a set of targets, one bit for each


class Skeleton:
    """Vertices are numbers, inputs before the operations that use them. Numbers make no reference cycles."""

    def __init__(self, roots: Sequence[Edge], targets: Sequence[Edge], places: Mapping[Node, int]) -> None:
        self.places: list[int] = []  # of each vertex, among all the nodes below the roots
        self.custom_places: list[int] = []  # of all custom nodes, also those that lead to no target
        self.kinds: list[str] = []
        self.inputs: list[list[Link | None]] = []  # None for an input that leads to no target
        self.consumers: list[list[tuple[int, int]]] = []  # (vertex, its input slot)
        self.below: list[Mask] = []  # the targets that a vertex's inputs lead to
        self.targets_at: dict[Link, Mask] = {}
        self.parameter_views: set[int] = set()  # the leaves, and views of nothing but leaves
        self.with_settings: list[tuple[int, nodes.SettingsReader]] = []
        numbers = self._walk(roots, targets, places)
        self.roots = [self._live(numbers, edge) for edge in roots]
        self.targets = [self._live(numbers, edge) for edge in targets]

    def reach(self, link: Link) -> Mask:
        """The targets at or below a link."""
        return self.below[link.vertex] | self.targets_at.get(link, 0)

    def _live(self, numbers: dict[Node, int], edge: Edge) -> Link | None:
        link = Link(numbers.get(edge[0], -1), edge[1])
        return link if link.vertex >= 0 and self.reach(link) else None

    def _walk(
        self, roots: Sequence[Edge], targets: Sequence[Edge], places: Mapping[Node, int]
    ) -> dict[Node, int]:
        """Depth first, without recursion, since recurrent models make deep graphs."""
        wanted: dict[Edge, Mask] = {}
        for position, edge in enumerate(targets):
            wanted[edge] = wanted.get(edge, 0) | 1 << position
        wanted_nodes = {node for node, _ in wanted}
        numbers: dict[Node, int] = {}  # -1 for a node that leads to no target
        stack: list[tuple[Node, Sequence[Edge] | None]] = [(node, None) for node, _ in roots]
        while stack:
            node, edges = stack.pop()
            if node in numbers:
                continue
            if edges is None:
                edges = nodes.inputs_of(node)
                if waiting := [
                    (child, None) for child, _ in edges if child is not None and child not in numbers
                ]:
                    stack.append((node, edges))
                    stack += waiting
                    continue
            vertex, below = len(self.places), 0
            inputs: list[Link | None] = []
            for slot, edge in enumerate(edges):
                child = numbers.get(edge[0], -1)
                here = wanted.get(edge, 0)
                if child < 0 or not (here or self.below[child]):
                    inputs.append(None)
                    continue
                link = Link(child, edge[1])
                inputs.append(link)
                below |= self.below[child] | here
                self.consumers[child].append((vertex, slot))
                if here:
                    self.targets_at[link] = here
            kind = nodes.kind_of(node)
            if kind == nodes.CUSTOM:
                self.custom_places.append(places[node])
            if below or node in wanted_nodes:
                numbers[node] = vertex
                self.places.append(places[node])
                if reader := nodes.settings_reader(node):
                    self.with_settings.append((vertex, reader))
                self.kinds.append(kind)
                self.inputs.append(inputs)
                self.consumers.append([])
                self.below.append(below)
                if kind == nodes.LEAF or (
                    below
                    and kind in kinds.VIEWS
                    and all(link is None or link.vertex in self.parameter_views for link in inputs)
                ):
                    self.parameter_views.add(vertex)
            else:
                numbers[node] = -1
        for edge in roots:
            if edge in wanted:
                self.targets_at[Link(numbers[edge[0]], edge[1])] = wanted[edge]
        return numbers


_skeletons: Cache[Skeleton] = Cache(size=128)


def survey(roots: Sequence[Edge], targets: Sequence[Edge]) -> tuple[Skeleton, list[Node]]:
    """The skeleton, and all the nodes below the roots, by their places."""
    found, places, outline = nodes.outline(roots)
    ends = [(places.get(node), output) for node, output in (*roots, *targets)]
    return _skeletons.get((len(roots), *ends, *outline), lambda: Skeleton(roots, targets, places)), found
