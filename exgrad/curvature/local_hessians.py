"""The *curved* nodes of a graph: those with a second derivative of their own.

A Hessian is the sum over these nodes of Jᵀ·Z·J, with J the Jacobian of the node's input, and Z its local Hessian: that
of ⟨δ, node⟩ by this input. For some operations, Z has a square root in closed form.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.capture import Capture
from exgrad.curvature.hessian_sqrt import Entries, HessianSqrt
from exgrad.graph.graph import Graph
from exgrad.graph.passes import Stops, deltas_at, is_hooked, post_hooks
from exgrad.graph.topology import Edge, Mask
from exgrad.ops.base import OPS, LocalHessian, nonlinear
from exgrad.ownership.structure import follow


class CurvedInput(NamedTuple):
    """The one input in question of a curved node whose Z has a closed form, and keeps the examples apart."""

    slot: int
    edge: Edge
    stride: int  # its owners
    size: int

    def sqrt(self, local: LocalHessian, count: int, dtype: torch.dtype) -> HessianSqrt:
        stride = self.stride * local.signs.numel() // self.size
        entries = Entries(stride, tuple(local.signs.shape), count, local.signs.device)
        signs = entries.gather(local.signs[None])[0].T.to(dtype)
        return HessianSqrt(entries, lambda vectors: local.times_sqrt(entries.scatter(vectors)), signs)


def curved_nodes(graph: Graph) -> dict[int, Mask]:
    """With the targets that each is curved in."""
    topology, found = graph.topology, {}
    for node_id, node in enumerate(graph.nodes):
        op = OPS[node.op_type]
        # The modulus and the sign of a complex number are not piecewise linear.
        curvature = nonlinear if op.view is None and graph.has_complex_input(node_id) else op.curvature
        reaches = {slot: topology.reach(edge) for slot, edge in topology.inputs[node_id]}
        if targets := curvature(node, reaches):
            found[node_id] = targets
    return found


def closed_form_input(capture: Capture, node_id: int, curved: Mask) -> CurvedInput | None:
    """If just one input leads to the targets that the node is ``curved`` in."""
    graph, topology, node = capture.graph, capture.graph.topology, capture.graph.nodes[node_id]
    op, stride = OPS[node.op_type], capture.states.get(Edge(node_id, 0))
    inputs = [(slot, edge) for slot, edge in topology.inputs[node_id] if topology.reach(edge) & curved]
    if op.local_hessian is None or len(inputs) != 1 or not isinstance(stride, int) or post_hooks(node):
        return None
    if len(topology.outputs[node_id]) > 1:  # as a norm's statistics, in a graph of derivatives
        return None
    ((slot, edge),) = inputs
    shape = graph.shape(edge)
    is_complex = graph.dtype(edge).is_complex or node.dtype().is_complex
    if shape != node.shapes[0] or not shape or 0 in shape or is_complex:
        return None
    if capture.count > 1 and follow(op, node, slot, shape, 0, stride, capture.count) != stride:
        return None
    if op.elementwise and is_hooked(graph, edge, capture.targets[0].device):  # the hook would act on Z too
        return None
    return CurvedInput(slot, edge, stride, prod(shape))


def local_hessians(
    capture: Capture, seed: Tensor, inputs: Mapping[int, CurvedInput]
) -> dict[int, LocalHessian]:
    """By node, from one backward pass."""
    graph, found = capture.graph, {}
    deltas = deltas_at(graph, graph.seeded([seed]), Stops(graph.topology, inputs)) if inputs else {}
    for node_id, (delta, *_) in deltas.items():
        node = graph.nodes[node_id]
        if delta is not None and (local_hessian := OPS[node.op_type].local_hessian):
            found[node_id] = local_hessian(node, inputs[node_id].slot, delta)
    return found
