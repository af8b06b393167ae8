"""Splits a Hessian into one summand for each curved node of the graph.

Take a differentiable backward pass, and *cut* it at some tensors x: set the gradient r that arrives at x aside, and
let it go on as a constant. With J the Jacobian of x, and g what is then left of the parameters' gradient,

    H = Σ Jᵀ·∂r/∂θ + ∂g/∂θ.

That holds for any cuts. We cut just below each curved node, so that ∂r/∂θ = Z·J for the node's local Hessian Z, and
g is constant unless a parameter is curved before it meets the examples, as in a penalty. What cannot reach the
diagonal, such as the block between two layers, is dropped.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce
from math import prod
from operator import or_
from typing import Any, TypeVar

from torch import Tensor

from exgrad.capture import Capture
from exgrad.curvature.local_hessians import CurvedInput, closed_form_input, curved_nodes
from exgrad.graph.calls import CallHook, Hook, Scope
from exgrad.graph.nodes import Grads
from exgrad.graph.topology import Edge, Mask
from exgrad.ops.base import OPS, Unowned, multilinear
from exgrad.ownership.structure import parameter_views

T = TypeVar("T")


class Cuts:
    """``closed`` has the nodes whose summand has a closed form, and ``unfinished`` the targets that g is curved in."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._topology = capture, capture.graph.topology
        self._curved = curved_nodes(capture.graph)
        self._sources = self._find_sources()
        self._walk(halves_shared=True)
        if self.unfinished:  # g then holds the other half of each block between a weight and its input
            self._walk(halves_shared=False)

    @property
    def are_open(self) -> bool:
        """Whether any summand has no closed form."""
        return any(self._weights.values())

    def during(self, run: Callable[[], T]) -> tuple[T, dict[Edge, Tensor]]:
        """The result of a backward pass with these cuts, and each r."""
        found: dict[Edge, Tensor] = {}
        with Scope():
            for node_id, node in enumerate(self._capture.graph.nodes):
                if self._topology.inputs[node_id]:
                    hook = partial(self._cut, node_id, found)
                    CallHook(partial(_attach_last, hook, node.grad_fn)).attach(node.grad_fn.register_prehook)
            return run(), found

    def _cut(self, node_id: int, found: dict[Edge, Tensor], results: Grads, _: Grads) -> Grads:
        changed = list(results)
        for slot, edge in self._topology.inputs[node_id]:
            if (result := results[slot]) is None or not result.requires_grad:
                continue
            weight, changed[slot] = self._weights[node_id, slot], result.detach()
            if weight == 2:
                result = 2 * result - result.detach()
            if weight and self._sources.get(edge) == edge:
                found[edge] = found[edge] + result if edge in found else result
            elif weight:
                changed[slot] = result
        return tuple(changed)

    def _walk(self, halves_shared: bool) -> None:
        """Down the graph, with the targets for which a gradient still carries some node's curvature."""
        topology = self._topology
        carried: dict[Edge, Mask] = defaultdict(int)
        self.closed: dict[int, CurvedInput] = {}
        self._weights: dict[tuple[int, int], int] = {}  # how often the derivative of a node's result counts
        for node_id in reversed(range(len(topology))):
            arriving = reduce(or_, [carried[edge] for edge in topology.outputs[node_id]], 0)
            own, kept = self._curved.get(node_id, 0), None
            if own and not arriving:
                given = closed_form_input(self._capture, node_id, own)
                if given is not None and given.edge in self._sources:
                    self.closed[node_id], own = given, 0
                else:
                    kept = self._half(node_id, own, halves_shared)
            for slot, edge in topology.inputs[node_id]:
                targets = (arriving | own) & topology.reach(edge) if kept in (None, slot) else 0
                self._weights[node_id, slot] = 2 if slot == kept else int(bool(targets))
                if self._sources.get(edge) != edge:
                    carried[edge] |= targets
        reaching = [carried[edge] & targets for edge, targets in topology.targets_at.items()]
        self.unfinished = reduce(or_, reaching, 0)

    def _half(self, node_id: int, own: Mask, halves_shared: bool) -> int | None:
        """The two blocks between a product's factors have one diagonal, so the cut at this slot can count twice."""
        op, topology = OPS[self._topology.op_types[node_id]], self._topology
        inputs = [(slot, edge) for slot, edge in topology.inputs[node_id] if slot != op.added_slot]
        factors = {slot: edge for slot, edge in inputs if own & topology.reach(edge)}
        owned = [slot for slot in reversed(factors) if factors[slot] in self._sources]
        if op.curvature is not multilinear or len(factors) != 2 or len(owned) < 2 - halves_shared:
            return None
        # Noise in the smaller factor has fewer directions to spread over.
        return min(owned, key=lambda slot: prod(self._capture.graph.shape(factors[slot])))

    def _find_sources(self) -> dict[Edge, Edge]:
        """For each tensor with rows for the examples, the one at which its gradient is cut.

        That is itself, unless it is a step within an activation that is written out in primitive operations.
        Their curvatures largely cancel, so they are cut as one, at their input.
        """
        graph, topology, states = self._capture.graph, self._topology, self._capture.states
        sources: dict[Edge, Edge] = {}
        for edge in topology.edges:
            shared = isinstance(states[edge], Unowned) or edge.node_id in parameter_views(topology)
            if shared or graph.dtype(edge).is_complex or 0 in graph.shape(edge):
                continue
            op = OPS[topology.op_types[edge.node_id]]
            first, *others = {sources.get(below) for _, below in topology.inputs[edge.node_id]} or {None}
            is_step = op.elementwise and edge not in topology.targets_at
            sources[edge] = first if is_step and first and not others else edge
        return sources


def _attach_last(hook: Hook, grad_fn: Any, _: Grads) -> None:
    """For this pass, and after the hook that replaces a fused node's results."""
    CallHook(hook).attach(grad_fn.register_hook)
