"""Finds the user's hooks that treat a batch's gradient otherwise than each example's alone, as clipping does.

A tensor's hooks cannot be listed, and one that only records should not fire more often than there are passes. So a
pass compares what the nodes send to a tensor with what arrives there, and only hooks that changed it are tested.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import BackwardHook, RemovableHandle

from exgrad.capture import slow
from exgrad.capture.division import Division
from exgrad.graph.calls import Attach, Hook, no_side_effects, put_first, users_hooks
from exgrad.graph.checkpoints import enclosed
from exgrad.graph.nodes import LEAF, Grads
from exgrad.graph.passes import Seeds, gradients_at
from exgrad.graph.topology import Edge
from exgrad.ops.base import Unowned
from exgrad.ownership.owners import on_device

_WEIGHTS = 8.0, -4.0, 2.0, -16.0, 4.0  # of the examples, in turn. Powers of two scale exactly


class _Sent(NamedTuple):
    gradient: Tensor
    version: int
    through_hooks: Callable[[Tensor], Tensor] = lambda gradient: gradient  # those of the node that sent it


class HookWatch:
    """Leaves the targets below such a hook to the loop."""

    def __init__(self, division: Division, findings: slow.Findings) -> None:
        self._graph, self._division, self._findings = division.graph, division, findings
        self._sent: dict[Edge, list[_Sent]] = defaultdict(list)
        self._handles: dict[int, tuple[RemovableHandle, RemovableHandle]] = {}  # before and after each node

    def attach(self, attach: Attach, seeds: Seeds) -> None:
        for root, seed in seeds:
            self._sent[root] = [_Sent(seed, seed._version)]
        for node_id, node in enumerate(self._graph.nodes):
            if node_id not in self._division.boundary.shared and node.op_type != LEAF:
                before = attach(node.grad_fn.register_prehook, partial(self.arrive, node_id))
                after = attach(node.grad_fn.register_hook, partial(self._leave, node_id))
                self._handles[node_id] = before, after
                if users_hooks(after):
                    put_first(after)

    def arrive(self, node_id: int, deltas: Grads) -> None:
        for edge in self._graph.topology.outputs[node_id]:
            sent, delta = self._sent.pop(edge, []), deltas[edge.output]
            if (
                sent
                and delta is not None
                and _has_changed(sent, delta)
                and not self._is_linear(edge, sent, delta)
            ):
                self._findings.leave_to_loop(self._graph.topology.reach(edge), slow.NONLINEAR_HOOK)

    def _leave(self, node_id: int, results: Grads, deltas: Grads) -> None:
        hooks = users_hooks(self._handles[node_id][1])
        for slot, edge in self._graph.topology.inputs[node_id]:
            if edge.node_id in self._handles and (result := results[slot]) is not None:
                again = (_repeatable(hooks, results, deltas, slot),) if hooks else ()
                self._sent[edge].append(_Sent(result, result._version, *again))

    @no_side_effects
    def _is_linear(self, edge: Edge, sent: Sequence[_Sent], delta: Tensor) -> bool:
        """Whether a weight on an example's entries comes out on those entries, for small and large gradients alike."""

        def through_hooks(gradient: Tensor) -> Tensor:
            total = reduce(torch.add, [one.through_hooks(gradient.clone()) for one in sent])
            (arrived,) = gradients_at(self._graph, [(edge, total)], [edge])
            assert arrived is not None
            deltas = self._graph.nodes[edge.node_id].with_zeros({edge.output: arrived})
            for hook in users_hooks(self._handles[edge.node_id][0]):
                deltas = list(hook(tuple(deltas)) or deltas)
            return deltas[edge.output]

        weights, owners = delta.new_tensor(_WEIGHTS), self._division.owners[edge]
        if isinstance(owners, Unowned):
            weights = weights[0]
        else:
            weights = weights[
                on_device(owners, delta.shape, self._division.count, delta.device) % len(weights)
            ]
        trial = delta.abs() + sent[0].gradient.abs()  # the hooks may have left nothing
        return not _differ(through_hooks(weights * trial), 16 * weights * through_hooks(trial / 16), 64)


def _has_changed(sent: Sequence[_Sent], delta: Tensor) -> bool:
    if torch._C._functorch.is_batchedtensor(delta) or delta.layout != torch.strided:
        return False  # each batched pass is checked by a plain one
    if any(one.gradient._version != one.version for one in sent):
        return True
    total = reduce(torch.add, [one.gradient for one in sent])
    return total is not delta and _differ(total, delta, 4)


def _differ(first: Tensor, second: Tensor, roundings: int) -> bool:
    tolerance = min(roundings * torch.finfo(first.dtype).eps, 1 / 16)
    return bool(torch.dist(first, second) > tolerance * second.norm())


def _repeatable(
    hooks: Sequence[Hook], results: Grads, deltas: Grads, slot: int
) -> Callable[[Tensor], Tensor]:
    """What a node's hooks make of one of its results. A module's hook uses up its state, so that is put back."""
    states = [(state, state.grad_outputs) for hook in hooks for state in enclosed(hook, BackwardHook)]

    def through_hooks(gradient: Tensor) -> Tensor:
        latest = [(state, state.grad_outputs) for state, _ in states]
        for state, outputs in states:
            state.grad_outputs = outputs
        found = tuple(
            [gradient if at == slot else g if g is None else g.clone() for at, g in enumerate(results)]
        )
        given = tuple([gradient if delta is results[slot] else delta for delta in deltas])
        for hook in hooks:
            found = hook(found, given) or found
        for state, outputs in latest:
            state.grad_outputs = outputs
        return gradient * 0 if (result := found[slot]) is None else result

    return through_hooks
