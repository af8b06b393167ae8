"""The true Hessian's diagonal from first-order passes alone, where every curved node has a closed form.

A ReLU network that uses each weight once has Gauss-Newton's diagonal. Each smooth activation adds a term
that is diagonal at that activation, and so one signed column per unit for the layers further back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from torch import Tensor

from exgrad.capture import Capture
from exgrad.curvature.cost import Advance, Stage, chunks, columns_per_pass
from exgrad.curvature.local_hessians import CurvedInput, closed_form_input, curved_nodes, local_hessians
from exgrad.curvature.matrices import Matrices
from exgrad.curvature.summands import Summand, signed_squares
from exgrad.einsum.operands import Operand, map_operand
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.nodes import LEAF
from exgrad.graph.passes import is_hooked
from exgrad.graph.topology import Edge, positions_in
from exgrad.ops.base import OPS, SHARED, LocalHessian


def closed_form_stages(matrices: Matrices, capture: Capture, ones: Tensor) -> tuple[list[Stage], list[int]]:
    """With the positions of the parameters that they leave out."""
    curved, everything = curved_nodes(capture.graph), (1 << len(matrices.leaves)) - 1
    inputs, covered, uncurved = {}, everything, everything
    for node_id, targets in curved.items():
        uncurved &= ~targets
        if given := closed_form_input(capture, node_id, targets):
            inputs[node_id] = given
        else:
            covered &= ~targets
    inputs = {node_id: given for node_id, given in inputs.items() if curved[node_id] & covered}
    # A column for each entry of the parameters may be less work.
    entries = sum(matrices.leaves[at].size for at in positions_in(covered))
    if sum(given.size for given in inputs.values()) > matrices.count * entries:
        covered, inputs = uncurved, {}
    stages: list[Stage] = []
    for node_id, local in local_hessians(capture, ones, inputs).items():
        node = ClosedNode(matrices, capture, inputs[node_id], local)
        stages += node.stages(capture.graph.nodes[node_id].name, positions_in(curved[node_id] & covered))
    return stages, list(positions_in(everything & ~covered))


class ClosedNode(NamedTuple):
    """The diagonal of one curved node's Jᵀ·Z·J."""

    matrices: Matrices
    capture: Capture
    given: CurvedInput
    local: LocalHessian

    def stages(self, name: str, positions: Sequence[int]) -> Iterator[Stage]:
        below = {at: self._below([at]) for at in positions if self.local.diagonal is not None}
        if direct := {at: capture for at, capture in below.items() if _has_saved_jacobian(capture)}:
            work = f"{name}: one for each parameter of the layer before it"
            yield Stage(work, len(direct), partial(self._directly, direct))
        if further := [at for at in positions if at not in direct]:
            work = f"{name}: one for each entry of an example's input"
            columns = self.local.signs.numel() // self.matrices.count
            yield Stage(work, columns, partial(self.by_columns, further))

    def by_columns(self, positions: Sequence[int], advance: Advance = lambda _: None) -> Iterator[Summand]:
        """From a pass for each column of Z's square root."""
        matrices, below = self.matrices, self._below(positions)
        sqrt = self.given.sqrt(self.local, matrices.count, matrices.dtype)
        for chunk in chunks(len(sqrt.signs), columns_per_pass(below, matrices.dtype.itemsize), advance):
            seeds, signs = sqrt.take(chunk), sqrt.signs[chunk]
            yield from signed_squares(matrices.run(below, [seeds], positions, columns=True), signs)

    def _directly(self, captures: Mapping[int, Capture], advance: Advance) -> Iterator[Summand]:
        """Σ_k Z_kk·J_k² in one pass, for the layer just before an activation: its gradient, with J squared."""
        assert self.local.diagonal is not None
        for position, below in captures.items():
            gradient = self.matrices.run(below, [self.local.diagonal], [position]).get(position)
            if gradient and len(gradient.terms) == 1 and isinstance(gradient.terms[0].operands[0], Tensor):
                delta, *jacobian = gradient.terms[0].operands
                term = gradient.terms[0]._replace(operands=(delta, *map(_squared, jacobian)))
                yield Summand(position, None, EinsumSum([term]))
            else:
                yield from self.by_columns([position])
            advance(1)

    def _below(self, positions: Sequence[int]) -> Capture:
        targets = [self.matrices.tensors[at] for at in positions]
        return self.capture.below(self.given.edge, self.given.stride, targets)


def _squared(operand: Operand) -> Operand:
    return map_operand(operand, lambda tensor: tensor.square() if tensor.is_floating_point() else tensor)


def _has_saved_jacobian(capture: Capture) -> bool:
    """Whether each entry of the Jacobian from the graph's one target is a single saved number, or zero or one."""
    graph, topology = capture.graph, capture.graph.topology
    if topology.op_types[0] != LEAF or (capture.count > 1 and capture.states[Edge(0, 0)] is not SHARED):
        return False
    products = 0
    for node_id, node in list(enumerate(graph.nodes))[1:]:
        (slot, edge), *others = topology.inputs[node_id]
        op = OPS[node.op_type]
        only_moves = op.view is not None and prod(graph.shape(edge)) == prod(node.shapes[0])
        if others or not (only_moves or (op.saves_jacobian and op.saves_jacobian(node, slot))):
            return False
        products += not only_moves
    hooked = (is_hooked(graph, edge, capture.targets[0].device) for edge in topology.downwards)
    return products == 1 and not any(hooked)
