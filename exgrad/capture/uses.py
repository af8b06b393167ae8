"""At the boundary: each example's gradient by a shared input of an owned node."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.boundary import Division, Inputs
from exgrad.capture.reading import Flow, Reading
from exgrad.capture.terms import separate
from exgrad.einsum.expression import Einsum, axis_names
from exgrad.einsum.memory import to_device
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.graph.columns import for_each_column
from exgrad.graph.nodes import CUSTOM, Grads, Node
from exgrad.graph.passes import Seeds, post_hooks
from exgrad.graph.topology import Link
from exgrad.ops.base import OPS, Op, Table, Term, Unowned
from exgrad.ops.elementwise import broadcast
from exgrad.ops.tables import NOBODY, along, collapse
from exgrad.ownership.node_probe import NodeProbe, is_linear
from exgrad.ownership.owners import Owners, as_table, joined, on_device, simplest
from exgrad.ownership.structure import parameter_views

OwnedDeltas: TypeAlias = dict[int, tuple[Tensor, Owners]]  # by output
# A capture on another graph: from roots, their owners, their seeds and targets, to each target's gradients,
# and the positions of those that were slow.
Nested: TypeAlias = Callable[
    [Sequence[Tensor], Sequence[Owners], Sequence[Tensor], Sequence[Tensor]],
    tuple[Sequence[EinsumSum | None], Container[int]],
]
Covered: TypeAlias = dict[int, list[Flow]]  # by slot. One that is absent could not be read


class Unread(NamedTuple):
    """The inputs of a use that no rule covers."""

    vertex: int
    inputs: Inputs
    deltas: OwnedDeltas


class UseReader:
    """Turns the δs at a use into terms for its shared inputs. With ``split``, rows may get gradients from others."""

    def __init__(self, reading: Reading, division: Division, split: bool, nested: Nested) -> None:
        self.reading, self._split, self._nested = reading, split, nested
        self._graph, self._findings = reading.graph, reading.findings
        self._uses, self._owners = division.boundary.uses, division.owners

    def read(self, vertex: int, deltas: Grads) -> tuple[list[Flow], Unread | None]:
        topology, owned = self._graph.topology, self._owned_deltas(vertex, deltas)
        flows = [
            Flow(link, [self._own_rows(link, *owned[link.output])], "own rows", is_final=True)
            for link in topology.outputs[vertex]
            if link in topology.targets_at and link.output in owned
        ]
        inputs = []
        for slot, link in self._uses[vertex] if owned else ():
            if self._graph.dtype(link).is_complex:
                self._findings.leave_to_loop(topology.reach(link), slow.COMPLEX)
            elif self.reading.is_wanted(link):
                inputs.append((slot, link))
        covered = self._cover(vertex, inputs, deltas, owned) if inputs else {}
        flows += chain.from_iterable(covered.values())
        left = [given for given in inputs if given[0] not in covered]
        return flows, Unread(vertex, left, owned) if left else None

    def _cover(self, vertex: int, inputs: Inputs, deltas: Grads, owned: OwnedDeltas) -> Covered:
        node = self._graph.nodes[vertex]
        op = OPS[node.op_type]
        if post_hooks(node):
            return {}
        if op.view is not None:
            return self._read_view(vertex, inputs, owned)
        if op.rule is None and op.unfuse is None:
            return self._read_unsummed(vertex, inputs, owned)
        covered = {}
        for slot, link in inputs if op.rule else ():
            if (flows := self._read_by_rule(op, vertex, slot, link, deltas, owned)) is not None:
                covered[slot] = flows
        if op.unfuse is not None and (left := [given for given in inputs if given[0] not in covered]):
            covered |= self._read_unfused(op, vertex, left, owned)
        return covered

    def _owned_deltas(self, vertex: int, deltas: Grads) -> OwnedDeltas:
        """The δs in which some example has a share."""
        topology, owned = self._graph.topology, {}
        for link in topology.outputs[vertex]:
            delta = deltas[link.output]
            if delta is None or not delta.numel() or delta._is_zerotensor():
                continue
            if isinstance(owners := self._owners[link], Unowned):
                continue
            if delta.is_complex():
                self._findings.leave_to_loop(topology.reach(link), slow.COMPLEX)
            elif self._split and self._has_unclaimed_rows(delta, owners):
                self._findings.leave_to_loop(topology.reach(link), slow.UNCLAIMED_ROWS)
            elif isinstance(owners, int) or owners.max() > NOBODY:
                owned[link.output] = delta, owners
        return owned

    def _has_unclaimed_rows(self, delta: Tensor, owners: Owners) -> bool:
        if isinstance(owners, int) or owners.min() > NOBODY:
            return False
        return bool(torch.where(to_device(owners == NOBODY, delta.device), delta, 0).any())

    def _read_by_rule(
        self, op: Op, vertex: int, slot: int, link: Link, deltas: Grads, owned: OwnedDeltas
    ) -> list[Flow] | None:
        reading, node = self.reading, self._graph.nodes[vertex]
        assert op.rule is not None
        terms = op.rule(reading.use(node, slot, link, deltas, reading.columns))
        if terms is None:
            return None
        only_first = len(owned) == 1 and 0 in owned and op.first_owners is None
        owners = owned[0][1] if only_first else self._row_owners(op, vertex, owned)
        einsums = []
        for term in terms if owners is not None else ():
            assert owners is not None
            einsum, has_rows = separate(term, owners, node.shapes[0], reading.count, len(reading.columns))
            if has_rows and self._mixes_rows(vertex, link):
                return []
            if einsum is not None:
                einsums.append(einsum)
        if len(einsums) < len(terms):  # the owners follow no index of the term: give each example its own δ
            masked = [self._each_example(*owned[at]) if at in owned else None for at in range(len(deltas))]
            if (terms := op.rule(reading.use(node, slot, link, masked, reading.leading))) is None:
                return None
            einsums = [term.einsum for term in terms]
            cost = slow.copies_of_delta(node.name, reading.count)
            self._findings.costs.append((self._graph.topology.reach(link), cost))
        return [Flow(link, einsums, node.name if node.op_type == CUSTOM else op.rule.__name__)]

    def _read_view(self, vertex: int, inputs: Inputs, owned: OwnedDeltas) -> Covered:
        """A view that gives the examples rows of a parameter, as ``torch.cat([token] * n)`` does."""
        covered: Covered = {slot: [] for slot, _ in inputs}
        for output, (delta, owners) in owned.items():
            rows = self._own_rows(Link(vertex, output), delta, owners)
            for slot, link in inputs:
                terms = self.reading.through_view(Link(vertex, output), slot, link, [rows])
                if terms and not self._mixes_rows(vertex, link):
                    covered[slot].append(Flow(link, terms, "own rows"))
        return covered

    def _read_unfused(self, op: Op, vertex: int, inputs: Inputs, owned: OwnedDeltas) -> Covered:
        """Run the node again in primitive operations, and capture those."""
        reading, node = self.reading, self._graph.nodes[vertex]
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
        gradients, slow_ones = self._nested(roots, owners, seeds, weights)
        covered = {}
        for position, ((slot, link), gradient) in enumerate(zip(inputs, gradients, strict=True)):
            covered[slot] = [Flow(link, () if gradient is None else gradient.terms, "unfused recurrence")]
            if position in slow_ones:
                reason = slow.mixed(f"inside {node.name}")
                self._findings.note_slow(self._graph.topology.reach(link), reason)
        return covered

    def _read_unsummed(self, vertex: int, inputs: Inputs, owned: OwnedDeltas) -> Covered:
        """With no rule, call the node. If it leaves the sum over a broadcast input to autograd, its rows have owners.

        That covers ``h[mask] = token``, and in-place work on a view, such as ``h[:, :2] *= scale``.
        """
        reading, node, count = self.reading, self._graph.nodes[vertex], self.reading.count
        if count == 1 or (reading.options.create_graph and not is_linear(node)):
            return {}
        seeds = [(Link(vertex, output), delta) for output, (delta, _) in owned.items()]
        tables = {
            output: as_table(owners, node.shapes[output], count) for output, (_, owners) in owned.items()
        }
        probe = NodeProbe(node, tables, count, seeds[0][1].device)
        found = {slot: probe.owners(slot, self._graph.shape(link)) for slot, link in inputs}
        read = [(slot, link, table) for slot, link in inputs if not isinstance(table := found[slot], Unowned)]

        def run(column: Seeds) -> Grads:
            results = node.backward(node.with_zeros({link.output: delta.clone() for link, delta in column}))
            return tuple([results[slot] for slot, _, _ in read])

        results = () if not read else for_each_column(run, seeds) if reading.columns else run(seeds)
        covered = {}
        for (slot, link, table), result in zip(read, results, strict=True):
            assert result is not None
            shape = tuple(result.shape[len(reading.columns) :])
            use = replace(reading.use(node, slot, link, [result], reading.columns), output_shape=shape)
            einsum, has_rows = separate(broadcast(use)[0], table, shape, count, len(reading.columns))
            if einsum is not None:
                mixes = has_rows and self._mixes_rows(vertex, link)
                covered[slot] = [] if mixes else [Flow(link, [einsum], "own rows")]
        return covered

    def _row_owners(self, op: Op, vertex: int, owned: OwnedDeltas) -> Owners | None:
        """Owners for the first output that hold for all outputs, if there are such."""
        node, count = self._graph.nodes[vertex], self.reading.count
        tables = {at: as_table(owners, node.shapes[at], count) for at, (_, owners) in owned.items()}
        table = (op.first_owners or _owners_of_common_rows)(node, tables)
        return None if table is None else simplest(table, node.shapes[0], count)

    def _mixes_rows(self, vertex: int, link: Link) -> bool:
        """An input with rows for the examples that is shared all the same has mixed them, unless it is a parameter."""
        topology = self._graph.topology
        if link.vertex in parameter_views(topology):
            return False
        self._findings.leave_to_loop(
            topology.reach(link), slow.mixed(f"around {self._graph.nodes[vertex].name}")
        )
        return True

    def _each_example(self, delta: Tensor, owners: Owners) -> Tensor:
        """δ with an axis for the examples, and zeros at the entries that belong to others."""
        columns, count = len(self.reading.columns), self.reading.count
        table = on_device(owners, delta.shape[columns:], count, delta.device)
        examples = torch.arange(count, device=delta.device).view(-1, *[1] * table.ndim)
        return torch.where(table == examples, delta.unsqueeze(columns), 0)

    def _own_rows(self, link: Link, delta: Tensor, owners: Owners) -> Einsum:
        """Each example's gradient by an owned tensor itself is its own rows of δ."""
        reading, shape = self.reading, self._graph.shape(link)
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
