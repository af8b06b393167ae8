"""Where to cut the graph: above the cut each example has rows of its own, below it all share everything."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from exgrad.capture import kinds, nodes, signatures
from exgrad.capture.axes import MIXED, UNKNOWN
from exgrad.capture.backward import Stops
from exgrad.capture.gathering import Captured
from exgrad.capture.graph import Graph, Link, positions_in
from exgrad.capture.owners import Owners
from exgrad.capture.rules import RULES
from exgrad.capture.structure import follow_examples
from exgrad.einsum.plan import Cache
from exgrad.recording import Memo

Ownership: TypeAlias = Mapping[int, Owners]  # by output
Probe: TypeAlias = Callable[[Collection[int]], Mapping[int, Ownership | None]]
_TAKING_TABLES = kinds.PRODUCTS | {"Index", "IndexSelect", "Gather", "Embedding"}
_ALWAYS_READ = {"Mm", "Addmm", "Convolution"}
# Recording costs what about this many reruns save, so shapes that seldom recur are not worth it.
ORDINARY_CALLS = 4
MIXING = "examples are mixed after it"


class Site(NamedTuple):
    """An owned vertex that uses shared inputs, or is a target itself."""

    owners: Ownership
    inputs: list[tuple[int, Link]]


class Cut:
    def __init__(
        self, graph: Graph, owned: Mapping[int, Ownership], slow: Mapping[int, str], count: int
    ) -> None:
        self.slow = dict(slow)  # why a target needs the loop, by its position
        lost = sum(1 << position for position in slow)
        self.shared = _shared(graph, owned, [link for link, mask in graph.targets_at.items() if mask & ~lost])
        self.sites: dict[int, Site] = {}
        for vertex in self.shared:
            for consumer, slot in graph.consumers[vertex]:
                link = graph.inputs[consumer][slot]
                if consumer not in self.shared and link is not None and graph.reach(link) & ~lost:
                    self.sites.setdefault(consumer, Site(owned[consumer], [])).inputs.append((slot, link))
        for link, mask in graph.targets_at.items():
            if link.vertex not in self.shared and mask & ~lost:
                self.sites.setdefault(link.vertex, Site(owned[link.vertex], []))
        for root in graph.roots:
            if root is not None and root.vertex in self.shared:
                self.slow |= dict.fromkeys(positions_in(graph.reach(root)), MIXING)
        self.batch_tables = [
            (vertex, link)
            for vertex, site in self.sites.items()
            for _, link in site.inputs
            if count > 1 and graph.kinds[vertex] in _TAKING_TABLES and carries_batch(graph, link, count)
        ]
        self.stops = Stops(graph, self.sites)


class Cutter:
    """Cuts by structure where it can, and asks the probe where it must. It serves all graphs with one signature."""

    def __init__(self, graph: Graph, roots: Sequence[Owners], count: int, split: bool) -> None:
        self.states, self._count = follow_examples(graph, roots, count, split), count
        self._owned: dict[int, Ownership] = {}
        for vertex, outputs in enumerate(self.states):
            strides = {output: state for output, state in outputs.items() if isinstance(state, int)}
            # One example owns everything, but its parameters still have uses that rules can factor.
            if len(strides) == len(outputs) and (count > 1 or vertex not in graph.parameter_views):
                self._owned[vertex] = strides
        mixed = sum(
            mask for link, mask in graph.targets_at.items() if self.states[link.vertex][link.output] is MIXED
        )
        self._slow = dict.fromkeys(positions_in(mixed), "BatchNorm in training mode mixes examples after it")
        self._structural = cut = Cut(graph, self._owned, self._slow, count)
        self._doubtful = {vertex for vertex in cut.shared if self._is_testable(graph, vertex)}
        unknown = any(UNKNOWN in self.states[vertex].values() for vertex in self._doubtful)
        self._needs_probe = unknown or bool(cut.batch_tables)
        # The cut that serves every call, if only our own rules are needed to read it.
        ruled = all(
            graph.kinds[vertex] in RULES or graph.kinds[vertex] in kinds.VIEWS for vertex in cut.sites
        )
        self.recordable = cut if ruled and cut.sites and not (self._needs_probe or cut.slow) else None
        self.memos: defaultdict[Hashable, Memo[Captured]] = defaultdict(lambda: Memo(ORDINARY_CALLS))
        self.is_plainly_fast = (
            not (self._needs_probe or cut.slow)
            and all(graph.kinds[vertex] in _ALWAYS_READ for vertex in cut.sites)
            and cut.shared <= graph.parameter_views
        )

    def cut(self, graph: Graph, probe: Probe) -> Cut:
        """The probe's verdicts depend on values, so they serve one call only."""
        if not self._needs_probe:
            return self._structural
        owned = dict(self._owned)
        # The operations that use the targets are nearly always owned, and then nothing else matters.
        nearest = self._doubtful & _first_uses(graph)
        for vertices in (nearest, self._doubtful - nearest):
            if vertices:
                owned |= {vertex: owners for vertex, owners in probe(vertices).items() if owners is not None}
            cut = Cut(graph, owned, self._slow, self._count)
            if not cut.shared & self._doubtful:
                break
        for vertex, link in cut.batch_tables:
            if self._count in graph.shape(link):
                reason = f"{graph.kinds[vertex]} mixes examples after it"
                cut.slow = dict.fromkeys(positions_in(graph.reach(link)), reason) | cut.slow
        return cut

    def _is_testable(self, graph: Graph, vertex: int) -> bool:
        """A view is as owned as what it views, and a parameter's own gradient is what we avoid computing."""
        if (
            graph.kinds[vertex] == nodes.LEAF
            or vertex in self._owned
            or MIXED in self.states[vertex].values()
        ):
            return False
        return graph.kinds[vertex] not in kinds.VIEWS or any(
            link.vertex == vertex for link in graph.targets_at
        )


