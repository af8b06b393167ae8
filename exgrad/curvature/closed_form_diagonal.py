"""The true Hessian's diagonal from first-order passes alone, where every curved node has a closed form.

A ReLU network is curved only in its loss, so its diagonal is Gauss-Newton's. Each smooth activation adds a term
that is diagonal at that activation, and so one signed column per unit for the layers further back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from torch import Tensor

from exgrad.capture import Capture
from exgrad.curvature.hessian_sqrt import exact_columns, sqrt_of
from exgrad.curvature.local_hessians import (
    CurvedInput,
    closed_form_input,
    curved_vertices,
    has_saved_jacobian,
    local_hessians,
)
from exgrad.curvature.matrices import DiagonalPart, Matrices, columns_per_pass, diagonal_of_columns
from exgrad.curvature.progress import Progress
from exgrad.einsum.operands import map_operand
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.topology import positions_in


class ClosedFormDiagonal:
    """It covers the parameters at ``positions``, with so many ``columns``."""

    def __init__(self, matrices: Matrices, capture: Capture, ones: Tensor) -> None:
        self._matrices, self._capture, self._ones = matrices, capture, ones
        curved, leaves = curved_vertices(capture.graph), matrices.layout.leaves
        inputs = {vertex: found for vertex in curved if (found := closed_form_input(capture, vertex))}
        covered = flat = (1 << len(leaves)) - 1
        for vertex, targets in curved.items():
            flat &= ~targets
            covered &= covered if vertex in inputs else ~targets
        self._inputs = {vertex: found for vertex, found in inputs.items() if curved[vertex] & covered}
        self.columns = sum(
            prod(capture.graph.shape(found.link)) // matrices.count for found in self._inputs.values()
        )
        if self.columns > sum(
            leaves[at].size for at in positions_in(covered)
        ):  # a column per entry is less work
            covered, self._inputs, self.columns = flat, {}, 0
        self.positions = set(positions_in(covered))
        self._curved_in = {vertex: list(positions_in(curved[vertex] & covered)) for vertex in self._inputs}

    def parts(self, progress: Progress) -> Iterator[DiagonalPart]:
        matrices, dtype = self._matrices, self._matrices.layout.working
        for vertex, local in (
            local_hessians(self._capture, self._ones, self._inputs) if self._inputs else {}
        ).items():
            given, further = self._inputs[vertex], []
            for position in self._curved_in[vertex]:
                if (part := self._directly(given, local.diagonal, position)) is None:
                    further.append(position)
                else:
                    yield part
            columns = exact_columns(sqrt_of(local, given.stride, matrices.count, dtype))
            if not further:
                progress.skip(columns.width)
                continue
            below = self._below(given, further)
            for chunk in progress.over(columns.width, columns_per_pass(below, dtype.itemsize)):
                seeds, signs = columns.take(chunk)
                yield from diagonal_of_columns(matrices.capture(below, [seeds], further, columns=True), signs)

    def _below(self, given: CurvedInput, positions: Sequence[int]) -> Capture:
        return self._capture.below(given.link, given.stride, [self._matrices.tensors[at] for at in positions])

    def _directly(self, given: CurvedInput, diagonal: Tensor | None, position: int) -> DiagonalPart | None:
        """Σ_k Z_kk·J_k² in one pass, for the layer just before an activation: its gradient, with J squared."""
        if diagonal is None or not has_saved_jacobian(below := self._below(given, [position])):
            return None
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
