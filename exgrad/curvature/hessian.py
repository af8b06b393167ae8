"""True Hessians. H_i·v_i is the per-example gradient of ⟨g_i, v_i⟩, so the core applied twice gives it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from exgrad.capture import Capture, Captured, Options
from exgrad.curvature.closed_form_diagonal import closed_form_stages
from exgrad.curvature.cost import Stage, columns_per_pass, entries_per_column, iteration, run_stages
from exgrad.curvature.hessian_rows import HessianRows
from exgrad.curvature.matrices import Matrices, Samples, Vectors
from exgrad.curvature.propagation import propagated_samples
from exgrad.curvature.summands import Arrays, Summand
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

    def groups(self) -> list[tuple[slice, Matrices]]:
        """Where examples mix, each is a batch of one, so that its second pass meets no other's graph."""
        return [(slice(row, row + 1), one) for row, one in enumerate(self._singles)] or super().groups()

    def products(self, vectors: Vectors) -> Arrays:
        second, ones = self.slopes(self._gradients, vectors, self.tensors)
        return self.run(second, [ones], self.everything)

    def summed_product(self, vectors: Vectors) -> dict[int, Tensor]:
        if len(vectors) == len(self.leaves) and not self.stacks(vectors):
            positions, second, copies = self._summed_gradient
            seeds = [cast(Tensor, vectors[at]).detach().to(self.tensors[at]) for at in positions]
            found = second.summed(seeds, copies=copies)
        else:
            second, ones = self.slopes(self._gradients, vectors, self.tensors)
            found = second.summed([ones])
        return {at: self.leaves[at].zeros() if part is None else part for at, part in enumerate(found)}

    def diagonal(self) -> Iterator[Summand]:
        return run_stages(self.stages("diagonal"))

    def samples(self, probes: int, seed: int) -> Samples:
        return propagated_samples(self, self._first, self._ones, probes, seed)

    def squared_frobenius(self, positions: Sequence[int]) -> Tensor:
        return sum(run_stages(self._row_stages("fro", positions)), self.zeros())

    def stages(self, quantity: str) -> list[Stage]:
        if self._singles:
            stages = self._singles[0].stages(quantity)
            looped = (self.count - 1) * sum(stage.passes for stage in stages)
            return [*stages, Stage("all of these for each further example, on the slow path", looped)]
        if quantity == "spectral":
            return [iteration(self.layout.size, self.dtype)]
        if quantity == "fro":
            return self._row_stages(quantity, self.everything)
        stages, others = closed_form_stages(self, self._first, self._ones)
        return stages + [stage for at in others for stage in self._row_stages(quantity, [at])]

    def scratch_bytes(self, quantity: str) -> int:
        # The gradients' graph is about as large as the model's, and a second-order pass goes through both.
        graph = entries_per_column(self._first) * self.dtype.itemsize
        step = 1 if quantity == "spectral" else columns_per_pass(self._first, 2 * self.dtype.itemsize)
        return graph + 2 * graph * min(step, self.layout.size)

    def cheaper_call(self, quantity: str) -> str | None:
        outputs = ", outputs=logits" * (quantity == "fro")
        return None if quantity == "spectral" else f'estimate("{quantity}", probes=16{outputs})'

    def _row_stages(self, quantity: str, positions: Sequence[int]) -> list[Stage]:
        """For the diagonal block that these parameters span."""
        wanted = sum(1 << at for at in positions)

        def varies(tensor: Tensor) -> bool:
            return bool(self._reaches[id(tensor)] & wanted)

        used = {at: self._gradients[at] for at in positions if at in self._gradients}
        return [HessianRows(self, at, g, positions, varies).stage(quantity) for at, g in used.items()]

    @cached_property
    def _fast_gradients(self) -> Captured:
        return self._first.run([self._ones], Options(create_graph=True, strict=True))

    @cached_property
    def _gradients(self) -> Arrays:
        if self._fast_gradients.findings.slow:
            return self.run(self._first, [self._ones], self.everything, create_graph=True)
        return {at: array for at, array in enumerate(self._fast_gradients.gradients) if array}

    @cached_property
    def _reaches(self) -> dict[int, Mask]:
        """The parameters that each tensor in the gradients depends on, by its identity."""
        factors = [tensor for gradient in self._gradients.values() for tensor in gradient.tensors()]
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
        layout, tensors = self.layout, self.tensors
        return [Hessians(layout, tensors, one, Capture([one], [ONE_EACH], 1, tensors)) for one in singles]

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
            for slot, edge in second.topology.inputs[node_id]:
                if op.curvature is piecewise_linear or slot == op.added_slot:
                    reached.add(edge.node_id)
    return False
