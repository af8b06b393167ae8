"""At the boundary: each example's gradient by a shared input of an owned node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.boundary import Division, Inputs, parameter_views
from exgrad.capture.collector import Captured, TermCollector
from exgrad.capture.terms import separate
from exgrad.einsum.expression import Einsum, axis_names
from exgrad.errors import ExgradError
from exgrad.graph.nodes import CUSTOM, LEAF, Grads
from exgrad.graph.passes import post_hooks
from exgrad.graph.topology import Link
from exgrad.ops.base import OPS, Op, Term, Unowned
from exgrad.ownership.owners import NOBODY, Owners, collapse, spelled_out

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
        self._separate_pooled()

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
            elif op.unfuse is not None:
                inputs = self._read_unfused(op, vertex, inputs, owned)
        if inputs:
            self.unread.append((vertex, inputs, owned))
        return not inputs

    def _owned_deltas(self, vertex: int, deltas: Grads) -> OwnedDeltas:
        """The δs in which some example has a share. An output that is a target gets its gradients here."""
        collector, owned = self.collector, {}
        for output, delta in enumerate(deltas):
            link = Link(vertex, output)
            if delta is None or not delta.numel() or delta._is_zerotensor():
                continue
            if isinstance(owners := self._owners[link], Unowned):
                continue
            if delta.is_complex():
                collector.leave_to_loop(collector.topology.reach(link), slow.COMPLEX)
            elif (
                collector.split
                and isinstance(owners, Tensor)
                and torch.where(owners == NOBODY, delta, 0).any()
            ):
                collector.leave_to_loop(collector.topology.reach(link), slow.UNCLAIMED_ROWS)
            elif isinstance(owners, int) or owners.max() > NOBODY:
                owned[output] = delta, owners
                if targets := collector.topology.targets_at.get(link):
                    collector.deliver(targets, [self._own_rows(link, delta, owners)])
                    collector.rules.append((targets, "own rows"))
        return owned

    def _read_by_rule(
        self, op: Op, vertex: int, slot: int, link: Link, deltas: Grads, owned: OwnedDeltas
    ) -> bool:
        collector, node = self.collector, self._graph.nodes[vertex]
        assert op.rule is not None
        name = node.name if node.op_type == CUSTOM else op.rule.__name__
        terms = op.rule(collector.use(node, slot, link, deltas, collector.columns))
        if terms is None:
            return False
        owners = owned[0][1] if len(owned) == 1 and 0 in owned else self._row_owners(vertex, owned)
        if isinstance(owners, Tensor) and len(terms) == 1 and self._pool(link, terms[0], owners):
            collector.add(link, (), name)
            return True
        einsums = []
        for term in terms if owners is not None else ():
            assert owners is not None
            einsum, has_rows = separate(term, owners, collector.count, len(collector.columns))
            if has_rows and self._mixes_rows(vertex, link):
                return True
            if einsum is not None:
                einsums.append(einsum)
        if len(einsums) < len(terms):  # the owners follow no index of the term: give each example its own δ
            masked = [self._each_example(*owned[at]) if at in owned else None for at in range(len(deltas))]
            if (terms := op.rule(collector.use(node, slot, link, masked, collector.leading))) is None:
                return False
            einsums = [term.einsum for term in terms]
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
        gradients, _, slow_ones = self._nested(roots, owners, seeds, weights)
        for position, ((_, link), gradient) in enumerate(zip(inputs, gradients, strict=True)):
            collector.add(link, () if gradient is None else gradient.terms, "unfused recurrence")
            if position in slow_ones:
                collector.note_slow(collector.topology.reach(link), slow.mixed(f"inside {node.name}"))
        return []

    def _pool(self, link: Link, term: Term, owners: Tensor) -> bool:
        """Set a layer's rows aside, to be joined with those of its other uses.

        Separating pads every example to the most rows that any has. Done for each use, as when a model is called on
        one example after the other, that would take N times the memory.
        """
        topology, einsum = self.collector.topology, term.einsum
        transposed = topology.op_types[link.vertex] == "T" and topology.below[link.vertex]
        weight = topology.inputs[link.vertex][0][1] if transposed else link
        if topology.op_types[weight.vertex] != LEAF or not term.rows or einsum.summed != term.rows[:1]:
            return False
        if not all(
            isinstance(operand, Tensor) and term.rows[0] in axes for operand, axes in einsum.factors()
        ):
            return False
        if (rows := collapse(owners.reshape(term.shape[0], -1), 1)) is None:
            return False
        key = weight, link == weight, einsum.inputs, einsum.output, term.rows[0]
        self.collector.pooled.setdefault(key, []).append((link, term, rows))
        return True

    def _separate_pooled(self) -> None:
        collector = self.collector
        for uses in collector.pooled.values():
            (link, first, _), owners = uses[0], torch.cat([rows for _, _, rows in uses])
            row, stacks = first.rows[0], zip(*(term.einsum.tensors() for _, term, _ in uses), strict=True)
            pairs = zip(stacks, first.einsum.inputs, strict=True)
            joined = first.einsum._replace(operands=tuple(torch.cat(s, axes.index(row)) for s, axes in pairs))
            einsum, _ = separate(
                Term(joined, (row,), (len(owners),)), owners, collector.count, len(collector.columns)
            )
            assert einsum is not None
            collector.add(link, [einsum], "")
        collector.pooled.clear()

    def _row_owners(self, vertex: int, owned: OwnedDeltas) -> Owners | None:
        """Owners for the first output, if all outputs have the same rows with one owner each."""
        shapes, count = self._graph.nodes[vertex].shapes, self.collector.count
        tables = [
            spelled_out(owners, shapes[at], count, delta.device) for at, (delta, owners) in owned.items()
        ]
        if not shapes[0] or any(table.shape[:1] != shapes[0][:1] for table in tables):
            return None
        rows = collapse(torch.cat([table.reshape(len(table), -1).long() for table in tables], 1), 1)
        return None if rows is None else rows.view(-1, *[1] * (len(shapes[0]) - 1)).expand(shapes[0])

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
        table = spelled_out(owners, delta.shape[columns:], count, delta.device)
        examples = torch.arange(count, device=delta.device).view(-1, *[1] * table.ndim)
        return torch.where(table == examples, delta.unsqueeze(columns), 0)

    def _own_rows(self, link: Link, delta: Tensor, owners: Owners) -> Einsum:
        """Each example's gradient by an owned tensor itself is its own rows of δ."""
        collector, shape = self.collector, self._graph.shape(link)
        rows = axis_names(len(shape))
        term = Term(Einsum.stored(delta, collector.columns + rows), rows, shape)
        einsum, _ = separate(term, owners, collector.count, len(collector.columns))
        return einsum or Einsum.stored(self._each_example(delta, owners), collector.leading + rows)
