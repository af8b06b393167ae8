"""All that a stream knows before a pass: the graph, its boundary, and which passes can serve it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exgrad.capture import Capture, Options, slow
from exgrad.capture.listener import Consumer, Listener
from exgrad.capture.mixing import how_examples_mix
from exgrad.capture.slow import Findings
from exgrad.einsum.cost import prices_on
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.arguments import report_slow
from exgrad.first_order.entry import provenance_of
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Layout, Wrt
from exgrad.graph.checkpoints import may_be_checkpointed
from exgrad.graph.nodes import LEAF, torch_edge_of
from exgrad.ownership.structure import NotGathered
from exgrad.streaming import running_pass
from exgrad.streaming.shards import Shards

_LOSS_SCALES = 2.0**16, 2.0**8  # to try in float16, for the mean loss
# How much smaller than the largest an example's weight may be, before dividing by it would cost digits.
_WIDEST_SPREAD, _WIDEST_SPREAD_IN_FLOAT16 = 2.0**24, 2.0**8
_PART = 1 / 32  # of the bytes of all the graph's tensors
_LEAST_SEED, _MOST_SEED = 2.0**-40, 2.0**40


class StreamPlan:
    def __init__(
        self,
        losses: Tensor,
        layout: Layout,
        capture: Capture,
        shards: Shards | None,
        options: Options,
        wrt: Wrt,
    ) -> None:
        self.losses, self.root, self.count = losses, torch_edge_of(losses), len(losses)
        report = partial(report_slow, layout=layout, strict=options.strict, can_split=True)
        self.layout, self.capture, self.shards = layout, capture, shards
        self.options = options._replace(report=report)
        self.ones = torch.ones_like(losses)
        if shards:
            self._divide_on_all_ranks(shards)
        self.division = capture.settled_division(capture.seeded([self.ones]), options)
        findings = self.findings()
        if shards and findings.needs_loop:
            raise slow.no_loop(findings.slow.values())
        if options.strict:
            report(findings.slow)
        self._provenance = provenance_of(layout, capture, findings, how_examples_mix(capture, wrt))
        self.unused = self._provenance.unused
        self.part_bytes: float = self._part_bytes()
        self._has_float16 = any(node.dtype() == torch.float16 for node in capture.graph.nodes)

    def _divide_on_all_ranks(self, shards: Shards) -> None:
        """Every pass makes the ranks communicate, so all must take the same."""
        needs_pass = True
        with shards.refusing_together(), suppress(NotGathered):
            self.capture.division(at_this_point=True)
            needs_pass = False
        if any(shards.of_all_ranks(needs_pass)):
            self.capture.divide_in_a_pass(self.capture.seeded([self.ones]))
        if (division := self.capture.division(at_this_point=True)).needs_probe:
            raise slow.no_probe(self.capture.graph, division.ownership.obstacles)

    def _part_bytes(self) -> int:
        """How many bytes of factors to gather before reducing them, since each part has an overhead.

        Checkpoints leave little room for that. Without them, the pass frees far more than we hold.
        """
        graph, least = self.capture.graph, 2 * prices_on(self.losses.device).call_bytes
        saved = [one for node_id in self.division.boundary.uses for one in graph.nodes[node_id].packed()]
        return least if any(map(may_be_checkpointed, saved)) else max(least, int(4 * graph.entries() * _PART))

    def findings(self) -> Findings:
        return self.capture.findings(self.division)

    def listener(self, findings: Findings, consume: Consumer) -> Listener:
        return self.capture.listener(self.division, self.options, findings, consume, self.part_bytes, False)

    def part(
        self, arrays: Mapping[int, EinsumSum | None], weights: Tensor | None, findings: Findings
    ) -> Gradients:
        """The gradients by the parameters at these positions, with each example's times its weight."""
        layout = Layout("dict", tuple([self.layout.leaves[at] for at in arrays]))
        provenance = self._provenance
        if findings.slow:
            provenance = provenance_of(self.layout, self.capture, findings, provenance.mixing)
        found = [array if self.count else None for array in arrays.values()]
        part = Gradients._of(layout, found, self.count, self.options.max_bytes, provenance)
        return part if weights is None else part._derive(lambda array: array.scaled(weights), self.count)

    def can_listen(self, seed: Tensor, reached: set[Any]) -> bool:
        """Whether the running pass has each example's δs, given the nodes that it ``reached`` around the losses."""
        graph, boundary = self.capture.graph, self.division.boundary
        owned = [node.grad_fn for at, node in enumerate(graph.nodes) if at not in boundary.shared]
        uses = [graph.nodes[node_id] for node_id in boundary.uses]
        # A leaf's own hooks are not part of the graph, so its node would get another δ.
        will_run = all(use.op_type != LEAF and running_pass.runs(use.grad_fn) for use in uses)
        if not (will_run and reached.isdisjoint(owned)):
            return False
        if self.shards is None and self.capture.may_need_loop(self.division):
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
        nodes = [self.capture.graph.nodes[edge.node_id] for edge in self.capture.graph.topology.targets_at]
        return not self.shards and all(
            node.op_type == LEAF and running_pass.runs(node.grad_fn) for node in nodes
        )

    def own_scale(self, seed: Tensor | None) -> Tensor | None:
        """For a pass of our own in float16: that of the user's pass, or else the largest that does not overflow."""
        if not self._has_float16 or not self.count:
            return None
        if seed is not None and _LEAST_SEED <= (most := seed.abs().max()) <= _MOST_SEED:
            return most
        for scale in () if self.shards else _LOSS_SCALES:
            seed = self.ones * (scale / self.count)
            if all(part is None or part.isfinite().all() for part in self.capture.summed([seed])):
                return seed.max()
        return None


def is_uniform(seed: Tensor) -> bool:
    return bool(seed.min() == seed.max())
