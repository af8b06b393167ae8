"""What the steps that read one backward pass work with, and what they give back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from exgrad.capture.division import Division
from exgrad.capture.slow import Findings, SlowReason
from exgrad.capture.terms import COLUMN, EXAMPLE
from exgrad.checks import working_dtype
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.einsum.expression import Einsum, Indices
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.nodes import Node, SavedTensors
from exgrad.graph.topology import Edge
from exgrad.ops.base import OPS, NodeInput, ParameterUse


class Options(NamedTuple):
    create_graph: bool = False
    columns: bool = False  # the seeds have a leading axis, which the results keep, before the example's
    strict: bool = False  # take no loop; if one is needed, only the reasons for it are of use
    max_bytes: int = DEFAULT_MAX_BYTES
    report: Callable[[dict[int, SlowReason]], None] = lambda reasons: None  # called before their loops


class Captured(NamedTuple):
    gradients: list[EinsumSum | None]  # for each target, as a consumer gets them, or None for zero
    findings: Findings


class Flow(NamedTuple):
    """Terms of each example's gradient by the tensor at ``edge``."""

    edge: Edge
    terms: Sequence[Einsum]
    rule: str = ""  # what made them, for ``explain``. A view only passes them on, and has no name
    is_final: bool = False  # they are for the targets at this edge alone: those below it get their own


class Reading:
    def __init__(self, division: Division, options: Options) -> None:
        self.division, self.graph, self.count = division, division.graph, division.count
        self.options, self.findings = options, division.findings()
        self.saved_tensors = SavedTensors()
        # The indices that a δ has before those of its tensor, and those that a term has.
        self.columns: Indices = (COLUMN,) if options.columns else ()
        self.leading: Indices = (*self.columns, EXAMPLE)

    def dtype(self, edge: Edge) -> torch.dtype:
        return working_dtype(self.graph.dtype(edge))

    def is_wanted(self, edge: Edge) -> bool:
        """Whether it leads to a target that is not left to the loop."""
        looped = self.findings.needs_loop
        return not looped or bool(self.graph.topology.reach(edge) & ~looped)

    def use(self, node: Node, slot: int, edge: Edge, deltas: Sequence[Any], leading: Indices) -> ParameterUse:
        shape = self.graph.shape(edge)
        return ParameterUse(node, slot, shape, 0, node.shapes[0], deltas, leading, self.saved_tensors)

    def through_view(self, output: Edge, slot: int, edge: Edge, terms: Sequence[Einsum]) -> list[Einsum]:
        """The terms for one input of a view, from those for one of its outputs."""
        node = self.graph.nodes[output.node_id]
        view = OPS[node.op_type].view
        given = NodeInput(node, slot, self.graph.shape(edge), output.output, node.shapes[output.output])
        return (
            [view(given, term, len(self.leading)) for term in terms] if view and 0 not in given.shape else []
        )
