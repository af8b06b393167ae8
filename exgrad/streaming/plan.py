"""All that a stream knows before a pass: the graph, its boundary, and which passes can serve it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exgrad.capture import Capture, Options, slow
from exgrad.capture.division import Division
from exgrad.capture.mixing import how_examples_mix
from exgrad.capture.slow import Findings
from exgrad.checks import working_dtype
from exgrad.einsum.cost import prices_on
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.arguments import capture_of, check_losses, is_empty, report_slow
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.provenance import Provenance
from exgrad.first_order.trees import Layout, Wrt, layout_of, named_tensors
from exgrad.graph.checkpoints import may_be_checkpointed
from exgrad.graph.nodes import LEAF, torch_edge_of
from exgrad.graph.releases import is_known_to_be_packed
from exgrad.ownership.owners import ONE_EACH
from exgrad.ownership.structure import Mixing, NotGathered
from exgrad.streaming import running_pass
from exgrad.streaming.shards import Shards

_LOSS_SCALES = 2.0**16, 2.0**8  # to try in float16, for the mean loss
# How much smaller than the largest an example's weight may be, before dividing by it would cost digits.
_WIDEST_SPREAD, _WIDEST_SPREAD_IN_FLOAT16 = 2.0**24, 2.0**8
_PART = 1 / 32  # of the bytes of all the graph's tensors
_LEAST_SEED, _MOST_SEED = 2.0**-40, 2.0**40


class StreamPlan:
    """With ``widened``, trees have at least single precision."""

    def __init__(self, losses: Tensor, wrt: Wrt, mixing: Mixing, options: Options, widened: bool) -> None:
        self.layout, tensors, self.shards = _resolved(wrt, widened)
        self.options = options._replace(
            report=partial(report_slow, layout=self.layout, strict=options.strict, can_split=True)
        )
        with self.shards.refusing_together():
            self.count = 0 if is_empty(losses) else check_losses(losses)
            if self.count or self.shards:  # a rank without examples still has to meet the others at each unit
                self.capture = capture_of(losses, tensors, mixing, bool(self.shards))
            else:  # its graph, if it has one, holds nothing to read
                losses = torch.zeros(0, requires_grad=True)
                self.capture = Capture([losses], [ONE_EACH], 1, tensors)
        self.losses, self.root, self.ones = losses, torch_edge_of(losses), torch.ones_like(losses)
        self.graph = self.capture.graph
        with self.shards.refusing_together():
            self.division = self._divide()
        self._mixing = how_examples_mix(self.capture, wrt)
        uses = [self.graph.nodes[node_id] for node_id in self.division.boundary.uses]
        checkpointed = [saved for use in uses for saved in use.packed() if may_be_checkpointed(saved)]
        self.is_checkpointed = any(map(is_known_to_be_packed, checkpointed))
        self.part_bytes: float = self._part_bytes(bool(checkpointed))
        self._has_float16 = any(node.dtype() == torch.float16 for node in self.graph.nodes)

    def _divide(self) -> Division:
        seeds = self.graph.seeded([self.ones])
        if self.shards:  # every pass makes the ranks communicate, so all must take the same
            needs_pass = True
            with self.shards.refusing_together(), suppress(NotGathered):
                self.capture.division(at_this_point=True)
                needs_pass = False
            if any(self.shards.of_all_ranks(needs_pass)):
                self.capture.divide_in_a_pass(seeds)
            if (division := self.capture.division(at_this_point=True)).needs_probe:
                raise slow.no_probe(self.graph, division.ownership.obstacles)
        division = self.capture.settled_division(seeds, self.options)
        findings = division.findings()
        if self.shards and findings.needs_loop:
            raise slow.no_loop(findings.slow.values())
        if self.options.strict:
            self.options.report(findings.slow)
        return division

    def _part_bytes(self, may_have_checkpoints: bool) -> int:
        """How many bytes of factors to gather before reducing them, since each part has an overhead.

        Checkpoints leave little room for that. Without them, the pass frees far more than we hold.
        """
        least = 2 * prices_on(self.losses.device).call_bytes
        return least if may_have_checkpoints else max(least, int(4 * self.graph.entries() * _PART))

    def part(
        self, arrays: Mapping[int, EinsumSum | None], weights: Tensor | None, findings: Findings
    ) -> Gradients:
        """The gradients by the parameters at these positions, with each example's times its weight."""
        layout = Layout("dict", tuple([self.layout.leaves[at] for at in arrays]))
        provenance = Provenance(self.layout.leaves, self.graph.topology.targets, findings, self._mixing)
        found = [array if self.count else None for array in arrays.values()]
        part = Gradients._of(layout, found, self.count, self.options.max_bytes, provenance)
        return part if weights is None else part._derive(lambda array: array.scaled(weights), self.count)

    def can_listen(self, seed: Tensor, reached: set[Any]) -> bool:
        """Whether the running pass has each example's δs, given the nodes that it ``reached`` around the losses."""
        graph, boundary = self.graph, self.division.boundary
        owned = [node.grad_fn for at, node in enumerate(graph.nodes) if at not in boundary.shared]
        uses = [graph.nodes[node_id] for node_id in boundary.uses]
        # A leaf's own hooks are not part of the graph, so its node would get another δ.
        will_run = all(use.op_type != LEAF and running_pass.runs(use.grad_fn) for use in uses)
        if not (will_run and reached.isdisjoint(owned)):
            return False
        if not self.shards and self.division.may_need_loop():
            return False
        if not self.count:
            return True
        least, most = torch.stack(torch.aminmax(seed.abs())).tolist()
        if self.capture.mixing != "exact" and not is_uniform(seed):  # a row's δ has parts of other losses
            return False
        spread = _WIDEST_SPREAD_IN_FLOAT16 if self._has_float16 else _WIDEST_SPREAD
        return bool(max(_LEAST_SEED, most / spread) <= least <= most <= _MOST_SEED)

    def hands_over_sums(self) -> bool:
        """Whether the running pass forms the gradient by every target, with no hook on it that the graph counts."""
        nodes = [self.graph.nodes[edge.node_id] for edge in self.graph.topology.targets_at]
        return not self.shards and all(
            node.op_type == LEAF and running_pass.runs(node.grad_fn) for node in nodes
        )

    def own_seed(self, seed: Tensor | None) -> Tensor | None:
        """In float16 a pass needs a loss scale: that of the user's, or else the largest that does not overflow."""
        if not self._has_float16 or not self.count:
            return None
        if seed is not None and _LEAST_SEED <= (most := seed.abs().max()) <= _MOST_SEED:
            return self.ones * most
        for scale in () if self.shards else _LOSS_SCALES:
            seed = self.ones * (scale / self.count)
            if all(part is None or part.isfinite().all() for part in self.capture.summed([seed])):
                return seed
        return None


def is_uniform(seed: Tensor) -> bool:
    return bool(seed.min() == seed.max())


def _resolved(wrt: Wrt, widened: bool) -> tuple[Layout, list[Tensor], Shards]:
    """Under FSDP2 the graph has the gathered parameters, and results have the precision of the sharded ones."""
    container, named = named_tensors(wrt)
    shards = Shards(list(named.values()))
    layout = layout_of(container, dict(zip(named, shards.gathered, strict=True)))
    leaves = [
        leaf._replace(dtype=working_dtype(tensor.dtype) if widened else tensor.dtype)
        for leaf, tensor in zip(layout.leaves, shards.sharded, strict=True)
    ]
    # Handles outlive the pass and hold the shards, so these must not hold an activation and its graph.
    return layout._replace(leaves=tuple(leaves)), shards.gathered, shards or Shards([])
