"""At the boundary: each example's gradient by a shared input of an owned node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.boundary import Division, Inputs
from exgrad.capture.collector import Captured, TermCollector
from exgrad.capture.terms import separate
from exgrad.einsum.expression import Einsum, axis_names
from exgrad.einsum.memory import to_device
from exgrad.errors import ExgradError
from exgrad.graph.columns import for_each_column
from exgrad.graph.nodes import CUSTOM, Grads, Node
from exgrad.graph.passes import Seeds, post_hooks
from exgrad.graph.releases import recomputing_once
from exgrad.graph.topology import Link
from exgrad.ops.base import OPS, Op, Table, Term, Unowned
from exgrad.ops.elementwise import broadcast
from exgrad.ops.tables import NOBODY, along, collapse
from exgrad.ownership.node_probe import NodeProbe, is_linear
from exgrad.ownership.owners import Owners, as_table, joined, on_device, simplest
from exgrad.ownership.structure import parameter_views

OwnedDeltas: TypeAlias = dict[int, tuple[Tensor, Owners]]  # by output
# A capture on another graph: from roots, their owners, their seeds and targets, to each target's gradients.
Nested: TypeAlias = Callable[
    [Sequence[Tensor], Sequence[Owners], Sequence[Tensor], Sequence[Tensor]], Captured
]


class UseReader:
    """Takes the δs of one pass, and adds the terms of each use of a parameter to the collector."""

    def __init__(self, collector: TermCollector, division: Division, nested: Nested) -> None:
        self.collector, self._graph, self._nested = collector, collector.graph, nested
        self._uses, self._owners = division.boundary.uses, division.owners
        self.waiting: list[tuple[int, Grads]] = []
        self.unread: list[tuple[int, Inputs, OwnedDeltas]] = []  # what no rule covers

    def receive(self, vertex: int, deltas: Grads) -> None:
        """During the pass."""
        link = Link(vertex, 0)
        early = OPS[self._graph.nodes[vertex].op_type].early and type(self._owners.get(link)) is int
        if not early or link in self._graph.topology.targets_at:
            self.waiting.append((vertex, deltas))
        elif self._read(vertex, deltas):
            return
        self.collector.borrow(deltas)

    def finish(self) -> None:
        while self.waiting:
            self._read(*self.waiting.pop())

    def _read(self, vertex: int, deltas: Grads) -> bool:
        """Whether every input was covered."""
        collector, node = self.collector, self._graph.nodes[vertex]
        owned = self._owned_deltas(vertex, deltas)
        inputs = []
        for slot, link in self._uses[vertex] if owned else ():
            if self._graph.dtype(link).is_complex:
                collector.leave_to_loop(collector.topology.reach(link), slow.COMPLEX)
            elif collector.is_wanted(link):
                inputs.append((slot, link))
        if inputs and not post_hooks(node):
            op = OPS[node.op_type]
            if op.view is not None:
                inputs = self._read_view(vertex, inputs, owned)
            elif op.rule is not None:
                inputs = [
                    given for given in inputs if not self._read_by_rule(op, vertex, *given, deltas, owned)
                ]
            elif op.unfuse is None:
                inputs = self._read_unsummed(vertex, inputs, owned)
            if inputs and op.unfuse is not None:
                inputs = self._read_unfused(op, vertex, inputs, owned)
        if inputs:
            self.unread.append((vertex, inputs, owned))
        return not inputs

    def _owned_deltas(self, vertex: int, deltas: Grads) -> OwnedDeltas:
        """The δs in which some example has a share. An output that is a target gets its gradients here."""
        collector, owned = self.collector, {}
        for link in collector.topology.outputs[vertex]:
            delta = deltas[link.output]
            if delta is None or not delta.numel() or delta._is_zerotensor():
                continue
            if isinstance(owners := self._owners[link], Unowned):
                continue
            if delta.is_complex():
                collector.leave_to_loop(collector.topology.reach(link), slow.COMPLEX)
            elif collector.split and self._has_unclaimed_rows(delta, owners):
                collector.leave_to_loop(collector.topology.reach(link), slow.UNCLAIMED_ROWS)
            elif isinstance(owners, int) or owners.max() > NOBODY:
                owned[link.output] = delta, owners
                if targets := collector.topology.targets_at.get(link):
                    collector.deliver(targets, [self._own_rows(link, delta, owners)])
                    collector.rules.append((targets, "own rows"))
        return owned

    def _has_unclaimed_rows(self, delta: Tensor, owners: Owners) -> bool:
        if isinstance(owners, int) or owners.min() > NOBODY:
            return False
        return bool(torch.where(to_device(owners == NOBODY, delta.device), delta, 0).any())

    def _read_by_rule(
        self, op: Op, vertex: int, slot: int, link: Link, deltas: Grads, owned: OwnedDeltas
    ) -> bool:
        collector, node = self.collector, self._graph.nodes[vertex]
        assert op.rule is not None
        name = node.name if node.op_type == CUSTOM else op.rule.__name__
        terms = op.rule(collector.use(node, slot, link, deltas, collector.columns))
        if terms is None:
            return False
        only_first = len(owned) == 1 and 0 in owned and op.first_owners is None
        owners = owned[0][1] if only_first else self._row_owners(op, vertex, owned)
        einsums = []
        for term in terms if owners is not None else ():
            assert owners is not None
            einsum, has_rows = separate(term, owners, node.shapes[0], collector.count, len(collector.columns))
            if has_rows and self._mixes_rows(vertex, link):
                return True
            if einsum is not None:
                einsums.append(einsum)
        if len(einsums) < len(terms):  # the owners follow no index of the term: give each example its own δ
            masked = [self._each_example(*owned[at]) if at in owned else None for at in range(len(deltas))]
            if (terms := op.rule(collector.use(node, slot, link, masked, collector.leading))) is None:
                return False
            einsums = [term.einsum for term in terms]
            collector.costs.append(
                (collector.topology.reach(link), slow.copies_of_delta(node.name, collector.count))
            )
        collector.add(link, einsums, name)
        return True

    def _read_view(self, vertex: int, inputs: Inputs, owned: OwnedDeltas) -> Inputs:
        """A view that gives the examples rows of a parameter, as ``torch.cat([token] * n)`` does."""
        collector = self.collector
        for output, (delta, owners) in owned.items():
            rows = self._own_rows(Link(vertex, output), delta, owners)
            for slot, link in inputs:
                terms = collector.through_view(Link(vertex, output), slot, link, [rows])
                if terms and not self._mixes_rows(vertex, link):
                    collector.add(link, terms, "own rows")
        return []

    def _read_unfused(self, op: Op, vertex: int, inputs: Inputs, owned: OwnedDeltas) -> Inputs:
        """Run the node again in primitive operations, and capture those."""
        collector, node = self.collector, self._graph.nodes[vertex]
        assert op.unfuse is not None
        try:
            unfused = op.unfuse(node, partial(collector.saved_tensors.read, node))
        except ExgradError:
            return inputs
        if unfused is None or not all(slot in unfused.weights for slot, _ in inputs):
            return inputs
        with torch.enable_grad():
            fresh = (
                (lambda tensor: tensor.view_as(tensor)) if collector.options.create_graph else Tensor.detach
            )
            arguments = [None if tensor is None else fresh(tensor) for tensor in unfused.inputs]
            weights = [
                tensor.requires_grad_() for slot, _ in inputs if (tensor := arguments[slot]) is not None
            ]
            outputs = unfused.forward(*arguments)
        seeds, owners = zip(*owned.values(), strict=True)
        roots = [root for output in owned if (root := outputs[output]) is not None]
        gradients, _, slow_ones, _ = self._nested(roots, owners, seeds, weights)
        for position, ((_, link), gradient) in enumerate(zip(inputs, gradients, strict=True)):
            collector.add(link, () if gradient is None else gradient.terms, "unfused recurrence")
            if position in slow_ones:
                collector.note_slow(collector.topology.reach(link), slow.mixed(f"inside {node.name}"))
        return []

    def _read_unsummed(self, vertex: int, inputs: Inputs, owned: OwnedDeltas) -> Inputs:
        """With no rule, call the node. If it leaves the sum over a broadcast input to autograd, its rows have owners.

        That covers ``h[mask] = token``, and in-place work on a view, such as ``h[:, :2] *= scale``.
        """
        collector, node, count = self.collector, self._graph.nodes[vertex], self.collector.count
        if count == 1 or (collector.options.create_graph and not is_linear(node)):
            return inputs
        seeds = [(Link(vertex, output), delta) for output, (delta, _) in owned.items()]
        tables = {
            output: as_table(owners, node.shapes[output], count) for output, (_, owners) in owned.items()
        }
        probe = NodeProbe(node, tables, count, seeds[0][1].device)
        found = {slot: probe.owners(slot, self._graph.shape(link)) for slot, link in inputs}
        read = [(slot, link, table) for slot, link in inputs if not isinstance(table := found[slot], Unowned)]

        def run(column: Seeds) -> Grads:
            with recomputing_once():
                results = node.backward(
                    node.with_zeros({link.output: delta.clone() for link, delta in column})
                )
            return tuple([results[slot] for slot, _, _ in read])

        results = () if not read else for_each_column(run, seeds) if collector.columns else run(seeds)
        for (slot, link, table), result in zip(read, results, strict=True):
            assert result is not None
            shape = tuple(result.shape[len(collector.columns) :])
            use = replace(collector.use(node, slot, link, [result], collector.columns), output_shape=shape)
            einsum, has_rows = separate(broadcast(use)[0], table, shape, count, len(collector.columns))
            if einsum is not None:
                inputs = [given for given in inputs if given[0] != slot]
                if not (has_rows and self._mixes_rows(vertex, link)):
                    collector.add(link, [einsum], "own rows")
        return inputs

    def _row_owners(self, op: Op, vertex: int, owned: OwnedDeltas) -> Owners | None:
        """Owners for the first output that hold for all outputs, if there are such."""
        node, count = self._graph.nodes[vertex], self.collector.count
        tables = {at: as_table(owners, node.shapes[at], count) for at, (_, owners) in owned.items()}
        table = (op.first_owners or _owners_of_common_rows)(node, tables)
        return None if table is None else simplest(table, node.shapes[0], count)

    def _mixes_rows(self, vertex: int, link: Link) -> bool:
        """An input with rows for the examples that is shared all the same has mixed them, unless it is a parameter."""
        topology = self.collector.topology
        if link.vertex in parameter_views(topology):
            return False
        self.collector.leave_to_loop(
            topology.reach(link), slow.mixed(f"around {self._graph.nodes[vertex].name}")
        )
        return True

    def _each_example(self, delta: Tensor, owners: Owners) -> Tensor:
        """δ with an axis for the examples, and zeros at the entries that belong to others."""
        columns, count = len(self.collector.columns), self.collector.count
        table = on_device(owners, delta.shape[columns:], count, delta.device)
        examples = torch.arange(count, device=delta.device).view(-1, *[1] * table.ndim)
        return torch.where(table == examples, delta.unsqueeze(columns), 0)

    def _own_rows(self, link: Link, delta: Tensor, owners: Owners) -> Einsum:
        """Each example's gradient by an owned tensor itself is its own rows of δ."""
        collector, shape = self.collector, self._graph.shape(link)
        rows = axis_names(len(shape))
        term = Term(Einsum.stored(delta, collector.columns + rows), rows, shape)
        einsum, _ = separate(term, owners, shape, collector.count, len(collector.columns))
        return einsum or Einsum.stored(self._each_example(delta, owners), collector.leading + rows)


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
