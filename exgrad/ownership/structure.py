"""Carries the owners back through the graph from its roots, with no backward pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial, reduce
from math import prod
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch

from exgrad.graph.checkpoints import may_be_checkpointed
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF, Node, SavedTensors, Shape
from exgrad.graph.topology import Edge, Topology
from exgrad.ops.base import MIXED, OPS, SHARED, UNKNOWN, NodeInput, Op, Table, Unowned
from exgrad.ops.tables import NOBODY, collapse, reshaped, summed_to
from exgrad.ownership.node_probe import NodeProbe, is_linear
from exgrad.ownership.owners import Owners, as_table, joined, locate, simplest
from exgrad.ownership.rows_in_place import by_position, earliest, through_self_attention

State: TypeAlias = Owners | Unowned
Mixing: TypeAlias = Literal["exact", "split", "shares"]


class NotGathered(Exception):
    """A sharded model's owners depend on tensors that can be had only while a backward pass is at their node."""


class Ownership:
    """``states`` gets the owners of every tensor that a gradient reaches, or why there are none.

    With ``"split"``, batch statistics do not count as mixing, and with ``"shares"`` no node does that leaves its rows
    in place. With ``at_this_point``, what holds for the derivative at this one point will do, and so any node may be
    probed, and not only a linear one. ``roots`` has the owners of those roots that lead to a target.
    """

    def __init__(
        self,
        graph: Graph,
        roots: Sequence[Owners],
        count: int,
        mixing: Mixing,
        at_this_point: bool,
        device: torch.device,
    ) -> None:
        self.graph, self.count, self._at_this_point = graph, count, at_this_point
        self.split, self._by_shares = mixing != "exact", mixing == "shares"
        self.device, self._saved = device, SavedTensors()
        self._parameters = parameter_views(graph.topology)
        self._probe: tuple[Edge, NodeProbe] | None = None  # the latest, which serves all of its node's inputs
        self._unsimplified: set[Edge] = set()
        self.states: dict[Edge, State] = {}
        self.obstacles: dict[int, None] = {}  # the nodes at which the owners became unknown, in order
        self.roots = roots
        for root, owners in zip(filter(None, graph.topology.roots), roots, strict=True):
            self._join(root, 1 if count == 1 else owners, root.node_id)
        self._is_in_pass = False
        self._left = dict.fromkeys(graph.topology.downwards)

    def carry_through(self, node_id: int) -> None:
        """Ahead of ``finish``, as a backward pass reaches the node."""
        edges = [edge for edge in self.graph.topology.outputs[node_id] if edge in self._left]
        self._is_in_pass = True
        self._walk(edges)
        self._saved.forget()
        for edge in edges:
            del self._left[edge]

    def finish(self) -> Self:
        self._walk(self._left)
        for edge in list(self._unsimplified):
            self._simplify(edge)
        del self._saved, self._probe  # they hold activations
        return self

    def _walk(self, edges: Iterable[Edge]) -> None:
        for start in edges:
            if start in self._unsimplified:
                self._simplify(start)
            for slot, edge in self.graph.topology.inputs[start.node_id]:
                found = self._passed_on(start, slot, edge)
                if self.states.setdefault(edge, found) is not found:
                    self._join(edge, found, start.node_id)

    def _passed_on(self, start: Edge, slot: int, edge: Edge) -> State:
        """The state of the input at this slot, as far as the output ``start`` tells."""
        node, state, count = self.graph.nodes[start.node_id], self.states[start], self.count
        op = OPS[node.op_type]
        if op.pools_batch and slot == 0 and count > 1 and not self.split:
            state = _beside_batch_statistics(op, node, state, count)
        if isinstance(state, np.ndarray):
            return self._through_node(start, slot, edge, state)
        if type(state) is not int or op.reshapes or count == 1:
            return state
        found = follow(op, node, slot, self.graph.shape(edge), start.output, state, count)
        if type(found) is int or edge.node_id in self._parameters:
            return found
        if found is SHARED and not (op.looks_up_rows and data_rows(self.graph, edge)):
            return SHARED
        # The stride did not get through. A table may.
        return self._through_node(start, slot, edge, as_table(state, self.graph.shape(start), count), found)

    def _through_node(
        self, start: Edge, slot: int, edge: Edge, table: Table, otherwise: State = UNKNOWN
    ) -> State:
        """By what is known of the operation, or else by probing the node."""
        node, shape = self.graph.nodes[start.node_id], self.graph.shape(edge)
        op, given = OPS[node.op_type], NodeInput(node, slot, shape, start.output, node.shapes[start.output])
        if edge.node_id in self._parameters:  # rules take it from here
            return UNKNOWN
        if op.elementwise and shape == given.output_shape:
            return table
        if 0 in shape or 0 in given.output_shape or table.max() == NOBODY:
            return np.full([1] * len(shape), NOBODY)
        read = partial(self._read, node)
        if self._by_shares or self._at_this_point:
            reader = None if self._by_shares else self._read
            if (kept := through_self_attention(self.graph, start.node_id, given, table, reader)) is not None:
                return kept
        found: Table | Unowned = reshaped(table, given.output_shape, shape) if op.reshapes else UNKNOWN
        if op.owner_map and (shape or op.view):
            found = op.owner_map(given, table, read)
        found = _axis_by_axis(op, given, table) if found is UNKNOWN else found
        has_places = isinstance(found, Unowned) and self._has_places(edge)
        kept = by_position(given, table, self.graph.nodes[edge.node_id]) if has_places else None
        if found is SHARED and kept is None and self._is_cheap_to_share(edge):
            return SHARED
        if isinstance(found, Unowned) and (self._at_this_point or is_linear(node)):
            found = self._probed(start, table, slot, shape)
        if isinstance(found, Unowned) and kept is not None:
            found = kept
        if found is SHARED and self._is_cheap_to_share(edge):
            return SHARED
        # Where gradients happen to be zero, the whole graph's probe may yet find owners.
        if isinstance(found, Unowned):
            if otherwise is UNKNOWN:
                self.obstacles[start.node_id] = None
            return otherwise
        if found.shape != table.shape or op.owner_map:
            self._unsimplified.add(edge)
        return np.asarray(found)  # NumPy makes a number of a scalar's table

    def _probed(self, start: Edge, table: Table, slot: int, shape: Shape) -> Table | Unowned:
        if self._probe is None or self._probe[0] != start:
            node = self.graph.nodes[start.node_id]
            self._require_gathered(bool(node.packed()))
            self._probe = start, NodeProbe(node, {start.output: table}, self.count, self.device)
        found = self._probe[1].owners(slot, shape)
        return found if isinstance(found, Unowned) else summed_to(found, shape)

    def _read(self, node: Node, name: str) -> Any:
        self._require_gathered(any(map(may_be_checkpointed, node.packed(name))))
        return self._saved.read(node, name)

    def _require_gathered(self, may_need_weights: bool) -> None:
        if may_need_weights and self.graph.is_sharded and not self._is_in_pass:
            raise NotGathered

    def _join(self, edge: Edge, state: State, user: int) -> None:
        """With what its other users have passed on."""
        earlier = self.states.setdefault(edge, state)
        if earlier is not state and not (type(earlier) is type(state) is int and earlier == state):
            found = _both(earlier, state, self.graph.shape(edge), self.count)
            if isinstance(found, Unowned) and self._has_places(edge):
                tables = [
                    as_table(one, self.graph.shape(edge), self.count)
                    for one in (earlier, state)
                    if not isinstance(one, Unowned)
                ]
                found = reduce(earliest, tables) if tables else found
            self.states[edge] = found
            if found is UNKNOWN and earlier is not UNKNOWN and state is not UNKNOWN:
                self.obstacles[user] = None
        if isinstance(self.states[edge], np.ndarray):
            self._unsimplified.add(edge)

    def _simplify(self, edge: Edge) -> None:
        """Once all its users have had their say."""
        self._unsimplified.remove(edge)
        if isinstance(table := self.states[edge], np.ndarray):
            self.states[edge] = simplest(table, self.graph.shape(edge), self.count)

    def _has_places(self, edge: Edge) -> bool:
        """Whether shares go by the rows of this tensor, which they do for an activation."""
        return self._by_shares and edge.node_id not in self._parameters and bool(data_rows(self.graph, edge))

    def _is_cheap_to_share(self, edge: Edge) -> bool:
        """Whether carrying each example's gradient down from here beats probing the whole graph for owners."""
        if not data_rows(self.graph, edge):
            return True
        topology = self.graph.topology
        below = [
            self.graph.shape(at) for at in topology.edges_below([edge]) if at.node_id not in self._parameters
        ]
        return self.count * sum(map(prod, below)) <= self._entries

    @cached_property
    def _entries(self) -> int:
        return self.graph.entries()


