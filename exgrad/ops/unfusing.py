"""Lets fused nodes be differentiated twice, by doing them again in primitive operations."""

from __future__ import annotations

from functools import partial

import torch

from exgrad.graph.calls import CallHook, Hook
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Grads, SavedTensors
from exgrad.graph.passes import post_hooks
from exgrad.ops.base import OPS, Unfused


def make_twice_differentiable(graph: Graph) -> None:
    """Until the scope ends, differentiable passes take each fused node's gradients from its unfused form."""
    saved = SavedTensors()
    for node in graph.nodes:
        if (unfuse := OPS[node.op_type].unfuse) and (unfused := unfuse(node, partial(saved.read, node))):
            CallHook(partial(_replace, unfused, post_hooks(node))).attach(node.grad_fn.register_hook)


def _replace(unfused: Unfused, users_hooks: list[Hook], fused: Grads, deltas: Grads) -> Grads | None:
    if not torch.is_grad_enabled():
        return None
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in unfused.inputs]
    wanted = {
        slot: tensor
        for slot, (tensor, gradient) in enumerate(zip(inputs, fused, strict=False))
        if tensor is not None and tensor.requires_grad and gradient is not None
    }
    pairs = [
        (output, delta)
        for output, delta in zip(unfused.forward(*inputs), deltas, strict=False)
        if output is not None and output.requires_grad and delta is not None
    ]
    if not wanted or not pairs:
        return None
    outputs, seeds = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(outputs, [*wanted.values()], seeds, create_graph=True, allow_unused=True)
    replaced = list(fused)
    for slot, gradient in zip(wanted, gradients, strict=True):
        sparse = gradient is not None and (original := fused[slot]) is not None and original.is_sparse
        replaced[slot] = gradient.to_sparse(1) if sparse else gradient  # a hook may not change the layout
    results = tuple(replaced)
    for hook in users_hooks:  # what they did to the fused results is lost with those
        results = hook(results, deltas) or results
    return results
