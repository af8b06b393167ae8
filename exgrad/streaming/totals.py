"""Σ g_i, read off a pass of a multiple of the losses' sum. That saves a matrix product for each layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from exgrad.first_order.trees import Leaf
from exgrad.graph.calls import Attach
from exgrad.graph.nodes import Grads
from exgrad.graph.topology import positions_in
from exgrad.streaming.plan import StreamPlan
from exgrad.streaming.requests import Request


def read_totals(plan: StreamPlan, requests: Sequence[Request], seed: Tensor, attach: Attach) -> None:
    """Hook the nodes that hand gradients to the targets, so that the running pass fills the requests.

    Hooks on the leaves would be plainer, but torch 2.8 drops those whenever a saved parameter is read.
    """
    graph, leaves = plan.graph, plan.layout.leaves
    for request in requests:
        request.total = {"sum": {}}
        request.finish = partial(_with_zeros, request.finish, leaves)
        divisor = seed.to(plan.layout.working) * request.sum_divisor
        for edge, targets in graph.topology.targets_at.items():
            for node_id in set(graph.topology.consumers[edge.node_id]):
                slots = [slot for slot, given in graph.topology.inputs[node_id] if given == edge]
                for position in positions_in(targets):
                    add = partial(_add, request.total["sum"], leaves[position], slots, divisor)
                    attach(graph.nodes[node_id].grad_fn.register_hook, add)


def _add(
    tree: dict[Any, Tensor], leaf: Leaf, slots: Sequence[int], divisor: Tensor, gradients: Grads, _: Grads
) -> None:
    for slot in slots:
        if (gradient := gradients[slot]) is not None:
            part = gradient.to_dense().to(leaf.working) / divisor.to(leaf.device)
            tree[leaf.name] = tree[leaf.name].add_(part) if leaf.name in tree else part


def _with_zeros(finish: Callable[[Any], Any], leaves: Sequence[Leaf], total: Any) -> Any:
    found = total["sum"]
    tree = {
        leaf.name: leaf.shaped(found[leaf.name]) if leaf.name in found else leaf.zeros() for leaf in leaves
    }
    return finish({"sum": tree})
