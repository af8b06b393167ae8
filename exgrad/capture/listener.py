"""A capture that runs no pass of its own, but reads the δs of a ``backward()`` that somebody else has started."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from exgrad.capture.capture import Capture
from exgrad.capture.collector import Captured, Options
from exgrad.capture.shared import carry_down, pull_back
from exgrad.graph.calls import no_side_effects
from exgrad.graph.nodes import Grads
from exgrad.ownership.structure import parameter_views


class Listener:
    """That pass frees each node as it leaves it, so all that needs a node is done just before it runs.

    The pass must start at the capture's roots with ``seeds``, and enter its graph nowhere else.
    """

    @no_side_effects
    def __init__(self, capture: Capture, seeds: Sequence[Tensor]) -> None:
        graph, live, options = capture.graph, capture.seeded(seeds), Options()
        division = capture.settled_division(live, options)
        self._reader, self._boundary = capture.reader(division, options), division.boundary
        self._collector, self._copies = self._reader.collector, bool(graph.custom)
        self._borrowed: list[tuple[Tensor, int]] = []
        self._collector.borrowed = self._borrowed

    def steps(self) -> list[tuple[Any, Callable[[Grads], None]]]:
        """Each such node, and what to call with its δs."""
        graph = self._collector.graph
        steps = {vertex: partial(self._read, vertex) for vertex in self._boundary.uses}
        computed = self._boundary.shared - parameter_views(graph.topology)  # views need nothing that is freed
        steps |= {vertex: partial(self._carry_down, vertex) for vertex in computed}
        return [(graph.nodes[vertex].grad_fn, step) for vertex, step in steps.items()]

    @no_side_effects
    def result(self) -> Captured | None:
        """After the pass. None if a target needs a pass per example, or if a δ was overwritten."""
        if self._reader.unread or self._collector.needs_loop:
            return None
        pull_back(self._collector, self._boundary)
        is_intact = all(tensor._version == version for tensor, version in self._borrowed)
        return self._collector.result() if is_intact else None

    @no_side_effects
    def _read(self, vertex: int, deltas: Grads) -> None:
        if self._copies:  # a user's backward may overwrite the gradient that it gets
            deltas = tuple([None if delta is None else delta.clone() for delta in deltas])
        self._reader.receive(vertex, deltas)
        self._reader.finish()

    @no_side_effects
    def _carry_down(self, vertex: int, _: Grads) -> None:
        """Every consumer has run, so this vertex has all its terms."""
        links = self._collector.topology.outputs[vertex]
        carry_down(self._collector, links)
        for link in links:
            self._collector.pending.pop(link, None)
