"""The first tier of ownership: carry the examples' axis back through the graph, with no backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TypeAlias

from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Node
from exgrad.graph.topology import Link, Topology
from exgrad.ops.base import MIXED, SHARED, UNKNOWN, NodeInput, Op, Unowned, op_of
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
    for output in _from_the_roots_down(graph.topology):
        node, state = nodes[output.vertex], states[output]
        op = op_of(node.op_type)
        for slot, link in inputs[output.vertex]:
            found = state
            if op.pools_batch and slot == 0 and count > 1 and not split and _mixes(op, node, state, count):
                found = MIXED
            elif type(state) is int and not op.reshapes and count > 1:
                shape = nodes[link.vertex].shapes[link.output]
                found = follow(
                    op, NodeInput(node, slot, shape, output.output, node.shapes[output.output]), state, count
                )
            earlier = states.setdefault(link, found)
            if earlier != found:
                states[link] = MIXED if MIXED in (earlier, found) else UNKNOWN
    return states


def follow(op: Op, given: NodeInput, stride: int, count: int) -> State:
    """The state of one input, from the stride of an output."""
    if op.elementwise and given.shape == given.output_shape:
        return stride
    place = locate(stride, given.output_shape, count)
    if op.axis_map is None or place is None or 0 in given.shape:
        return UNKNOWN
    axis = op.axis_map(given, place[0])
    if isinstance(axis, Unowned):
        return axis
    return (
        place[1] * prod(given.shape[axis + 1 :])
        if given.shape[axis] == given.output_shape[place[0]]
        else UNKNOWN
    )


def _mixes(op: Op, node: Node, state: State, count: int) -> bool:
    assert op.pools_batch is not None
    if isinstance(state, Unowned):
        return state is not SHARED and op.pools_batch(node, None)
    place = locate(state, node.shapes[0], count)
    return place is not None and op.pools_batch(node, place[0])


@lru_cache(maxsize=256)
def _from_the_roots_down(topology: Topology) -> list[Link]:
    return [link for link in reversed(topology.links) if topology.below[link.vertex]]
