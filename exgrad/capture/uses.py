"""At the boundary: each example's gradient by a shared input of an owned node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.boundary import Inputs
from exgrad.capture.reading import Captured, Flow, Reading
from exgrad.capture.terms import separate
from exgrad.einsum.expression import Einsum, axis_names
from exgrad.einsum.memory import to_device
from exgrad.errors import ExgradError
from exgrad.graph.columns import for_each_column
from exgrad.graph.nodes import CUSTOM, Grads, Node
from exgrad.graph.passes import Seeds, post_hooks
from exgrad.graph.topology import Edge
from exgrad.ops.base import OPS, Op, Table, Term, Unowned
from exgrad.ops.elementwise import broadcast
from exgrad.ops.tables import NOBODY, along, collapse
from exgrad.ownership.node_probe import NodeProbe, is_linear
from exgrad.ownership.owners import Owners, as_table, joined, on_device, simplest
from exgrad.ownership.structure import parameter_views

OwnedDeltas: TypeAlias = dict[int, tuple[Tensor, Owners]]  # by output
# A capture on another graph: from its roots, their owners, their seeds and its targets.
Nested: TypeAlias = Callable[
    [Sequence[Tensor], Sequence[Owners], Sequence[Tensor], Sequence[Tensor]], Captured
]
Covered: TypeAlias = dict[int, list[Flow]]  # by slot. One that is absent could not be read


class Unread(NamedTuple):
    """The inputs of a use that no rule covers."""

    node_id: int
    inputs: Inputs
    deltas: OwnedDeltas


class UseReader:
    """Turns the δs at a use into terms for its shared inputs."""

    def __init__(self, reading: Reading, nested: Nested) -> None:
        self.reading, self._nested = reading, nested
        self._graph, self._findings, self._division = reading.graph, reading.findings, reading.division

    def read(self, node_id: int, deltas: Grads) -> tuple[list[Flow], Unread | None]:
        topology, owned = self._graph.topology, self._owned_deltas(node_id, deltas)
        flows = [
            Flow(edge, [self._own_rows(edge, *owned[edge.output])], "own rows", is_final=True)
            for edge in topology.outputs[node_id]
            if edge in topology.targets_at and edge.output in owned
        ]
        inputs = []
        for slot, edge in self._division.boundary.uses[node_id] if owned else ():
            if self._graph.dtype(edge).is_complex:
                self._findings.leave_to_loop(topology.reach(edge), slow.COMPLEX)
            elif self.reading.is_wanted(edge):
                inputs.append((slot, edge))
        covered = self._cover(node_id, inputs, deltas, owned) if inputs else {}
        flows += chain.from_iterable(covered.values())
        left = [given for given in inputs if given[0] not in covered]
        return flows, Unread(node_id, left, owned) if left else None

    def _cover(self, node_id: int, inputs: Inputs, deltas: Grads, owned: OwnedDeltas) -> Covered:
        node = self._graph.nodes[node_id]
        op = OPS[node.op_type]
        if post_hooks(node):
            return {}
        if op.view is not None:
            return self._read_view(node_id, inputs, owned)
        if op.rule is None and op.unfuse is None:
            return self._read_unsummed(node_id, inputs, owned)
        covered = {}
        for slot, edge in inputs if op.rule else ():
            if (flows := self._read_by_rule(op, node_id, slot, edge, deltas, owned)) is not None:
                covered[slot] = flows
        if op.unfuse is not None and (left := [given for given in inputs if given[0] not in covered]):
            covered |= self._read_unfused(op, node_id, left, owned)
        return covered

    def _owned_deltas(self, node_id: int, deltas: Grads) -> OwnedDeltas:
        """The δs in which some example has a share."""
        topology, owned = self._graph.topology, {}
        for edge in topology.outputs[node_id]:
            delta = deltas[edge.output]
            if delta is None or not delta.numel() or delta._is_zerotensor():
                continue
            if isinstance(owners := self._division.owners[edge], Unowned):
                continue
            if delta.is_complex():
                self._findings.leave_to_loop(topology.reach(edge), slow.COMPLEX)
            elif self._division.ownership.split and self._has_unclaimed_rows(delta, owners):
                self._findings.leave_to_loop(topology.reach(edge), slow.UNCLAIMED_ROWS)
            elif isinstance(owners, int) or owners.max() > NOBODY:
                owned[edge.output] = delta, owners
        return owned

    def _has_unclaimed_rows(self, delta: Tensor, owners: Owners) -> bool:
        if isinstance(owners, int) or owners.min() > NOBODY:
            return False
        return bool(torch.where(to_device(owners == NOBODY, delta.device), delta, 0).any())

    def _read_by_rule(
        self, op: Op, node_id: int, slot: int, edge: Edge, deltas: Grads, owned: OwnedDeltas
    ) -> list[Flow] | None:
        reading, node = self.reading, self._graph.nodes[node_id]
        assert op.rule is not None
        terms = op.rule(reading.use(node, slot, edge, deltas, reading.columns))
        if terms is None:
            return None
        only_first = len(owned) == 1 and 0 in owned and op.first_owners is None
        owners = owned[0][1] if only_first else self._row_owners(op, node_id, owned)
        einsums = []
        for term in terms if owners is not None else ():
            assert owners is not None
            einsum, has_rows = separate(term, owners, node.shapes[0], reading.count, len(reading.columns))
            if has_rows and self._mixes_rows(node_id, edge):
                return []
            if einsum is not None:
                einsums.append(einsum)
        if len(einsums) < len(terms):  # the owners follow no index of the term: give each example its own δ
            masked = [self._each_example(*owned[at]) if at in owned else None for at in range(len(deltas))]
            if (terms := op.rule(reading.use(node, slot, edge, masked, reading.leading))) is None:
                return None
            einsums = [term.einsum for term in terms]
            cost = slow.copies_of_delta(node.name, reading.count)
            self._findings.costs.append((self._graph.topology.reach(edge), cost))
        return [Flow(edge, einsums, node.name if node.op_type == CUSTOM else op.rule.__name__)]

    def _read_view(self, node_id: int, inputs: Inputs, owned: OwnedDeltas) -> Covered:
        """A view that gives the examples rows of a parameter, as ``torch.cat([token] * n)`` does."""
        covered: Covered = {slot: [] for slot, _ in inputs}
        for output, (delta, owners) in owned.items():
            rows = self._own_rows(Edge(node_id, output), delta, owners)
            for slot, edge in inputs:
                terms = self.reading.through_view(Edge(node_id, output), slot, edge, [rows])
                if terms and not self._mixes_rows(node_id, edge):
                    covered[slot].append(Flow(edge, terms, "own rows"))
        return covered

    def _read_unfused(self, op: Op, node_id: int, inputs: Inputs, owned: OwnedDeltas) -> Covered:
        """Run the node again in primitive operations, and capture those."""
        reading, node = self.reading, self._graph.nodes[node_id]
        assert op.unfuse is not None
        try:
            unfused = op.unfuse(node, partial(reading.saved_tensors.read, node))
        except ExgradError:
            return {}
        if unfused is None or not all(slot in unfused.weights for slot, _ in inputs):
            return {}
        with torch.enable_grad():
            fresh = (lambda tensor: tensor.view_as(tensor)) if reading.options.create_graph else Tensor.detach
            arguments = [None if tensor is None else fresh(tensor) for tensor in unfused.inputs]
            weights = [
                tensor.requires_grad_() for slot, _ in inputs if (tensor := arguments[slot]) is not None
            ]
            outputs = unfused.forward(*arguments)
        seeds, owners = zip(*owned.values(), strict=True)
        roots = [root for output in owned if (root := outputs[output]) is not None]
        gradients, findings = self._nested(roots, owners, seeds, weights)
        covered = {}
        for position, ((slot, edge), gradient) in enumerate(zip(inputs, gradients, strict=True)):
            covered[slot] = [Flow(edge, () if gradient is None else gradient.terms, "unfused recurrence")]
            if position in findings.slow:
                reason = slow.mixed(f"inside {node.name}")
                self._findings.note_slow(self._graph.topology.reach(edge), reason)
        return covered

    def _read_unsummed(self, node_id: int, inputs: Inputs, owned: OwnedDeltas) -> Covered:
        """With no rule, call the node. If it leaves the sum over a broadcast input to autograd, its rows have owners.

        That covers ``h[mask] = token``, and in-place work on a view, such as ``h[:, :2] *= scale``.
        """
        reading, node, count = self.reading, self._graph.nodes[node_id], self.reading.count
        if count == 1 or (reading.options.create_graph and not is_linear(node)):
            return {}
        seeds = [(Edge(node_id, output), delta) for output, (delta, _) in owned.items()]
        tables = {
            output: as_table(owners, node.shapes[output], count) for output, (_, owners) in owned.items()
        }
        probe = NodeProbe(node, tables, count, seeds[0][1].device)
        found = {slot: probe.owners(slot, self._graph.shape(edge)) for slot, edge in inputs}
        read = [(slot, edge, table) for slot, edge in inputs if not isinstance(table := found[slot], Unowned)]

        def run(column: Seeds) -> Grads:
            results = node.backward(node.with_zeros({edge.output: delta.clone() for edge, delta in column}))
            return tuple([results[slot] for slot, _, _ in read])

        results = () if not read else for_each_column(run, seeds) if reading.columns else run(seeds)
        covered = {}
        for (slot, edge, table), result in zip(read, results, strict=True):
            assert result is not None
            shape = tuple(result.shape[len(reading.columns) :])
            use = replace(reading.use(node, slot, edge, [result], reading.columns), output_shape=shape)
            einsum, has_rows = separate(broadcast(use)[0], table, shape, count, len(reading.columns))
            if einsum is not None:
                mixes = has_rows and self._mixes_rows(node_id, edge)
                covered[slot] = [] if mixes else [Flow(edge, [einsum], "own rows")]
        return covered

    def _row_owners(self, op: Op, node_id: int, owned: OwnedDeltas) -> Owners | None:
        """Owners for the first output that hold for all outputs, if there are such."""
        node, count = self._graph.nodes[node_id], self.reading.count
        tables = {at: as_table(owners, node.shapes[at], count) for at, (_, owners) in owned.items()}
        table = (op.first_owners or _owners_of_common_rows)(node, tables)
        return None if table is None else simplest(table, node.shapes[0], count)

    def _mixes_rows(self, node_id: int, edge: Edge) -> bool:
        """An input with rows for the examples that is shared all the same has mixed them, unless it is a parameter."""
        topology = self._graph.topology
        if edge.node_id in parameter_views(topology):
            return False
        self._findings.leave_to_loop(
            topology.reach(edge), slow.mixed(f"around {self._graph.nodes[node_id].name}")
        )
        return True

    def _each_example(self, delta: Tensor, owners: Owners) -> Tensor:
        """δ with an axis for the examples, and zeros at the entries that belong to others."""
        columns, count = len(self.reading.columns), self.reading.count
        table = on_device(owners, delta.shape[columns:], count, delta.device)
        examples = torch.arange(count, device=delta.device).view(-1, *[1] * table.ndim)
        return torch.where(table == examples, delta.unsqueeze(columns), 0)

    def _own_rows(self, edge: Edge, delta: Tensor, owners: Owners) -> Einsum:
        """Each example's gradient by an owned tensor itself is its own rows of δ."""
        reading, shape = self.reading, self._graph.shape(edge)
        rows = axis_names(len(shape))
        term = Term(Einsum.stored(delta, reading.columns + rows), rows, shape)
        einsum, _ = separate(term, owners, shape, reading.count, len(reading.columns))
        return einsum or Einsum.stored(self._each_example(delta, owners), reading.leading + rows)


def _owners_of_common_rows(node: Node, tables: Mapping[int, Table]) -> Table | None:
    """If all outputs have the same rows, with one owner each."""
    shapes, rows = node.shapes, np.full(1, NOBODY)
    for at, table in tables.items():
        if not shapes[0] or shapes[at][:1] != shapes[0][:1]:
            return None
        own = collapse(table, tuple(range(1, table.ndim)))
        if own is None or (both := joined(rows, own.reshape(-1))) is None:
            return None
        rows = both
    return along(rows, 0, len(shapes[0]))
