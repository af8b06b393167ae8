"""Reads one backward pass, ours or the user's, and hands over each target's gradients at its last use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import TypeAlias

from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.hooks import HookWatch
from exgrad.capture.loop import loop_over_graph, loop_over_node
from exgrad.capture.reading import Flow
from exgrad.capture.shared import carry_down
from exgrad.capture.terms import is_one_sweep, merged
from exgrad.capture.uses import Unread, UseReader
from exgrad.einsum.expression import Einsum
from exgrad.einsum.memory import release_gaps
from exgrad.einsum.reshaping import with_common_shape
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.graph.calls import Attach, may_be_hooked
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Seeds
from exgrad.graph.topology import Edge, Mask, positions_in
from exgrad.ops.custom import has_users_function

# Takes a target's position, and its gradients as (column, example, *axes), where the axes split its shape.
Consumer: TypeAlias = Callable[[int, EinsumSum], None]


class Overwritten(ExgradError):
    """The pass wrote into a δ that was still needed."""


class Listener:
    """``attach`` it, give it each use's δ before that node runs, and call ``finish``. Zero gradients are left out.

    Args:
        copy_below: the size in bytes under which it copies a δ that autograd goes on to use, since a later hook
            may write into that. At infinity it copies every δ.
        can_wait: the graph outlives the pass, so the loops can all be taken together at the end.
    """

    def __init__(self, reader: UseReader, consume: Consumer, copy_below: float, can_wait: bool) -> None:
        self._reader, self._consume, self._can_wait = reader, consume, can_wait
        self.reading = reading = reader.reading
        self.findings = reading.findings
        self._boundary, self._topology = reading.division.boundary, reading.graph.topology
        # A user's backward may overwrite the gradient that it gets, with a kernel that leaves no trace.
        self._copy_below = inf if has_users_function(reading.graph) else copy_below
        # Shares are what the pass forms, whatever its hooks do.
        needs_watch = not reading.division.ownership.split and may_be_hooked(reading.graph)
        self.watch = HookWatch(reading.division, reading.findings) if needs_watch else None
        # The nodes to come, and how many users each waits for.
        self._awaited = dict(self._boundary.user_counts)
        self._pending: dict[Edge, list[Einsum]] = defaultdict(list)
        self._final: dict[Edge, list[Einsum]] = defaultdict(list)
        self._unread: list[Unread] = []
        self._borrowed: list[tuple[Mask, Tensor, int]] = []  # for which targets, and at which version
        self._done: Mask = 0
        self._is_busy = False

    def attach(self, attach: Attach, seeds: Seeds) -> None:
        """The hooks that a pass from these seeds needs, besides those that hand over the δs."""
        if self.watch:
            self.watch.attach(attach, seeds)
        for node_id in self._boundary.pauses if self.reading.division.ownership.device.type == "cpu" else ():
            # Or the small δs of a loop's many steps would pin the heap.
            attach(self.reading.graph.nodes[node_id].grad_fn.register_prehook, lambda _: release_gaps())

    def receive(self, node_id: int, deltas: Grads) -> None:
        if self._is_busy:  # this is a pass that the reading itself has started
            return
        if self.watch:  # a node that does not run, or runs already, calls no hook for it
            self.watch.arrive(node_id, deltas)
        if node_id not in self._boundary.uses:
            return
        self._is_busy = True
        if self._copy_below == inf or node_id in self._boundary.aliased:
            deltas = tuple([d if d is None or d.nbytes >= self._copy_below else d.clone() for d in deltas])
        flows, unread = self._reader.read(node_id, deltas)
        self._add(flows)
        if unread is None:
            self._complete(node_id)
        else:
            self._note(unread)
            if self._can_wait:
                self._borrow(self._topology.below[node_id], [delta for delta, _ in unread.deltas.values()])
                self._unread.append(unread)
            else:
                if not self.findings.reported:  # the others come together, at the end
                    self._report()
                self._loop_over(unread)
        self.reading.saved_tensors.forget()
        self._is_busy = False

    def require_intact(self) -> None:
        """Call it before using what was handed over. From then on, the pass may write into that."""
        if any(tensor._version != version for _, tensor, version in self._borrowed):
            raise Overwritten(
                "A hook wrote into a gradient that exgrad still needed. Let the hook return a new tensor, or use "
                "exgrad.gradients, which can take the pass again."
            )
        self._borrowed = [entry for entry in self._borrowed if entry[0] & ~self._done]

    def finish(self, seeds: Seeds | None) -> None:
        """After the pass. ``seeds`` are for the loop, and None if the graph is gone."""
        self.require_intact()
        if self.findings.needs_loop and seeds is None and self._may_loop:
            raise slow.no_loop(self.findings.slow.values())
        self._report()
        while self._unread:
            self._loop_over(self._unread.pop())
        for node_id in self._boundary.sources:
            if node_id in self._awaited:  # it has no δ to wait for, or the pass did not reach it
                self._complete(node_id)
        if self.findings.needs_loop and seeds is not None and self._may_loop:
            for flow in loop_over_graph(self.reading, seeds):
                self._hand_over(flow.edge, flow.terms)
            self.findings.note_loop()

    def _report(self) -> None:
        if reasons := self.findings.unreported():
            self.reading.options.report(reasons)

    @property
    def _may_loop(self) -> bool:
        return not (self.reading.options.strict and self.findings.slow)

    def _add(self, flows: Iterable[Flow]) -> None:
        reading = self.reading
        for edge, terms, rule, is_final in flows:
            targets = self._topology.targets_at[edge] if is_final else self._topology.reach(edge)
            if 0 in reading.graph.shape(edge):
                continue
            for term in terms:
                if rule and not is_final and is_one_sweep(term):  # that leaves less to keep, as for a bias
                    values = EinsumSum([term]).dense(reading.dtype(edge), reading.options.max_bytes)
                    term = Einsum.stored(values, term.output)
                elif rule:
                    self._borrow(targets, term.tensors())
                (self._final if is_final else self._pending)[edge].append(term)
            if rule:
                self.findings.rules.append((targets, rule))

    def _borrow(self, targets: Mask, tensors: Iterable[Tensor]) -> None:
        self._borrowed += [(targets, tensor, tensor._version) for tensor in tensors]

    def _note(self, unread: Unread) -> None:
        graph, findings = self.reading.graph, self.findings
        for _, edge in unread.inputs:
            # Pulling the batch's activations back for each example would cost no less than the loop.
            is_batch = self._can_wait and slow.carries_batch(graph, edge, self.reading.count)
            note = findings.leave_to_loop if is_batch else findings.note_slow
            note(self._topology.reach(edge), slow.unread(graph, unread.node_id, edge))

    def _loop_over(self, unread: Unread) -> None:
        if self._may_loop:
            self._add(loop_over_node(self.reading, unread))
        self._complete(unread.node_id)

    def _complete(self, node_id: int) -> None:
        """All terms for this node have come. Pass them on, and so on down, wherever they were the last."""
        topology, ready = self._topology, [node_id]
        while ready:
            node_id = ready.pop()
            del self._awaited[node_id]
            for edge in topology.outputs[node_id]:
                terms = self._pending.pop(edge, [])
                if terms and topology.below[node_id] & ~self.findings.needs_loop:
                    self._add(carry_down(self.reading, edge, terms))
                if (targets := topology.targets_at.get(edge, 0)) & ~self.findings.needs_loop:
                    self._hand_over(edge, self._final.pop(edge, []) + terms)
                self._done |= targets
            for below in self._boundary.inputs[node_id]:
                self._awaited[below] -= 1
                if not self._awaited[below]:
                    ready.append(below)

    def _hand_over(self, edge: Edge, terms: Sequence[Einsum]) -> None:
        reading, targets = self.reading, self._topology.targets_at[edge]
        shape, example = reading.graph.shape(edge), len(reading.columns)
        if not terms or 0 in shape:
            return
        if len(terms) > 1 or terms[0].shape[example + 1 :] != shape:
            terms = merged(with_common_shape(terms, example + 1, shape), reading.dtype(edge))
        array = EinsumSum(terms)
        self._done |= targets
        for position in positions_in(targets):
            self._consume(position, array)
