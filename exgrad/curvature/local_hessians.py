"""The *curved* nodes of a graph: those with a second derivative of their own.

A Hessian is the sum over these nodes of Jᵀ·Z·J, with J the Jacobian of the node's input, and Z its local Hessian: that
of ⟨δ, node⟩ by this input. For some operations, Z has a square root in closed form.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from torch import Tensor

from exgrad.capture import Capture
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF
from exgrad.graph.passes import Stops, deltas_at, is_hooked, post_hooks
from exgrad.graph.topology import Edge, Mask
from exgrad.ops.base import OPS, SHARED, LocalHessian, nonlinear
from exgrad.ownership.structure import follow


class CurvedInput(NamedTuple):
    """The one input in question of a curved node whose Z has a closed form, and keeps the examples apart."""

    slot: int
    edge: Edge
    stride: int  # its owners
    size: int


def curved_nodes(graph: Graph) -> dict[int, Mask]:
    """With the targets that each is curved in."""
    topology, found = graph.topology, {}
    for node_id, node in enumerate(graph.nodes):
        op = OPS[node.op_type]
        # The modulus and the sign of a complex number are not piecewise linear.
        curvature = nonlinear if op.view is None and graph.has_complex_input(node_id) else op.curvature
        if targets := curvature(
            node, {slot: topology.reach(edge) for slot, edge in topology.inputs[node_id]}
        ):
            found[node_id] = targets
    return found


def closed_form_input(capture: Capture, node_id: int, curved: Mask) -> CurvedInput | None:
    """If just one input leads to the targets that the node is ``curved`` in."""
    graph, node = capture.graph, capture.graph.nodes[node_id]
    op, stride = OPS[node.op_type], capture.states.get(Edge(node_id, 0))
    inputs = [
        (slot, edge) for slot, edge in graph.topology.inputs[node_id] if graph.topology.reach(edge) & curved
    ]
    if op.local_hessian is None or len(inputs) != 1 or not isinstance(stride, int) or post_hooks(node):
        return None
    if len(graph.topology.outputs[node_id]) > 1:  # as a norm's statistics, in a graph of derivatives
        return None
    ((slot, edge),) = inputs
    shape = graph.shape(edge)
    if (
        shape != node.shapes[0]
        or not shape
        or 0 in shape
        or graph.dtype(edge).is_complex
        or node.dtype().is_complex
    ):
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
    for node_id, (delta, *_) in deltas_at(
        graph, capture.graph.seeded([seed]), Stops(graph.topology, inputs)
    ).items():
        node = graph.nodes[node_id]
        if delta is not None and (local_hessian := OPS[node.op_type].local_hessian):
            found[node_id] = local_hessian(node, inputs[node_id].slot, delta)
    return found


def has_saved_jacobian(capture: Capture) -> bool:
    """Whether each entry of the Jacobian from the graph's one target is a single saved number, or zero or one."""
    graph, topology = capture.graph, capture.graph.topology
    if topology.op_types[0] != LEAF or (capture.count > 1 and capture.states[Edge(0, 0)] is not SHARED):
        return False
    products = 0
    for node_id, node in list(enumerate(graph.nodes))[1:]:
        (slot, edge), *others = topology.inputs[node_id]
        op = OPS[node.op_type]
        only_moves = op.view is not None and prod(graph.shape(edge)) == prod(node.shapes[0])
        if others or not (only_moves or (op.saves_jacobian and op.saves_jacobian(node, slot))):
            return False
        products += not only_moves
    hooked = (is_hooked(graph, edge, capture.targets[0].device) for edge in topology.downwards)
    return products == 1 and not any(hooked)