def follow(
    op: Op, node: Node, slot: int, shape: Shape, output: int, stride: int, count: int
) -> int | Unowned:
    """The stride of the input at this slot, which has this shape, from the stride of an output."""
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


def _axis_by_axis(op: Op, given: NodeInput, table: Table) -> Table | Unowned:
    """An axis of the table that does not lead to one of the input must not hold two examples."""
    sizes, arrivals = [1] * len(given.shape), []
    for axis, size in enumerate(table.shape):
        if size == 1:
            continue
        found = op.axis_map(given, axis) if op.axis_map else UNKNOWN
        if isinstance(found, int) and given.shape[found] == size and sizes[found] == 1:
            sizes[found] = size
            arrivals.append(found)
        elif (collapsed := collapse(table, axis)) is not None:
            table = collapsed
        else:
            return SHARED if found is SHARED else UNKNOWN
    return table.squeeze().transpose(sorted(range(len(arrivals)), key=arrivals.__getitem__)).reshape(sizes)


def _both(first: State, second: State, shape: Shape, count: int) -> State:
    """The state of a tensor with two users."""
    for one, other in (first, second), (second, first):
        if other is MIXED or (isinstance(one, np.ndarray) and one.max() == NOBODY):
            return other
    if isinstance(first, Unowned) or isinstance(second, Unowned):
        return UNKNOWN
    table = joined(as_table(first, shape, count), as_table(second, shape, count))
    if table is None:  # if two examples each use all of it, the model was called on one after the other
        return (
            SHARED
            if all(isinstance(one, np.ndarray) and one.size == 1 for one in (first, second))
            else UNKNOWN
        )
    return next((one for one in (first, second) if isinstance(one, int)), table)


