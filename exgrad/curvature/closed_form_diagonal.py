"""The true Hessian's diagonal from first-order passes alone, where every curved node has a closed form.

A ReLU network that uses each weight once has Gauss-Newton's diagonal. Each smooth activation adds a term
that is diagonal at that activation, and so one signed column per unit for the layers further back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from exgrad.capture import Capture
from exgrad.curvature.hessian_sqrt import exact_columns, sqrt_of
from exgrad.curvature.local_hessians import (
    CurvedInput,
    closed_form_input,
    curved_nodes,
    has_saved_jacobian,
    local_hessians,
)
from exgrad.curvature.matrices import DiagonalPart, Matrices, columns_per_pass, diagonal_of_columns
from exgrad.curvature.plan import Stage
from exgrad.curvature.progress import Progress
from exgrad.einsum.operands import map_operand
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.topology import positions_in
from exgrad.ops.base import LocalHessian


class _Summand(NamedTuple):
    """One curved node's Jᵀ·Z·J."""

    name: str
    given: CurvedInput
    local: LocalHessian
    direct: dict[int, Capture]  # the parameters of the layer just before it
    further: list[int]


class ClosedFormDiagonal:
    """It covers the parameters at ``positions``."""

    def __init__(self, matrices: Matrices, capture: Capture, ones: Tensor) -> None:
        self._matrices, self._capture = matrices, capture
        curved, leaves = curved_nodes(capture.graph), matrices.layout.leaves
        inputs = {
            node_id: found
            for node_id in curved
            if (found := closed_form_input(capture, node_id, curved[node_id]))
        }
        covered = flat = (1 << len(leaves)) - 1
        for node_id, targets in curved.items():
            flat &= ~targets
            covered &= covered if node_id in inputs else ~targets
        inputs = {node_id: found for node_id, found in inputs.items() if curved[node_id] & covered}
        # A column for each entry of the parameters may be less work.
        if sum(given.size for given in inputs.values()) > matrices.count * sum(
            leaves[at].size for at in positions_in(covered)
        ):
            covered, inputs = flat, {}
        self.positions = set(positions_in(covered))
        self._summands = []
        for node_id, local in (local_hessians(capture, ones, inputs) if inputs else {}).items():
            given, positions = inputs[node_id], positions_in(curved[node_id] & covered)
            below = {at: self._below(given, [at]) for at in positions if local.diagonal is not None}
            direct = {at: part for at, part in below.items() if has_saved_jacobian(part)}
            further = [at for at in positions if at not in direct]
            self._summands.append(_Summand(capture.graph.nodes[node_id].name, given, local, direct, further))

    def stages(self) -> list[Stage]:
        stages = []
        for name, _, local, direct, further in self._summands:
            if direct:
                stages.append(Stage(f"{name}: one for each parameter of the layer before it", len(direct)))
            if further:
                stages.append(
                    Stage(
                        f"{name}: one for each entry of an example's input",
                        local.signs.numel() // self._matrices.count,
                    )
                )
        return stages

    def parts(self, progress: Progress) -> Iterator[DiagonalPart]:
        for _, given, local, direct, further in self._summands:
            for position, below in direct.items():
                if (part := self._directly(below, local.diagonal, position)) is None:
                    further = [*further, position]
                else:
                    yield part
                progress.skip(1)
            if further:
                yield from diagonal_by_columns(self._matrices, self._capture, given, local, further, progress)

    def _below(self, given: CurvedInput, positions: Sequence[int]) -> Capture:
        return self._capture.below(given.edge, given.stride, [self._matrices.tensors[at] for at in positions])

    def _directly(self, below: Capture, diagonal: Tensor | None, position: int) -> DiagonalPart | None:
        """Σ_k Z_kk·J_k² in one pass, for the layer just before an activation: its gradient, with J squared."""
        assert diagonal is not None
        gradient = self._matrices.capture(below, [diagonal], [position], columns=False)[position]
        if (
            gradient is None
            or len(gradient.terms) > 1
            or not isinstance(gradient.terms[0].operands[0], Tensor)
        ):
            return None
        delta, *jacobian = gradient.terms[0].operands
        squared = [
            map_operand(part, lambda t: t.square() if t.is_floating_point() else t) for part in jacobian
        ]
        return DiagonalPart(
            position, None, EinsumSum([gradient.terms[0]._replace(operands=(delta, *squared))])
        )


def diagonal_by_columns(
    matrices: Matrices,
    capture: Capture,
    given: CurvedInput,
    local: LocalHessian,
    positions: Sequence[int],
    progress: Progress,
) -> Iterator[DiagonalPart]:
    """That of one node's Jᵀ·Z·J, from a pass for each column of Z's square root."""
    dtype = matrices.layout.working
    columns = exact_columns(sqrt_of(local, given, matrices.count, dtype))
    below = capture.below(given.edge, given.stride, [matrices.tensors[at] for at in positions])
    for chunk in progress.over(columns.width, columns_per_pass(below, dtype.itemsize)):
        seeds, signs = columns.take(chunk)
        yield from diagonal_of_columns(matrices.capture(below, [seeds], positions, columns=True), signs)
