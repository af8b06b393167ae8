"""The last resort for finding owners: weighted backward passes through the whole graph, with the real seeds.

It alone sees that examples do not mix where a mask has made the gradients between them zero.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.graph.calls import CallHook, Scope
from exgrad.graph.columns import generic
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Seeds, Stops, deltas_at, differentiate
from exgrad.graph.topology import Edge
from exgrad.ops import OPS
from exgrad.ops.base import Table
from exgrad.ops.unfusing import make_twice_differentiable
from exgrad.ownership.owners import on_device
from exgrad.ownership.structure import Ownership
from exgrad.ownership.weighting import ScalingTest, weights_for

_MOST_NOISE = 2**-7  # beyond the precision of TF32 and bfloat16, passes do not differ by rounding alone


class Verdicts(NamedTuple):
    owners: dict[Edge, Table]  # for each output of the owned nodes that has a gradient
    owned: set[int]  # the nodes in which no entry belongs to several examples
    passes: int


def probe(ownership: Ownership, seeds: Seeds, node_ids: Collection[int], second_order: bool) -> Verdicts:
    """A gradient that is zero here may not be so nearby: ``second_order`` holds its derivative to the same test."""
    graph, count = ownership.graph, ownership.count
    stops, device = Stops(graph.topology, node_ids), seeds[0][1].device
    weights, passes = weights_for(count, device), []
    examples = [
        on_device(o, seed.shape, count, device) for o, (_, seed) in zip(ownership.roots, seeds, strict=True)
    ]

    def run(weight: Tensor | None) -> dict[Edge, Tensor]:
        passes.append(3 if second_order else 1)
        weighted = [
            (edge, seed.detach() if weight is None else seed.detach() * weight[example].to(seed.dtype))
            for (edge, seed), example in zip(seeds, examples, strict=True)
        ]
        deltas = (_with_derivatives if second_order else _plain)(graph, weighted, stops)
        return {edge: torch.cat([d.real, d.imag]) if d.is_complex() else d for edge, d in deltas.items()}

    with Scope():
        for node in graph.nodes if ownership.split else ():  # then a batch norm's rows count as separate
            if (pools_batch := OPS[node.op_type].pools_batch) and pools_batch(node, None):
                CallHook(_row_by_row).attach(node.grad_fn.register_hook)
        if second_order:
            make_twice_differentiable(graph)
        plain = run(None)
        tests = {edge: [ScalingTest(delta, weights)] for edge, delta in plain.items()}
        for edge, again in run(None).items() if device.type != "cpu" else ():
            if again.ndim > 1:
                tests[edge].append(ScalingTest(plain[edge], weights, _noise(plain[edge], again)))
        for number, weight in enumerate(weights.values):
            for edge, delta in run(weight).items():
                for evidence in tests[edge]:
                    evidence.observe(number, delta)

    found = {edge: next((t for e in tests[edge] if (t := e.verdict()) is not None), None) for edge in tests}
    owned = set(node_ids) - {edge.node_id for edge, table in found.items() if table is None}
    owners = {edge: table for edge, table in found.items() if table is not None and edge.node_id in owned}
    return Verdicts(owners, owned, sum(passes))


def _noise(first: Tensor, second: Tensor) -> Tensor:
    """How far two equal passes may differ, as a share of a row's largest entry: what these two show, with room."""
    shares = (first - second).abs().amax(-1) / first.abs().amax(-1)
    least = 16 * min(torch.finfo(first.dtype).eps, torch.finfo(torch.float32).eps)
    return (8 * shares.nan_to_num(0).max()).clamp(least, _MOST_NOISE)


def _plain(graph: Graph, seeds: Seeds, stops: Stops) -> dict[Edge, Tensor]:
    return {
        Edge(node_id, output): delta[None]
        for node_id, deltas in deltas_at(graph, seeds, stops).items()
        for output, delta in enumerate(deltas)
        if delta is not None and delta.numel() and not delta._is_zerotensor()
    }


def _with_derivatives(graph: Graph, seeds: Seeds, stops: Stops) -> dict[Edge, Tensor]:
    """Each δ, stacked on its derivative along a random change of all that the graph depends on.

    By the symmetry of second derivatives, that is the gradient at the same place of ⟨gradient, change⟩.
    """
    deltas = _plain(graph, seeds, stops)
    with torch.enable_grad():
        outputs = [graph.torch_edge(edge) for edge, _ in seeds]
        gradients = differentiate(outputs, [seed for _, seed in seeds], graph.variables())
    varying = [gradient for gradient in gradients if gradient is not None and gradient.requires_grad]
    if not varying or not deltas:
        return deltas
    generator = torch.Generator().manual_seed(0)
    change = [
        torch.randn(gradient.shape, generator=generator, device="cpu").to(gradient) for gradient in varying
    ]
    derivatives = differentiate(varying, change, [graph.torch_edge(edge) for edge in deltas])
    return {
        edge: delta if derivative is None else torch.cat([delta, derivative[None]])
        for (edge, delta), derivative in zip(deltas.items(), derivatives, strict=True)
    }


def _row_by_row(gradients: Grads, deltas: Grads) -> Grads:
    """Stands in for a batch norm's backward: it spreads a gradient over its row, and no further."""
    if gradients[0] is None or (delta := deltas[0]) is None:
        return gradients
    weights = generic(delta.shape[1:], delta)
    return (delta * weights).sum(tuple(range(1, delta.ndim)), keepdim=True) * weights, *gradients[1:]