def _beside_batch_statistics(op: Op, node: Node, state: State, count: int) -> State:
    """The output's state, or MIXED if the statistics are taken across examples."""
    assert op.pools_batch is not None
    if isinstance(state, Unowned):
        return MIXED if state is not SHARED and op.pools_batch(node, None) else state
    if isinstance(state, int) and (place := locate(state, node.shapes[0], count)):
        return MIXED if op.pools_batch(node, place[0]) else state
    table = as_table(state, node.shapes[0], count)
    found = collapse(table, tuple([axis for axis in range(table.ndim) if op.pools_batch(node, axis)]))
    return MIXED if found is None else found


@lru_cache(maxsize=256)
def parameter_views(topology: Topology) -> frozenset[int]:
    """The leaves, and the views of nothing but leaves."""
    found: set[int] = set()
    for node_id, (op_type, inputs) in enumerate(zip(topology.op_types, topology.inputs, strict=True)):
        if op_type == LEAF or (
            inputs and OPS[op_type].view and all(edge.node_id in found for _, edge in inputs)
        ):
            found.add(node_id)
    return frozenset(found)


def data_rows(graph: Graph, edge: Edge) -> list[int]:
    """How many rows each first layer below a tensor has: each one that takes data, and not another's output."""
    topology, rows = graph.topology, []
    for node_id, _ in topology.edges_below([edge]):
        data_slot = OPS[topology.op_types[node_id]].data_slot
        if (
            data_slot is not None
            and topology.below[node_id]
            and data_slot not in dict(topology.inputs[node_id])
        ):
            rows.append((graph.nodes[node_id].shapes[0] or (1,))[0])
    return rows
