"""Which passes serve a stream: the user's if it can, and otherwise our own, taken while the graph stands."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.graph.calls import Hook, OwnHook, Register, current, no_side_effects, put_first, registered
from exgrad.graph.nodes import LEAF, Grads
from exgrad.ops import OPS
from exgrad.streaming import running_pass
from exgrad.streaming.feed import Feed
from exgrad.streaming.plan import StreamPlan, is_uniform
from exgrad.streaming.requests import Request
from exgrad.streaming.totals import read_totals


class Watcher:
    """It waits for a pass to enter the graph, and ends with the requests' totals or with a ``failure``.

    Python cannot collect a circle that leads through a node, so the hooks hold it weakly, and go when it does.
    """

    def __init__(self, plan: StreamPlan) -> None:
        self.plan = plan
        self._requests: list[Request] = []
        self._handles: list[RemovableHandle] = []
        self._seeds: dict[int, Tensor] = {}  # the gradient at the losses, by pass
        self._pass_id: int | None = None  # of the user's pass, once that has entered
        self._on_done: Callable[[], None] | None = None
        self.is_done = self.has_other_terms = False
        self.failure: str | None = None
        self.seed: Tensor | None = None  # on the host, so that all who look at it share one wait
        weakref.finalize(self, _remove, self._handles).atexit = False

    def add(self, request: Request) -> None:
        if self.is_done or self._pass_id is not None:
            raise ExgradError(
                "The stream's pass has gone by, and its factors with it. Ask for every quantity within the with "
                "block, before backward()."
            )
        self._requests.append(request)

    def watch(self, on_done: Callable[[], None] | None = None) -> None:
        """A pass enters at the losses, unless it comes from another loss. Views have nothing that it could free."""
        plan, enter = self.plan, OwnHook(partial(_call_if_alive, weakref.WeakMethod(self._enter)))
        nodes = [node for node in plan.graph.nodes if node.op_type != LEAF and not OPS[node.op_type].view]
        self._on_done = on_done
        try:
            for node in {plan.root[0], *[node.grad_fn for node in nodes]}:
                self._handles.append(registered(node.register_prehook, enter))
            # The user's hooks on the losses are part of their graph, so the seed is read ahead of them.
            self._handles.append(
                registered(plan.losses.register_hook, OwnHook(partial(_copy_to, self._seeds)))
            )
            put_first(self._handles[-1])
        except BaseException:  # an interrupt here comes before the block, so nothing else would undo this
            self.cancel()
            raise

    def close(self, keep_graph: bool = True) -> None:
        """Take our own passes, if no other has come. The last may free the graph as it goes."""
        self._on_done = None
        try:
            if not self.is_done and self._pass_id is None:
                _remove(self._handles)
                self._take_own_passes(self._rounds(), keep_graph)
                self._end()
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._on_done = None
        if not self.is_done:
            self.failure = "The stream has no results, since an error ended its block or its backward pass."
            self._end()

    def _rounds(self) -> list[list[Request]]:
        rounds = [
            [request for request in self._requests if request.is_late == late] for late in (False, True)
        ]
        return list(filter(None, rounds))

    def _enter(self, deltas: Grads) -> None:
        leaves = (node.grad_fn for node in self.plan.graph.nodes if node.op_type == LEAF)
        # Any other pass leaves the graph for a later one, and `.grad` as it is.
        if running_pass.is_whole() or not running_pass.keeps_graph() or running_pass.accumulates(leaves):
            self._pass_id = running_pass.pass_id()
            _remove(self._handles)
            self._join(deltas, builds_graph=torch.is_grad_enabled())

    @no_side_effects
    def _join(self, deltas: Grads, builds_graph: bool) -> None:
        rounds, reached = self._rounds(), self._look_around(deltas)
        can_listen = not builds_graph and self.seed is not None and self.plan.can_listen(self.seed, reached)
        last = rounds.pop() if all(self.plan.shards.of_all_ranks(can_listen)) and rounds else None
        with self.plan.shards.staying_gathered():
            self._take_own_passes(rounds)
        feed = None if last is None else self._listen(last, deltas)
        running_pass.when_finished(partial(self._after_users_pass, feed))

    def _look_around(self, deltas: Grads) -> set[Any]:
        """Sets the seed, and returns the nodes of our graph that the pass reaches other than through the losses."""
        (root, output), nodes = self.plan.root, {node.grad_fn for node in self.plan.graph.nodes}
        reached: set[Any] | None = None
        if (
            torch._C._current_autograd_node() is root
            and deltas[output] is not None
            and self._pass_id in self._seeds
        ):
            self.seed = self._seeds[self._pass_id].cpu()
            if sum([delta is not None for delta in deltas]) == 1:
                reached = running_pass.bypassing(lambda node: node is root)
        reached = nodes if reached is None else nodes & reached
        self.has_other_terms = bool(reached)
        return reached

    def _listen(self, requests: list[Request], deltas: Grads) -> Feed | None:
        assert self.seed is not None and self._pass_id is not None
        seed = self._seeds[self._pass_id]
        sums = [request for request in requests if request.sum_divisor]
        if sums and not self.has_other_terms and self.plan.hands_over_sums() and is_uniform(self.seed):
            read_totals(self.plan, sums, seed[0], self._attach)
            requests = [request for request in requests if not request.sum_divisor]
        feed = Feed(self.plan, requests, seed)
        if not requests and not feed.listener.watch:
            return None
        feed.listen(self._attach, deltas)
        return feed

    def _attach(self, register: Register, hook: Hook) -> RemovableHandle:
        self._handles.append(registered(register, OwnHook(partial(_call_in_pass, self._pass_id, hook))))
        return self._handles[-1]

    @no_side_effects
    def _take_own_passes(self, rounds: list[list[Request]], keep_graph: bool = True) -> None:
        for requests in rounds:
            if self.failure is None:
                feed = Feed(self.plan, requests, self.plan.own_seed(self.seed))
                feed.take_own_pass(keep_graph or requests is not rounds[-1])
                self.failure = self.plan.shards.first_of_all_ranks(feed.failure)

    @no_side_effects
    def _after_users_pass(self, feed: Feed | None) -> None:
        if self.is_done:  # it was cancelled in the meantime
            return
        _remove(self._handles)
        if feed is not None:
            feed.finish(has_graph=False)
            self.failure = self.plan.shards.first_of_all_ranks(self.failure or feed.failure)
        self._end()

    def _end(self) -> None:
        """And let go of the graph. Each request now lives as long as its handle."""
        _remove(self._handles)
        self.is_done = True
        del self.plan, self._requests
        on_done, self._on_done = self._on_done, None
        if on_done is not None:
            on_done()


@eager
def _call_if_alive(method: weakref.WeakMethod[Any], deltas: Grads) -> None:
    if alive := method():
        alive(deltas)


def _call_in_pass(pass_id: int | None, hook: Hook, *gradients: Grads) -> None:
    if running_pass.pass_id() == pass_id:
        hook(*gradients)


def _copy_to(seeds: dict[int, Tensor], seed: Tensor | None) -> None:
    if seed is not None and current.call is None:  # exgrad's own passes serve no stream but their own
        seeds[running_pass.pass_id()] = seed.detach().flatten().clone()


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles[-1].remove()
        handles.pop()
