"""Which passes serve a stream: the user's if it can, and otherwise our own, taken while the graph stands."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from exgrad.eager import eager
from exgrad.graph.calls import Hook, OwnHook, current, no_side_effects, put_first, registered
from exgrad.graph.nodes import LEAF, Grads
from exgrad.ops import OPS
from exgrad.streaming import running_pass
from exgrad.streaming.feed import Feed, take_own_pass
from exgrad.streaming.plan import StreamPlan, is_uniform
from exgrad.streaming.requests import Request
from exgrad.streaming.totals import totals_from_pass


class Watcher:
    """It waits for a pass to enter the graph. ``on_end`` gets the reason why the requests failed, or None.

    Python cannot collect a circle that leads through a node, so the hooks hold it weakly, and go when it does.
    """

    def __init__(self, plan: StreamPlan, requests: list[Request], on_end: weakref.WeakMethod[Any]) -> None:
        self._plan, self._requests, self._on_end = plan, requests, on_end
        self._handles: list[RemovableHandle] = []
        self._seeds: dict[int, Tensor] = {}  # the gradient at the losses, by pass
        self._failure: str | None = None
        self.pass_id: int | None = None  # of the user's pass, once that has entered
        self.seed: Tensor | None = None
        self.has_other_terms = False
        weakref.finalize(self, _remove, self._handles).atexit = False

    def watch(self) -> None:
        """A pass enters at the losses, unless it comes from another loss. Views have nothing that it could free."""
        plan, enter = self._plan, OwnHook(partial(_call_if_alive, weakref.WeakMethod(self._enter)))
        nodes = [
            node for node in plan.capture.graph.nodes if node.op_type != LEAF and not OPS[node.op_type].view
        ]
        for node in {plan.root[0], *[node.grad_fn for node in nodes]}:
            self._handles.append(registered(node.register_prehook, enter))
        # The user's hooks on the losses are part of their graph, so the seed is read ahead of them.
        self._handles.append(registered(plan.losses.register_hook, OwnHook(partial(_copy_to, self._seeds))))
        put_first(self._handles[-1])

    def unhook(self) -> None:
        _remove(self._handles)

    @no_side_effects
    def take_own_passes(self) -> None:
        self.unhook()
        for requests in self._rounds():
            self._take_own_pass(requests)
        self._end()

    def _rounds(self) -> list[list[Request]]:
        rounds = [
            [request for request in self._requests if request.is_late == late] for late in (False, True)
        ]
        return list(filter(None, rounds))

    def _enter(self, deltas: Grads) -> None:
        leaves = (node.grad_fn for node in self._plan.capture.graph.nodes if node.op_type == LEAF)
        # Any other pass leaves the graph for a later one, and `.grad` as it is.
        if running_pass.is_whole() or not running_pass.keeps_graph() or running_pass.accumulates(leaves):
            self.pass_id = running_pass.pass_id()
            self.unhook()
            self._join(deltas, builds_graph=torch.is_grad_enabled())

    @no_side_effects
    def _join(self, deltas: Grads, builds_graph: bool) -> None:
        rounds, reached = self._rounds(), self._look_around(deltas)
        can_listen = not builds_graph and self.seed is not None and self._plan.can_listen(self.seed, reached)
        if self._plan.shards:
            can_listen = all(self._plan.shards.of_all_ranks(can_listen))
        last = rounds.pop() if can_listen and rounds else None
        with self._plan.shards.staying_gathered() if self._plan.shards else nullcontext():
            for requests in rounds:
                self._take_own_pass(requests)
        feed = None if last is None else self._listen(last, deltas)
        running_pass.when_finished(partial(self._after_users_pass, feed))

    def _look_around(self, deltas: Grads) -> set[Any]:
        """Sets the seed, and returns the nodes of our graph that the pass reaches other than through the losses."""
        (root, output), nodes = self._plan.root, {node.grad_fn for node in self._plan.capture.graph.nodes}
        reached: set[Any] | None = None
        if (
            torch._C._current_autograd_node() is root
            and deltas[output] is not None
            and self.pass_id in self._seeds
        ):
            self.seed = self._seeds[self.pass_id]
            if sum([delta is not None for delta in deltas]) == 1:
                reached = running_pass.bypassing(lambda node: node is root)
        reached = nodes if reached is None else nodes & reached
        self.has_other_terms = bool(reached)
        return reached

    def _listen(self, requests: list[Request], deltas: Grads) -> Feed | None:
        assert self.seed is not None
        plan, nodes = self._plan, self._plan.capture.graph.nodes
        sums = [request for request in requests if request.sum_divisor]
        if sums and not self.has_other_terms and plan.hands_over_sums() and is_uniform(self.seed):
            for node, hook in totals_from_pass(plan, sums, self.seed[0]):
                self._hook(node.register_hook, hook)
            requests = [request for request in requests if not request.sum_divisor]
        feed = Feed(plan, requests, self.seed)
        watch = plan.capture.hook_watch(plan.division, feed.findings)
        if not requests and not watch:
            return None
        if watch:
            ((root, seed),) = plan.capture.seeded([self.seed.view_as(plan.ones)])
            watch.attach(self._hook)
            watch.start([(root, seed)])
            watch.arrive(root.node_id, deltas)
        uses = [
            (nodes[at].grad_fn, no_side_effects(partial(feed.receive, at)))
            for at in plan.division.boundary.uses
        ]
        for node, step in feed.steps_at_units() + plan.capture.releasing_steps(plan.division.boundary) + uses:
            if node is plan.root[0]:  # it is about to run, so a hook would come too late
                step(deltas)
            else:
                self._hook(node.register_prehook, step)
        return feed

    def _hook(self, register: Callable[[Hook], RemovableHandle], hook: Hook) -> RemovableHandle:
        self._handles.append(registered(register, OwnHook(partial(_call_in_pass, self.pass_id, hook))))
        return self._handles[-1]

    def _take_own_pass(self, requests: list[Request]) -> None:
        if self._failure is None:
            self._conclude(take_own_pass(self._plan, requests, self._plan.own_scale(self.seed)))

    @no_side_effects
    def _after_users_pass(self, feed: Feed | None) -> None:
        self.unhook()
        if feed is not None:
            feed.finish(None)
            self._conclude(feed)
        self._end()

    def _conclude(self, feed: Feed) -> None:
        """A failure on one rank is one on all."""
        plan, failure = self._plan, self._failure or feed.failure
        failures = plan.shards.of_all_ranks(failure) if plan.shards else [failure]
        self._failure = next(filter(None, failures), None)

    def _end(self) -> None:
        if on_end := self._on_end():
            on_end(self._failure)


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
