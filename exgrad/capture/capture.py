"""The plan for reading a graph's per-example gradients, and the backward pass of our own that serves it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from math import inf

import numpy as np
import torch
from torch import Tensor

from exgrad.capture.division import Division
from exgrad.capture.listener import Listener, Overwritten
from exgrad.capture.own_pass import take_own_pass
from exgrad.capture.reading import Captured, Options, Reading
from exgrad.capture.uses import UseReader
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.calls import Scope, on_exit
from exgrad.graph.columns import for_each_column, mixture
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import CUSTOM, Grads, TorchEdge
from exgrad.graph.passes import Seeds, Stops, gradients_at, visit
from exgrad.graph.topology import Edge
from exgrad.ops.base import MIXED, OPS, Unowned
from exgrad.ops.tables import NOBODY
from exgrad.ops.unfusing import make_twice_differentiable
from exgrad.ownership.owners import Owners
from exgrad.ownership.probe import Verdicts, probe
from exgrad.ownership.structure import Mixing, Ownership, State, parameter_views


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
        self._owners = [owner for owner, root in zip(owners, self.graph.topology.roots, strict=True) if root]
        self._divisions: dict[bool, Division] = {}
        self.is_empty = not self._owners

    def division(self, at_this_point: bool = False) -> Division:
        if at_this_point not in self._divisions:
            self._divisions[at_this_point] = Division(self._ownership(at_this_point).finish())
        return self._divisions[at_this_point]

    def divide_in_a_pass(self, seeds: Seeds) -> None:
        """For a sharded model whose ``division`` raises ``NotGathered``. The pass only makes FSDP2 gather each unit."""
        topology, ownership = self.graph.topology, self._ownership(at_this_point=True)
        stops = Stops(topology, set(range(len(topology))) - parameter_views(topology))
        visit(self.graph, seeds, stops, lambda node_id, _: ownership.carry_through(node_id))
        self._divisions[True] = Division(ownership.finish())

    def _ownership(self, at_this_point: bool) -> Ownership:
        device = self.targets[0].device
        return Ownership(self.graph, self._owners, self.count, self.mixing, at_this_point, device)

    @property
    def states(self) -> Mapping[Edge, State]:
        """As far as they hold for derivatives of any order."""
        return self.division().owners

    @property
    def is_plainly_fast(self) -> bool:
        """Whether structure alone shows that examples do not mix, and that rules cover every use of a target."""
        division, topology = self.division(), self.graph.topology
        op_types = {topology.op_types[node_id] for node_id in division.boundary.uses}
        return self.count == 1 or (
            not (division.needs_probe or division.findings().needs_loop)
            and all(op_type != CUSTOM and OPS[op_type].rule for op_type in op_types)
            and division.boundary.shared <= parameter_views(topology)
        )

    def below(self, edge: Edge, owners: Owners, targets: Sequence[Tensor]) -> Capture:
        """A capture whose root is a tensor within this one's graph."""
        return Capture([self.graph.torch_edge(edge)], [owners], self.count, targets)

    def summed(
        self, seeds: Sequence[Tensor], create_graph: bool = False, columns: bool = False, copies: bool = True
    ) -> Grads:
        """The ordinary gradient by each target: the sum over the examples."""
        targets, live = self.graph.topology.targets, self.graph.seeded(seeds)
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
        owners, owned, _ = self.probe(self.graph.seeded([seed]), Options(create_graph), [edge.node_id])
        return owners.get(edge, np.full([1] * len(self.graph.shape(edge)), NOBODY)) if owned else None

    def probe(self, seeds: Seeds, options: Options, node_ids: Collection[int]) -> Verdicts:
        if options.columns:  # whatever any column reaches, a generic mixture of them reaches too
            seeds = [(edge, mixture(seed)) for edge, seed in seeds]
        with torch.no_grad():
            return probe(
                self.division(not options.create_graph).ownership, seeds, node_ids, options.create_graph
            )

    def settled_division(self, seeds: Seeds, options: Options) -> Division:
        """The one for a pass from these seeds, with the probe's verdicts where structure leaves a doubt."""
        division = self.division(at_this_point=not options.create_graph)
        return division.probed(partial(self.probe, seeds, options)) if division.needs_probe else division

    def reader(self, division: Division, options: Options) -> UseReader:
        """For one pass."""

        def nested(
            roots: Sequence[Tensor],
            owners: Sequence[Owners],
            seeds: Sequence[Tensor],
            targets: Sequence[Tensor],
        ) -> Captured:
            quiet = Options(options.create_graph, options.columns, max_bytes=options.max_bytes)
            return Capture(roots, owners, self.count, targets, self.mixing).run(seeds, quiet)

        return UseReader(Reading(division, options), nested)

    def run(self, seeds: Sequence[Tensor], options: Options) -> Captured:
        """Every target's gradients, from a pass of our own."""
        live = self.graph.seeded(seeds)
        division = self.settled_division(live, options)
        try:
            return self._keep_all(live, self.reader(division, options), copy_below=0)
        except Overwritten:  # by a hook, which is too rare to make copies for beforehand
            return self._keep_all(live, self.reader(division, options), copy_below=inf)

    def _keep_all(self, seeds: Seeds, reader: UseReader, copy_below: float) -> Captured:
        gradients: list[EinsumSum | None] = [None] * len(self.targets)
        listener = Listener(reader, gradients.__setitem__, copy_below, can_wait=True)
        with Scope():
            self._set_grad_mode(reader.reading.options.create_graph)
            take_own_pass(listener, seeds, listener.receive)
            listener.finish(seeds)
        return Captured(gradients, listener.findings)

    def _set_grad_mode(self, create_graph: bool) -> None:
        """Until the scope ends."""
        if create_graph != torch.is_grad_enabled():
            on_exit(partial(torch.set_grad_enabled, not create_graph))
            torch.set_grad_enabled(create_graph)
        if create_graph:
            make_twice_differentiable(self.graph)
