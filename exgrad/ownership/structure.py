"""The first tier of ownership: carry the examples' axis back through the graph, with no backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Node, Shape
from exgrad.graph.topology import Link
from exgrad.ops.base import MIXED, OPS, SHARED, UNKNOWN, NodeInput, Op, Unowned
from exgrad.ownership.owners import Owners, locate

State: TypeAlias = int | Unowned  # a stride, or why there is none


def follow_examples(graph: Graph, roots: Sequence[Owners], count: int, split: bool) -> dict[Link, State]:
    """The state of every tensor that a gradient reaches. With ``split``, batch statistics do not count as mixing."""
    nodes, inputs = graph.nodes, graph.topology.inputs
    states: dict[Link, State] = {}
    for root, owners in zip(graph.topology.roots, roots, strict=True):
        if root is not None:
            state = owners if isinstance(owners, int) else UNKNOWN
            states[root] = state if states.get(root, state) == state else UNKNOWN
    for start in graph.topology.downwards:
        (vertex, output), state = start, states[start]
        node = nodes[vertex]
        op = OPS[node.op_type]
        for slot, link in inputs[vertex]:
            found = state
            if op.pools_batch and slot == 0 and count > 1 and not split and _mixes(op, node, state, count):
                found = MIXED
            elif type(state) is int and not op.reshapes and count > 1:
                found = follow(op, node, slot, nodes[link.vertex].shapes[link.output], output, state, count)
            if (earlier := states.setdefault(link, found)) != found:
                states[link] = MIXED if MIXED in (earlier, found) else UNKNOWN
    return states


def follow(op: Op, node: Node, slot: int, shape: Shape, output: int, stride: int, count: int) -> State:
    """The state of the input at this slot, which has this shape, from the stride of an output."""
    output_shape = node.shapes[output]
    if op.elementwise and shape == output_shape:
        return stride
    place = locate(stride, output_shape, count)
    if op.axis_map is None or place is None or 0 in shape:
        return UNKNOWN
    axis = op.axis_map(NodeInput(node, slot, shape, output, output_shape), place[0])
    if not isinstance(axis, int):
        return axis
    return place[1] * prod(shape[axis + 1 :]) if shape[axis] == output_shape[place[0]] else UNKNOWN


def _mixes(op: Op, node: Node, state: State, count: int) -> bool:
    assert op.pools_batch is not None
    if isinstance(state, Unowned):
        return state is not SHARED and op.pools_batch(node, None)
    place = locate(state, node.shapes[0], count)
    return place is not None and op.pools_batch(node, place[0])
