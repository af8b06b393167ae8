"""One backward pass's gradients, fed to a stream's requests a part at a time, and then dropped."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from exgrad.capture.listener import Listener
from exgrad.capture.own_pass import take_own_pass
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.graph.calls import Attach, Scope, attach_for_call, no_side_effects
from exgrad.graph.nodes import Grads, ends_unit
from exgrad.streaming import running_pass
from exgrad.streaming.plan import StreamPlan
from exgrad.streaming.requests import Request


class Feed:
    """``seed`` is the pass's gradient at the losses, which the results are freed of. None stands for ones.

    A refusal is kept in ``failure``, since it must neither break the user's pass nor leave other ranks waiting.
    """

    def __init__(self, plan: StreamPlan, requests: Sequence[Request], seed: Tensor | None) -> None:
        self._plan, self._requests = plan, requests
        self._weights = None if seed is None else seed.flatten().to(plan.layout.working).reciprocal()
        self._seeds = plan.graph.seeded([plan.ones if seed is None else seed.view_as(plan.ones)])
        self._held: dict[int, EinsumSum] = {}
        self._held_bytes = 0
        self._unfed = dict.fromkeys(range(len(plan.layout.leaves)))
        self.failure: str | None = None
        self._ends: Counter[Any] = Counter()  # how often the pass has yet to leave each of FSDP2's units
        # Without a circle, the graph goes as soon as the feed does, also after an error.
        hold = partial(Feed._hold, weakref.proxy(self))
        self.listener = Listener(
            plan.capture.reader(plan.division, plan.options), hold, plan.part_bytes, False
        )

    def take_own_pass(self, keep_graph: bool) -> None:
        """The loop needs the graph afterwards, so that stays wherever one may follow."""
        keep_graph = keep_graph or (not self._plan.shards and self._plan.division.may_need_loop())
        with Scope():
            self._attach_at_units(attach_for_call)
            take_own_pass(self.listener, self._seeds, self._receive, keep_graph)
            self.finish(has_graph=keep_graph and not self._plan.shards)

    def listen(self, attach: Attach, deltas: Grads) -> None:
        """To the running pass, which is about to give these δs to the losses' node."""
        nodes = self._plan.graph.nodes
        self._attach_at_units(attach)
        self.listener.attach(attach, self._seeds)
        for node_id in self._plan.division.boundary.uses:
            if nodes[node_id].grad_fn is not self._plan.root[0]:
                attach(
                    nodes[node_id].grad_fn.register_prehook, no_side_effects(partial(self._receive, node_id))
                )
        for root, _ in self._seeds:  # a hook would come too late for it
            self._receive(root.node_id, deltas)

    def finish(self, has_graph: bool) -> None:
        """After the pass."""
        self._attempt(self.listener.finish, self._seeds if has_graph else None)
        for positions in self._plan.shards.units.values() or [list(self._unfed)]:
            self._feed([at for at in positions if at in self._unfed])
        if self._held and self.failure is None:
            self.failure = "A parameter was used outside its FSDP2 unit. Put it in the unit that uses it."

    def _receive(self, node_id: int, deltas: Grads) -> None:
        self._attempt(self.listener.receive, node_id, deltas)

    def _hold(self, position: int, array: EinsumSum) -> None:
        self._held[position] = array
        self._held_bytes += sum([tensor.nbytes for tensor in array.tensors()])
        if self._held_bytes >= self._plan.part_bytes and not self._plan.shards:
            self._feed(list(self._held))

    def _attach_at_units(self, attach: Attach) -> None:
        """Under FSDP2 a part is a unit, so that all ranks communicate at the same points of their passes."""
        for node in filter(ends_unit, running_pass.below([self._plan.root[0]]) if self._plan.shards else ()):
            self._ends[node.param_group] += 1
            attach(node.register_prehook, partial(self._leave_unit, node.param_group))

    def _leave_unit(self, unit: Any, _: Grads) -> None:
        self._ends[unit] -= 1
        self._feed([] if self._ends[unit] else self._plan.shards.units.get(unit, []))

    def _feed(self, positions: Iterable[int]) -> None:
        self._attempt(self.listener.require_intact)
        arrays = {at: self._held.pop(at, None) for at in positions}
        self._held_bytes = 0
        for position in arrays:
            del self._unfed[position]
        if not arrays:
            return
        part = self._plan.part(arrays, self._weights, self.listener.findings)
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
