"""How the nodes between some roots and some targets are linked, whatever their sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from typing import NamedTuple, TypeAlias

Mask: TypeAlias = int  # a set of targets, with one bit for each
Outline: TypeAlias = Sequence[
    Sequence[tuple[int | None, int]]
]  # for each place, its inputs' places and outputs


class Link(NamedTuple):
    """One output of a vertex, and so one tensor of the forward pass."""

    vertex: int
    output: int


class Topology:
    """The nodes that lead to a target, as *vertices*: numbers that put inputs before the operations that use them.

    It holds no node, so all forward passes that ran the same operations share one, and what is cached under it.
    A *place* is a node's position among all the nodes below the roots, also those that lead to no target.
    """

    def __init__(
        self,
        op_types: Sequence[str],
        outline: Outline,
        roots: Sequence[tuple[int | None, int]],
        targets: Sequence[tuple[int | None, int]],
    ) -> None:
        self.op_types_by_place, self.distinct_op_types = op_types, frozenset(op_types)
        self.places: list[int] = []
        self.inputs: list[list[tuple[int, Link]]] = []  # (slot, link), for the inputs that lead to a target
        self.consumers: list[list[int]] = []
        self.below: list[Mask] = []  # the targets that a vertex's inputs lead to
        self.targets_at: dict[Link, Mask] = {}
        self._vertices: dict[int | None, int] = {}

        wanted: dict[int | None, dict[int, Mask]] = {}
        for position, (place, output) in enumerate(targets):
            outputs = wanted.setdefault(place, {})
            outputs[output] = outputs.get(output, 0) | 1 << position
        children = {
            at: [child for child, _ in edges if child is not None] for at, edges in enumerate(outline)
        }
        used = {edge for edges in (roots, *outline) for edge in edges}
        for place in TopologicalSorter(children).static_order():
            own = {output: mask for output, mask in wanted.get(place, {}).items() if (place, output) in used}
            self._add(place, outline[place], own)
        self.op_types = [op_types[place] for place in self.places]
        self.roots = [self._link(*edge) for edge in roots]
        self.targets = [self._link(*edge) for edge in targets]
        reached = [link for inputs in self.inputs for _, link in inputs] + [
            root for root in self.roots if root
        ]
        self.links = sorted(set(reached))  # all that a gradient reaches, from the targets up
        self.outputs: list[list[Link]] = [[] for _ in self.places]  # those links, by vertex
        for link in self.links:
            self.outputs[link.vertex].append(link)
        self.downwards = [link for link in reversed(self.links) if self.below[link.vertex]]

    def __len__(self) -> int:
        return len(self.places)

    def reach(self, link: Link) -> Mask:
        """The targets at or below a link."""
        return self.below[link.vertex] | self.targets_at.get(link, 0)

    def links_below(self, start: Iterable[Link], barrier: Link | None = None) -> set[Link]:
        """These links, and those that they lead to without passing through ``barrier``."""
        found, stack = set(), list(start)
        while stack:
            if (link := stack.pop()) not in found and link != barrier:
                found.add(link)
                stack += [below for _, below in self.inputs[link.vertex]]
        return found

    def _link(self, place: int | None, output: int) -> Link | None:
        link = Link(self._vertices.get(place, -1), output)
        return link if link.vertex >= 0 and self.reach(link) else None

    def _add(self, place: int, edges: Sequence[tuple[int | None, int]], own: dict[int, Mask]) -> None:
        inputs = [(slot, link) for slot, edge in enumerate(edges) if (link := self._link(*edge))]
        if not inputs and not own:
            return
        vertex = self._vertices[place] = len(self.places)
        below = 0
        for _, link in inputs:
            below |= self.reach(link)
            self.consumers[link.vertex].append(vertex)
        self.places.append(place)
        self.inputs.append(inputs)
        self.consumers.append([])
        self.below.append(below)
        self.targets_at.update({Link(vertex, output): mask for output, mask in own.items()})


@lru_cache(maxsize=4096)
def positions_in(mask: Mask) -> tuple[int, ...]:
    return tuple(position for position, bit in enumerate(bin(mask)[:1:-1]) if bit == "1")
