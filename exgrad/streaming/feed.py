"""One backward pass's gradients, fed to a stream's requests a part at a time, and then dropped."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from exgrad.capture.listener import Listener
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.graph.calls import CallHook, Scope
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Seeds
from exgrad.streaming import running_pass
from exgrad.streaming.plan import StreamPlan
from exgrad.streaming.requests import Request

Step = tuple[Any, Callable[[Grads], None]]  # a node, and what to call with its δs before it runs


class Feed:
    """``seed`` is the pass's gradient at the losses, which the results are freed of.

    A refusal is kept in ``failure``, since it must neither break the user's pass nor leave other ranks waiting.
    """

    def __init__(self, plan: StreamPlan, requests: Sequence[Request], seed: Tensor | None) -> None:
        self._plan, self._requests = plan, requests
        self._weights = None if seed is None else seed.flatten().to(plan.layout.working).reciprocal()
        self._held: dict[int, EinsumSum] = {}
        self._held_bytes = 0
        self._unfed = dict.fromkeys(range(len(plan.layout.leaves)))
        self.findings = plan.findings()
        self.failure: str | None = None
        # Without a circle, the graph goes as soon as the feed does, also after an error.
        self._listener: Listener = plan.listener(self.findings, partial(Feed._hold, weakref.proxy(self)))

    def receive(self, node_id: int, deltas: Grads) -> None:
        self._attempt(self._listener.receive, node_id, deltas)

    def steps_at_units(self) -> list[Step]:
        """Under FSDP2 a part is a unit, so that all ranks communicate at the same points of their passes."""
        if self._plan.shards is None:
            return []
        ends, leave = self._plan.shards.ends(running_pass.below([self._plan.root[0]]))
        return [(node, partial(self._at_end_of_unit, leave, node)) for node in ends]

    def finish(self, seeds: Seeds | None) -> None:
        """After the pass. ``seeds`` are for the loop, and None if the graph is gone."""
        shards = self._plan.shards
        self._attempt(self._listener.finish, None if shards else seeds, self._plan.capture.live_owners)
        for positions in shards.units.values() if shards else [list(self._unfed)]:
            self._feed([at for at in positions if at in self._unfed])
        if self._held and self.failure is None:
            self.failure = "A parameter was used outside its FSDP2 unit. Put it in the unit that uses it."

    def _hold(self, position: int, array: EinsumSum) -> None:
        self._held[position] = array
        self._held_bytes += sum([tensor.nbytes for tensor in array.tensors()])
        if self._held_bytes >= self._plan.part_bytes and self._plan.shards is None:
            self._feed(list(self._held))

    def _at_end_of_unit(self, leave: Callable[[Any], list[int]], node: Any, _: Grads) -> None:
        self._feed(leave(node))

    def _feed(self, positions: Iterable[int]) -> None:
        self._attempt(self._listener.require_intact)
        arrays = {at: self._held.pop(at, None) for at in positions}
        self._held_bytes = 0
        for position in arrays:
            del self._unfed[position]
        if not arrays:
            return
        part = self._plan.part(arrays, self._weights, self.findings)
        for request in self._requests:
            try:
                request.take(part)
            except ExgradError as error:
                self.failure = self.failure or str(error)

    def _attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        if self.failure is None:
            try:
                work(*arguments)
            except ExgradError as error:
                self.failure = str(error)


def take_own_pass(plan: StreamPlan, requests: Sequence[Request], scale: Tensor | None) -> Feed:
    """It keeps the graph. ``scale`` keeps float16 in range, as a loss scaler's does."""
    seed = plan.ones if scale is None else plan.ones * scale
    feed, seeds = Feed(plan, requests, None if scale is None else seed), plan.capture.seeded([seed])
    with Scope():
        for node, step in feed.steps_at_units():
            CallHook(step).attach(node.register_prehook)
        plan.capture.take_pass(seeds, plan.division, plan.options, feed.findings, feed.receive)
        feed.finish(seeds)
    return feed
