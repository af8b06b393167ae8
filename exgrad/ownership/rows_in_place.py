"""Nodes that mix rows but leave them in place, as attention does, so that owners can be carried by position.

With ``mixing="shares"`` that is the definition of a row's share. Otherwise it holds where a mask keeps the examples
apart, as it does packed documents.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.memory import to_device
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Node
from exgrad.graph.topology import Topology
from exgrad.ops.attention import ATTENTION
from exgrad.ops.base import OPS, NodeInput, Table
from exgrad.ops.tables import NOBODY

_SOFTMAX = "Softmax", "SafeSoftmax"
_TRANSPOSES = "T", "Transpose", "Permute"
_PRODUCTS = {"Bmm": 1, "Baddbmm": 2}  # and the slot of the right factor


def through_self_attention(
    graph: Graph, node_id: int, given: NodeInput, table: Table, read: Callable[[Node, str], Any] | None
) -> Table | None:
    """The owners of the keys or the values, from those of the queries' rows. None for any other input.

    With a way to ``read`` saved tensors, it is None too unless the weights between different owners are zero.
    """
    node = given.node
    if table.ndim < 3 or table.shape[-1] > 1 or (length := table.shape[-2]) == 1:
        return None
    weights: Tensor | None = None
    if node.op_type in ATTENTION and given.slot in (1, 2) and given.output == 0:
        if table.shape[1] > 1 or given.shape[2] != length:
            return None
        masks = [read(node, n) for n in ("attn_mask", "attn_bias") if read and node.saves(n)]
        if masks and (mask := masks[0]) is not None:
            weights = mask - mask.amax(-1, keepdim=True) > torch.finfo(mask.dtype).min / 2
        found = table
    elif given.slot != _PRODUCTS.get(node.op_type):
        return None
    elif (softmax := _softmax_after(graph, node_id)) is not None and given.output_shape[2] == length:
        weights = read(graph.nodes[softmax], "result").reshape(given.output_shape) if read else None
        found = table.swapaxes(1, 2)  # the keys are transposed
    elif node.op_type == "Bmm" and given.shape[1] == length and _takes_softmax(graph.topology, node_id):
        weights = read(node, "self") if read else None
        found = table
    else:
        return None
    return found if read is None or (weights is not None and _keeps_apart(weights, table)) else None


def by_position(given: NodeInput, table: Table, source: Node) -> Table | None:
    """For an input that has the output's rows, or all but some at the end that nobody owns, as padding adds."""
    shape = given.shape
    if len(shape) != table.ndim:
        return None
    if OPS[given.node.op_type].looks_up_rows and source.op_type in _TRANSPOSES and table.ndim > 1:
        table = table.swapaxes(-1, -2)  # each row is compared with every other
    kept = table[tuple(map(slice, shape))]
    fits = all(size in (1, length) for size, length in zip(kept.shape, shape, strict=True))
    return kept if fits and (kept != NOBODY).sum() == (table != NOBODY).sum() else None


def earliest(first: Table, second: Table) -> Table:
    """A row that two examples use is in the place of the first, as a recurrence's state is."""
    both = (first != NOBODY) & (second != NOBODY)
    return np.asarray(np.where(both, np.minimum(first, second), np.maximum(first, second)))


def _keeps_apart(weights: Tensor, table: Table) -> bool:
    queries = to_device(table, weights.device)
    return not (weights.bool() & (queries != queries.mT) & (queries != NOBODY)).any()


def _softmax_after(graph: Graph, node_id: int) -> int | None:
    """The softmax over this node's rows, if they go nowhere else, and are only scaled and masked on the way."""
    topology, shape = graph.topology, graph.nodes[node_id].shapes[0]
    while len(topology.consumers[node_id]) == 1:
        (node_id,) = topology.consumers[node_id]
        node = graph.nodes[node_id]
        if node.shapes[0][-2:] != shape[-2:] or np.prod(node.shapes[0]) != np.prod(shape):
            return None
        if node.op_type in _SOFTMAX:
            return node_id if node.axes("dim", len(node.shapes[0])) == {len(node.shapes[0]) - 1} else None
        if not (OPS[node.op_type].elementwise or OPS[node.op_type].reshapes):
            return None
    return None


def _takes_softmax(topology: Topology, node_id: int) -> bool:
    """Whether this product's left factor is a softmax, after any reshaping, casting and dropout."""
    while (edge := dict(topology.inputs[node_id]).get(0)) is not None:
        node_id = edge.node_id
        op = OPS[topology.op_types[node_id]]
        if not (op.elementwise or op.reshapes or op.view):
            return topology.op_types[node_id] in _SOFTMAX
    return False
