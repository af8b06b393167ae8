"""What a capture found out besides the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from exgrad.capture.mixing import ACROSS_EXAMPLES
from exgrad.capture.slow import Findings
from exgrad.first_order.trees import Leaf
from exgrad.graph.topology import Edge


class Provenance(NamedTuple):
    """It answers by name, and so also serves any choice among the capture's parameters."""

    leaves: Sequence[Leaf] = ()
    targets: Sequence[Edge | None] = ()  # where the graph has each of them
    findings: Findings = Findings(0)
    foreseen_mixing: str | None = None  # as ``how_examples_mix`` found before the pass

    @property
    def mixing(self) -> str | None:
        """How each loss depends on other examples, if it is known to."""
        return self.foreseen_mixing or (ACROSS_EXAMPLES if self.findings.mixes else None)

    def slow(self) -> set[Any]:
        return {self.leaves[at].name for at in self.findings.slow}

    def unused(self) -> set[Any]:
        return {leaf.name for leaf, edge in zip(self.leaves, self.targets, strict=True) if edge is None}
