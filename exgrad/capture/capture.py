"""The plan for reading a graph's per-example gradients, and the backward pass of our own that serves it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.boundary import Boundary, Division
from exgrad.capture.hooks import HookWatch
from exgrad.capture.listener import Consumer, Listener, Overwritten
from exgrad.capture.reading import Options, Reading
from exgrad.capture.slow import Findings, SlowReason
from exgrad.capture.uses import UseReader
from exgrad.einsum.memory import release_gaps
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.calls import CallHook, Scope, may_be_hooked, on_exit
from exgrad.graph.columns import for_each_column, mixture
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import CUSTOM, Grads, TorchEdge
from exgrad.graph.passes import Seeds, Stops, deltas_at, gradients_at, visit
from exgrad.graph.topology import Edge, Mask
from exgrad.ops.base import MIXED, OPS, SHARED, Unowned
from exgrad.ops.custom import has_users_function
from exgrad.ops.tables import NOBODY
from exgrad.ops.unfusing import make_twice_differentiable
from exgrad.ownership.owners import Owners
from exgrad.ownership.probe import Verdicts, probe
from exgrad.ownership.structure import Mixing, Ownership, State, parameter_views

_USES_BETWEEN_RELEASES = 32


class Captured(NamedTuple):
    gradients: list[EinsumSum | None]  # for each target, as a consumer gets them, or None for zero
    rules: list[tuple[Mask, str]]
    slow: dict[int, SlowReason]
    costs: list[tuple[Mask, str]]


class Capture:
    """The per-example gradients by ``targets`` of ⟨seed, root⟩, where each example sums the entries that it owns.

    The graph is analysed once, and can then be run with many seeds. All of it belongs within ``no_side_effects``.
    """

    def __init__(
        self,
        roots: Sequence[Tensor | TorchEdge],
        owners: Sequence[Owners],
        count: int,
        targets: Sequence[Tensor],
        mixing: Mixing = "exact",
        is_sharded: bool = False,
    ) -> None:
        self.graph = Graph(roots, targets, is_sharded)
        self.count, self.targets, self.mixing = count, targets, mixing
        self._root_owners, self._divisions = owners, dict[bool, Division]()
        self.live_owners = [
            owner for owner, root in zip(owners, self.graph.topology.roots, strict=True) if root
        ]

    def division(self, at_this_point: bool = False) -> Division:
        if at_this_point not in self._divisions:
            ownership = self._ownership(at_this_point).finish()
            self._divisions[at_this_point] = Division(self.graph, ownership, self.count)
        return self._divisions[at_this_point]

    def divide_in_a_pass(self, seeds: Seeds) -> None:
        """For a sharded model whose ``division`` raises ``NotGathered``. The pass only makes FSDP2 gather each unit."""
        topology, ownership = self.graph.topology, self._ownership(at_this_point=True)
        stops = Stops(topology, set(range(len(topology))) - parameter_views(topology))
        visit(self.graph, seeds, stops, lambda node_id, _: ownership.carry_through(node_id))
        self._divisions[True] = Division(self.graph, ownership.finish(), self.count)

    def _ownership(self, at_this_point: bool) -> Ownership:
        device = self.targets[0].device
        return Ownership(self.graph, self._root_owners, self.count, self.mixing, at_this_point, device)

    @property
    def states(self) -> Mapping[Edge, State]:
        """As far as they hold for derivatives of any order."""
        return self.division().owners

    @property
    def is_empty(self) -> bool:
        return not self.live_owners

    @property
    def is_plainly_fast(self) -> bool:
        """Whether structure alone shows that examples do not mix, and that rules cover every use of a target."""
        division, topology = self.division(), self.graph.topology
        op_types = {topology.op_types[node_id] for node_id in division.boundary.uses}
        return self.count == 1 or (
            not (division.needs_probe or division.slow_targets())
            and all(op_type != CUSTOM and OPS[op_type].rule for op_type in op_types)
            and division.boundary.shared <= parameter_views(topology)
        )

    def below(self, edge: Edge, owners: Owners, targets: Sequence[Tensor]) -> Capture:
        """A capture whose root is a tensor within this one's graph."""
        return Capture([self.graph.torch_edge(edge)], [owners], self.count, targets)

    def seeded(self, seeds: Sequence[Tensor]) -> Seeds:
        return [(root, seed) for root, seed in zip(self.graph.topology.roots, seeds, strict=True) if root]

    def summed(
        self, seeds: Sequence[Tensor], create_graph: bool = False, columns: bool = False, copies: bool = True
    ) -> Grads:
        """The ordinary gradient by each target: the sum over the examples."""
        targets, live = self.graph.topology.targets, self.seeded(seeds)
        run = partial(gradients_at, self.graph, edges=[edge for edge in targets if edge], copies=copies)
        with Scope():
            self._set_grad_mode(create_graph)
            found = iter(() if not live else for_each_column(run, live) if columns else run(live))
        return tuple(next(found) if edge else None for edge in targets)

    def owners_of_target(self, seed: Tensor, create_graph: bool) -> Owners | None:
        """The owners of the one target, or None if several examples use an entry."""
        (edge,) = self.graph.topology.targets
        assert edge is not None
        state = self.division(at_this_point=not create_graph).owners[edge]
        if not isinstance(state, Unowned) or state is MIXED:
            return None if isinstance(state, Unowned) else state
        owners, owned, _ = self.probe(self.seeded([seed]), Options(create_graph), [edge.node_id])
        return owners.get(edge, np.full([1] * len(self.graph.shape(edge)), NOBODY)) if owned else None

    def probe(self, seeds: Seeds, options: Options, node_ids: Collection[int]) -> Verdicts:
        if options.columns:  # whatever any column reaches, a generic mixture of them reaches too
            seeds = [(edge, mixture(seed)) for edge, seed in seeds]
        with torch.no_grad():
            return probe(
                self.graph,
                seeds,
                self.live_owners,
                self.count,
                node_ids,
                self.mixing != "exact",
                options.create_graph,
            )

    def run(self, seeds: Sequence[Tensor], options: Options) -> Captured:
        """Every target's gradients, from a pass of our own."""
        live = self.seeded(seeds)
        division = self.settled_division(live, options)
        try:
            return self._keep_all(live, division, options, copy_below=0)
        except Overwritten:  # by a hook, which is too rare to make copies for beforehand
            return self._keep_all(live, division, options, copy_below=inf)

    def settled_division(self, seeds: Seeds, options: Options) -> Division:
        """The one for a pass from these seeds, with the probe's verdicts where structure leaves a doubt."""
        division = self.division(at_this_point=not options.create_graph)
        return division.probed(partial(self.probe, seeds, options)) if division.needs_probe else division

    def findings(self, division: Division) -> Findings:
        """What is known before the pass."""
        findings = Findings(self.count)
        if division.probing_passes:
            cost = slow.probing(self.graph, division.ownership.obstacles, division.probing_passes)
            findings.costs.append(((1 << len(self.targets)) - 1, cost))
        for targets, reason in division.slow_targets():
            findings.leave_to_loop(targets, reason)
        for edge in division.rows_of_several_losses():
            findings.note_slow(self.graph.topology.reach(edge), slow.SEVERAL_OUTPUTS)
        return findings

    def listener(
        self,
        division: Division,
        options: Options,
        findings: Findings,
        consume: Consumer,
        copy_below: float,
        can_wait: bool,
    ) -> Listener:
        reading = Reading(self.graph, self.count, options, findings)
        reader = UseReader(
            reading, division, self.mixing != "exact", partial(_nested, self.count, self.mixing, options)
        )
        # A user's backward may overwrite the gradient that it gets, with a kernel that leaves no trace.
        copy_below = inf if has_users_function(self.graph) else copy_below
        return Listener(reader, division.boundary, consume, copy_below, can_wait)

    def may_need_loop(self, division: Division) -> bool:
        """Whether reading a pass may leave a target to the loop, which needs the whole graph afterwards."""
        graph, owners, views = self.graph, division.owners, parameter_views(self.graph.topology)
        inputs = [edge for used in division.boundary.uses.values() for _, edge in used]
        outputs = [edge for node_id in division.boundary.uses for edge in graph.topology.outputs[node_id]]
        tables = [table for edge in outputs if isinstance(table := owners[edge], np.ndarray)]
        return (
            bool(division.slow_targets())
            or any(graph.dtype(edge).is_complex for edge in inputs + outputs)
            or any(edge.node_id not in views and owners[edge] is not SHARED for edge in inputs)
            or (self.mixing != "exact" and any(table.min() == NOBODY for table in tables))
        )

    def hook_watch(self, division: Division, findings: Findings) -> HookWatch | None:
        """Shares are what the pass forms, whatever its hooks do."""
        is_needed = self.mixing == "exact" and may_be_hooked(self.graph)
        return HookWatch(self.graph, division, self.count, findings) if is_needed else None

    def releasing_steps(self, boundary: Boundary) -> list[tuple[Any, Callable[[Grads], None]]]:
        """Nodes, and what to call before them, so that the small δs of a loop's many steps do not pin the heap."""
        is_loop = len(boundary.uses) > 4 * len(self.targets) and self.targets[0].is_cpu
        uses = boundary.stops.node_ids[_USES_BETWEEN_RELEASES::_USES_BETWEEN_RELEASES] if is_loop else []
        users = [user for use in uses for user in self.graph.topology.consumers[use][:1]]  # a use may not run
        return [(self.graph.nodes[user].grad_fn, lambda _: release_gaps()) for user in users]

    def take_pass(
        self,
        seeds: Seeds,
        division: Division,
        options: Options,
        findings: Findings,
        receive: Callable[[int, Grads], None],
    ) -> None:
        """Down to the boundary. It keeps the graph, and forms no gradient by a parameter."""
        boundary, stops = division.boundary, division.boundary.stops
        if not boundary.uses:
            return
        if self.graph.is_sharded:
            # The lowest uses have to run too, since their weights are gathered only while the pass is there.
            below = [node_id for use in stops.lowest for node_id in boundary.inputs[use]]
            stops = Stops(self.graph.topology, {*boundary.uses, *below})

        def at_stop(node_id: int, deltas: Grads) -> None:
            if node_id in boundary.uses:
                if watch:
                    watch.arrive(node_id, deltas)  # the lowest do not run, and so have no hook for it
                receive(node_id, deltas)

        watch = self.hook_watch(division, findings)
        with Scope():
            for node, step in self.releasing_steps(boundary):
                CallHook(step).attach(node.register_prehook)
            if watch:
                watch.attach(lambda register, hook: CallHook(hook).attach(register))
            if not options.columns:
                if watch:
                    watch.start(seeds)
                return visit(self.graph, seeds, stops, at_stop)
            by_column = _deltas_by_column(self.graph, seeds, stops, watch)
        for node_id, deltas in reversed(by_column):
            receive(node_id, deltas)

    def _keep_all(self, seeds: Seeds, division: Division, options: Options, copy_below: float) -> Captured:
        gradients: list[EinsumSum | None] = [None] * len(self.targets)
        findings = self.findings(division)
        listener = self.listener(
            division, options, findings, gradients.__setitem__, copy_below, can_wait=True
        )
        with Scope():
            self._set_grad_mode(options.create_graph)
            self.take_pass(seeds, division, options, findings, listener.receive)
            listener.finish(seeds, self.live_owners)
        return Captured(gradients, findings.rules, findings.slow, findings.costs)

    def _set_grad_mode(self, create_graph: bool) -> None:
        """Until the scope ends."""
        if create_graph != torch.is_grad_enabled():
            on_exit(partial(torch.set_grad_enabled, not create_graph))
            torch.set_grad_enabled(create_graph)
        if create_graph:
            make_twice_differentiable(self.graph)


def _deltas_by_column(
    graph: Graph, seeds: Seeds, stops: Stops, watch: HookWatch | None
) -> list[tuple[int, Grads]]:
    def run(column: Seeds) -> Grads:
        found = deltas_at(graph, column, stops)
        for node_id in stops.lowest:
            if watch:
                watch.arrive(node_id, found[node_id])
        return tuple(delta for deltas in found.values() for delta in deltas)

    stacked = iter(for_each_column(run, seeds))
    return [
        (node_id, tuple(next(stacked) for _ in graph.nodes[node_id].shapes)) for node_id in stops.node_ids
    ]


def _nested(
    count: int,
    mixing: Mixing,
    options: Options,
    roots: Sequence[Tensor],
    owners: Sequence[Owners],
    seeds: Sequence[Tensor],
    targets: Sequence[Tensor],
) -> tuple[Sequence[EinsumSum | None], Container[int]]:
    captured = Capture(roots, owners, count, targets, mixing).run(
        seeds, Options(options.create_graph, options.columns, max_bytes=options.max_bytes)
    )
    return captured.gradients, captured.slow
