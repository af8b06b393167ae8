"""True Hessians. H_i·v_i is the per-example gradient of ⟨g_i, v_i⟩, so the core applied twice gives it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from exgrad.capture import Capture, Captured, Options
from exgrad.curvature.closed_form_diagonal import ClosedFormDiagonal
from exgrad.curvature.hessian_rows import HessianRows
from exgrad.curvature.matrices import (
    Arrays,
    DiagonalPart,
    Matrices,
    Samples,
    Vectors,
    columns_per_pass,
    entries_per_column,
)
from exgrad.curvature.plan import Stage, iteration
from exgrad.curvature.progress import Progress
from exgrad.curvature.propagation import Propagation
from exgrad.first_order.trees import Layout
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import CUSTOM
from exgrad.graph.topology import Mask
from exgrad.ops.base import OPS, piecewise_linear
from exgrad.ops.custom import require_twice_differentiable
from exgrad.ownership.owners import ONE_EACH


class Hessians(Matrices):
    def __init__(self, layout: Layout, tensors: Sequence[Tensor], losses: Tensor, capture: Capture) -> None:
        super().__init__(layout, tensors, len(losses))
        require_twice_differentiable(capture.graph)
        self.losses, self._ones, self._first = losses, torch.ones_like(losses), capture

    def separated(self) -> list[Matrices]:
        """Where examples mix, each is a batch of one, so that its second pass meets no other's graph."""
        return self._singles or [self]

    def products(self, vectors: Vectors) -> Arrays:
        slopes, second = self._slopes(vectors)
        return self.capture(second, [torch.ones_like(slopes)], self.everything, columns=False)

    def summed_product(self, vectors: Vectors) -> list[Tensor]:
        leaves = self.layout.leaves
        shared = [
            v
            for v, leaf in zip(vectors, leaves, strict=True)
            if isinstance(v, Tensor) and v.shape == leaf.shape
        ]
        if len(shared) == len(leaves):
            positions, second, copies = self._summed_gradient
            seeds = [shared[at].detach().to(leaves[at].device, leaves[at].dtype) for at in positions]
            found = second.summed(seeds, copies=copies)
        else:
            slopes, second = self._slopes(vectors)
            found = second.summed([torch.ones_like(slopes)])
        return [leaf.zeros() if part is None else part for leaf, part in zip(leaves, found, strict=True)]

    def diagonal(self) -> Iterator[DiagonalPart]:
        closed_form, rows = self._diagonal_work()
        total = sum(stage.passes for stage in closed_form.stages()) + sum(part.columns for part in rows)
        with Progress(total) as progress:
            yield from closed_form.parts(progress)
            for part in rows:
                yield from part.diagonal(progress)

    def samples(self, probes: int, seed: int) -> Samples:
        return Propagation(self, self._first, self._ones, probes, seed).samples()

    def squared_frobenius(self, position: int | None) -> Tensor:
        positions = self.everything if position is None else [position]
        rows = [part for at in positions for part in self._rows(at, positions)]
        with Progress(sum(part.stage("fro").passes for part in rows)) as progress:
            return sum((part.squared_frobenius(progress) for part in rows), self.zeros())

    def stages(self, quantity: str) -> list[Stage]:
        if self._singles:
            stages, again = self._singles[0].stages(quantity), self.count - 1
            looped = again * sum(stage.passes for stage in stages)
            return [*stages, Stage("all of these for each further example, on the slow path", looped)]
        if quantity == "spectral":
            return [iteration(self.layout.size, self.layout.working)]
        if quantity == "fro":
            return [
                part.stage(quantity) for at in self.everything for part in self._rows(at, self.everything)
            ]
        closed_form, rows = self._diagonal_work()
        return [*closed_form.stages(), *(part.stage(quantity) for part in rows)]

    def scratch_bytes(self, quantity: str) -> int:
        # The gradients' graph is about as large as the model's, and a second-order pass goes through both.
        itemsize = self.layout.working.itemsize
        graph = entries_per_column(self._first) * itemsize
        step = 1 if quantity == "spectral" else columns_per_pass(self._first, 2 * itemsize)
        return graph + 2 * graph * min(step, self.layout.size)

    def cheaper_call(self, quantity: str) -> str | None:
        outputs = ", outputs=logits" * (quantity == "fro")
        return None if quantity == "spectral" else f'estimate("{quantity}", probes=16{outputs})'

    def _rows(self, position: int, positions: Sequence[int]) -> list[HessianRows]:
        gradient = self._gradients[position]
        return [HessianRows(self, position, gradient, positions, self._reaches)] if gradient else []

    def _diagonal_work(self) -> tuple[ClosedFormDiagonal, list[HessianRows]]:
        closed_form = ClosedFormDiagonal(self, self._first, self._ones)
        others = [at for at in self.everything if at not in closed_form.positions]
        return closed_form, [part for at in others for part in self._rows(at, [at])]

    def _slopes(self, vectors: Vectors) -> tuple[Tensor, Capture]:
        """⟨g_i, v_i⟩, and a capture of it."""
        gradients = self._gradients
        with torch.enable_grad():
            slopes = self.inner(gradients, 1, vectors)
        return slopes, Capture([slopes], [ONE_EACH], self.count, self.tensors)

    @cached_property
    def _fast_gradients(self) -> Captured:
        return self._first.run([self._ones], Options(create_graph=True, strict=True))

    @cached_property
    def _gradients(self) -> Arrays:
        captured = self._fast_gradients
        if captured.findings.slow:
            self.report(captured.findings.slow)
            captured = self._first.run([self._ones], Options(create_graph=True))
        return captured.gradients

    @cached_property
    def _reaches(self) -> dict[int, Mask]:
        factors = [tensor for gradient in self._gradients if gradient for tensor in gradient.tensors()]
        topology = Graph(factors, self.tensors).topology
        pairs = zip(factors, topology.roots, strict=True)
        return {id(factor): topology.reach(root) if root else 0 for factor, root in pairs}

    @cached_property
    def _singles(self) -> list[Matrices]:
        if self._first.is_plainly_fast or not self._fast_gradients.findings.slow:
            return []
        self.report(self._fast_gradients.findings.slow)
        with torch.enable_grad():
            singles = [self.losses[row : row + 1] for row in range(self.count)]
        return [
            Hessians(self.layout, self.tensors, one, Capture([one], [ONE_EACH], 1, self.tensors))
            for one in singles
        ]

    @cached_property
    def _summed_gradient(self) -> tuple[list[int], Capture, bool]:
        """The parameters whose gradient varies, a capture of those, and whether its seeds need copies."""
        gradients = self._first.summed([self._ones], create_graph=True)
        varying = {at: part for at, part in enumerate(gradients) if part is not None and part.requires_grad}
        second = Capture(list(varying.values()), [ONE_EACH] * len(varying), 1, self.tensors)
        return list(varying), second, _exposes_seeds(second.graph, self._first.graph)


def _exposes_seeds(second: Graph, first: Graph) -> bool:
    """Whether a seed itself may reach the user's hooks or functions. Most first meet a product, and are then safe."""
    reached = {root.node_id for root in second.topology.roots if root}
    for node_id, node in reversed(list(enumerate(second.nodes))):
        if node_id in reached:
            if node.op_type == CUSTOM or node.grad_fn in first.grad_fns:
                return True
            op = OPS[node.op_type]
            inputs = second.topology.inputs[node_id]
            reached |= {
                edge.node_id
                for slot, edge in inputs
                if op.curvature is piecewise_linear or slot == op.added_slot
            }
    return False