_cutters: Cache[Cutter] = Cache(size=128)


def cutter_for(graph: Graph, roots: Sequence[Owners], count: int, split: bool) -> Cutter:
    signature = graph.signature()
    if signature is None:
        return Cutter(graph, roots, count, split)
    strides = tuple([owners if isinstance(owners, int) else None for owners in roots])
    return _cutters.get((signature, strides, count, split), lambda: Cutter(graph, roots, count, split))


def _shared(graph: Graph, owned: Mapping[int, Ownership], targets: list[Link]) -> set[int]:
    """From the targets up to the first owned vertices, and all that lies below those passed."""
    shared: set[int] = set()
    stack = [link.vertex for link in targets if link.vertex not in owned]
    while stack:
        vertex = stack.pop()
        if vertex not in shared:
            shared.add(vertex)
            stack += [consumer for consumer, _ in graph.consumers[vertex] if consumer not in owned]
            stack += [link.vertex for link in graph.inputs[vertex] if link is not None]
    return shared


def _first_uses(graph: Graph) -> set[int]:
    found = {link.vertex for link in graph.targets_at}
    for vertex in range(len(graph)):
        if vertex in found and (graph.kinds[vertex] in kinds.VIEWS or graph.kinds[vertex] == nodes.LEAF):
            found.update(consumer for consumer, _ in graph.consumers[vertex])
    return found


def carries_batch(graph: Graph, top: Link, count: int) -> bool:
    """Whether a shared tensor looks computed from the examples' data, as a contrastive loss's other side is.

    Either way its per-example gradients are exact. This only decides whether to call them slow.
    """
    seen, stack = set(), [top.vertex]
    while stack:
        vertex = stack.pop()
        if vertex not in seen and graph.below[vertex]:
            seen.add(vertex)
            if _takes_data(graph, vertex) and (graph.shapes(vertex)[0] or (1,))[0] % count == 0:
                return True
            stack += [link.vertex for _, link in graph.live_inputs(vertex)]
    return False


def _takes_data(graph: Graph, vertex: int) -> bool:
    kind = graph.kinds[vertex]
    if kind in ("Mm", "Addmm", "Bmm"):
        return graph.inputs[vertex][signatures.contraction(graph.nodes[vertex], kind, 2).first] is None
    return kind in ("Embedding", "EmbeddingBag") or (
        kind == "Convolution" and graph.inputs[vertex][0] is None
    )
