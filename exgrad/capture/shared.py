"""Below the boundary: each example's gradient by a shared tensor, pulled back to the targets that it is made from."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from exgrad.capture import slow
from exgrad.capture.reading import Flow, Reading
from exgrad.capture.terms import merged
from exgrad.checks import require_memory
from exgrad.einsum.expression import Einsum, axis_names
from exgrad.einsum.operands import Operand
from exgrad.einsum.reshaping import reshape
from exgrad.einsum.sums import EinsumSum
from exgrad.graph.columns import for_each_column
from exgrad.graph.nodes import CUSTOM, Grads
from exgrad.graph.passes import Seeds, gradients_at, is_hooked
from exgrad.graph.topology import Edge
from exgrad.ops.base import OPS, piecewise_linear
from exgrad.ownership.structure import parameter_views

_MOST_TERMS, _MOST_FACTORS = 4, 4  # beyond these, planning products of terms costs more than it saves


def carry_down(reading: Reading, edge: Edge, terms: Sequence[Einsum]) -> list[Flow]:
    """The terms at an edge, through its node."""
    graph, topology = reading.graph, reading.graph.topology
    op_type = topology.op_types[edge.node_id]
    # A weight's transpose counts as the weight, which spares every linear layer these checks.
    is_plain = op_type == "T" and edge.node_id in parameter_views(topology)
    if not is_plain and (
        graph.has_complex_input(edge.node_id) or is_hooked(graph, edge, terms[0].tensors()[0].device)
    ):
        return _by_autograd(reading, edge, _added(reading, edge, terms))
    if OPS[op_type].view:
        inputs = topology.inputs[edge.node_id]
        return [Flow(below, reading.through_view(edge, slot, below, terms)) for slot, below in inputs]
    gradient = _added(reading, edge, terms)
    flows = _by_rule(reading, edge, gradient)
    return _by_autograd(reading, edge, gradient) if flows is None else flows


def _added(reading: Reading, edge: Edge, terms: Sequence[Einsum]) -> EinsumSum:
    shaped = [reshape(term, len(reading.leading), reading.graph.shape(edge)) for term in terms]
    return EinsumSum(merged(shaped, reading.dtype(edge)))


def _by_rule(reading: Reading, edge: Edge, gradient: EinsumSum) -> list[Flow] | None:
    """The rules serve here too, with the example as one of δ's leading axes. None if they decline."""
    node = reading.graph.nodes[edge.node_id]
    op = OPS[node.op_type]
    if op.rule is None or node.op_type == CUSTOM:  # a user's rule would take one example at a time
        return None
    delta: Operand = gradient
    if gradient.stored is not None:
        delta = gradient.stored
    elif prod(gradient.shape) <= max(tensor.numel() for tensor in gradient.tensors()):
        delta = gradient.dense(reading.dtype(edge), reading.options.max_bytes)
    elif not op.symbolic or not _is_simple(gradient):
        return None
    deltas = [delta if output == edge.output else None for output in range(len(node.shapes))]
    inputs = [
        (slot, below)
        for slot, below in reading.graph.topology.inputs[edge.node_id]
        if reading.is_wanted(below)
    ]
    uses = [reading.use(node, *given, deltas, reading.leading) for given in inputs]
    written = [op.rule(use) for use in uses]
    doubtful = [] if op.curvature is piecewise_linear else [term for terms in written for term in terms or ()]
    if None in written or not all(_is_finite(term.einsum, delta) for term in doubtful):
        return None
    return [
        Flow(
            below,
            [einsum for term in terms or () for einsum in _inlined(term.einsum, delta)],
            op.rule.__name__,
        )
        for (_, below), terms in zip(inputs, written, strict=True)
    ]


def _is_simple(gradient: EinsumSum) -> bool:
    return len(gradient.terms) <= _MOST_TERMS and all(
        len(t.operands) <= _MOST_FACTORS for t in gradient.terms
    )


def _is_finite(einsum: Einsum, delta: Operand) -> bool:
    """An infinite slope may be masked further down, which autograd does by selecting, where a product gives NaN."""
    return all(
        part.isfinite().all() for part in einsum.operands if isinstance(part, Tensor) and part is not delta
    )


def _inlined(einsum: Einsum, delta: Operand) -> list[Einsum]:
    """δ's terms in δ's place. The other factors are copied, since a step or a forward pass may change them."""
    others = [(operand, axes) for operand, axes in einsum.factors() if operand is not delta]
    if not isinstance(delta, EinsumSum) or len(others) == len(einsum.operands):
        return [einsum]
    rest = Einsum(tuple(operand for operand, _ in others), tuple(axes for _, axes in others), ()).map(
        Tensor.clone
    )
    (indices,) = [axes for operand, axes in einsum.factors() if operand is delta]
    return [term.relabel(indices, einsum.indices).join(rest, einsum.output) for term in delta.terms]


def _by_autograd(reading: Reading, edge: Edge, gradient: EinsumSum) -> list[Flow]:
    """In batched passes: one column for each example, or for each entry of the tensor if those are fewer."""
    graph, topology, leading = reading.graph, reading.graph.topology, reading.leading
    shape, lengths, dtype = graph.shape(edge), gradient.shape[: len(leading)], reading.dtype(edge)
    wanted = topology.below[edge.node_id] & ~reading.findings.needs_loop
    targets = [end for end, mask in topology.targets_at.items() if mask & wanted]
    entries = sum(prod(graph.shape(end)) for end in targets) + prod(shape)
    size = min(prod(lengths), prod(shape)) * entries * dtype.itemsize
    subject = (
        f"Carrying every example's gradient through {graph.nodes[edge.node_id].name}, which has no rule,"
    )
    require_memory(size, gradient.device, subject, "Use a smaller batch.")
    dense = gradient.dense(dtype, reading.options.max_bytes).reshape(*lengths, -1)
    # A product would spread a masked NaN.
    by_entry = prod(shape) < prod(lengths) and bool(dense.isfinite().all())
    seeds = torch.eye(prod(shape), dtype=dtype, device=gradient.device) if by_entry else dense
    # Zeros for the node's other outputs: group norm, for one, answers None unless it gets them all.
    others = [other for other in topology.outputs[edge.node_id] if other != edge]
    zeros = [
        (other, dense.new_zeros((), dtype=graph.dtype(other)).expand(graph.shape(other))) for other in others
    ]

    def run(column: Seeds) -> Grads:
        return gradients_at(graph, [*column, *zeros], targets)

    results = for_each_column(run, [(edge, seeds.reshape(-1, *shape).to(graph.dtype(edge)))])
    reading.findings.costs.append(
        (wanted, slow.batched_passes(graph.nodes[edge.node_id].name, seeds.numel() // prod(shape), size))
    )
    flows = []
    for target, result in zip(targets, results, strict=True):
        if result is None:
            continue
        axes = axis_names(result.ndim - 1)
        if by_entry:
            term = Einsum.of(leading + axes, (dense, (*leading, "entry")), (result, ("entry", *axes)))
        else:
            term = Einsum.stored(result.unflatten(0, lengths), leading + axes)
        flows.append(Flow(target, [term], "batched autograd", is_final=True))
    return flows
