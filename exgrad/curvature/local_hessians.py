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
from exgrad.graph.topology import Link, Mask
from exgrad.ops.base import OPS, SHARED, LocalHessian, nonlinear
from exgrad.ownership.structure import follow


class CurvedInput(NamedTuple):
    """The one input in question of a curved node whose Z has a closed form, and keeps the examples apart."""

    slot: int
    link: Link
    stride: int  # its owners
    size: int


def curved_vertices(graph: Graph) -> dict[int, Mask]:
    """With the targets that each is curved in."""
    topology, found = graph.topology, {}
    for vertex, node in enumerate(graph.nodes):
        op = OPS[node.op_type]
        # The modulus and the sign of a complex number are not piecewise linear.
        curvature = nonlinear if op.view is None and graph.has_complex_input(vertex) else op.curvature
        if targets := curvature(node, {slot: topology.reach(link) for slot, link in topology.inputs[vertex]}):
            found[vertex] = targets
    return found


def closed_form_input(capture: Capture, vertex: int, curved: Mask) -> CurvedInput | None:
    """If just one input leads to the targets that the node is ``curved`` in."""
    graph, node = capture.graph, capture.graph.nodes[vertex]
    op, stride = OPS[node.op_type], capture.states.get(Link(vertex, 0))
    inputs = [
        (slot, link) for slot, link in graph.topology.inputs[vertex] if graph.topology.reach(link) & curved
    ]
    if op.local_hessian is None or len(inputs) != 1 or not isinstance(stride, int) or post_hooks(node):
        return None
    if len(graph.topology.outputs[vertex]) > 1:  # as a norm's statistics, in a graph of derivatives
        return None
    ((slot, link),) = inputs
    shape = graph.shape(link)
    if (
        shape != node.shapes[0]
        or not shape
        or 0 in shape
        or graph.dtype(link).is_complex
        or node.dtype().is_complex
    ):
        return None
    if capture.count > 1 and follow(op, node, slot, shape, 0, stride, capture.count) != stride:
        return None
    if op.elementwise and is_hooked(graph, link, capture.targets[0].device):  # the hook would act on Z too
        return None
    return CurvedInput(slot, link, stride, prod(shape))


def local_hessians(
    capture: Capture, seed: Tensor, inputs: Mapping[int, CurvedInput]
) -> dict[int, LocalHessian]:
    """By vertex, from one backward pass."""
    graph, found = capture.graph, {}
    for vertex, (delta, *_) in deltas_at(
        graph, capture.seeded([seed]), Stops(graph.topology, inputs)
    ).items():
        node = graph.nodes[vertex]
        if delta is not None and (local_hessian := OPS[node.op_type].local_hessian):
            found[vertex] = local_hessian(node, inputs[vertex].slot, delta)
    return found


def has_saved_jacobian(capture: Capture) -> bool:
    """Whether each entry of the Jacobian from the graph's one target is a single saved number, or zero or one."""
    graph, topology = capture.graph, capture.graph.topology
    if topology.op_types[0] != LEAF or (capture.count > 1 and capture.states[Link(0, 0)] is not SHARED):
        return False
    products = 0
    for vertex, node in list(enumerate(graph.nodes))[1:]:
        (slot, link), *others = topology.inputs[vertex]
        op = OPS[node.op_type]
        only_moves = op.view is not None and prod(graph.shape(link)) == prod(node.shapes[0])
        if others or not (only_moves or (op.saves_jacobian and op.saves_jacobian(node, slot))):
            return False
        products += not only_moves
    hooked = (is_hooked(graph, link, capture.targets[0].device) for link in topology.downwards)
    return products == 1 and not any(hooked)
