"""Losses that hold a derivative which torch took with some saved statistic as a constant.

Its value is right, but its own derivative is not. It is no node, but primitive operations, told by their pattern.
"""

from __future__ import annotations

from functools import lru_cache

from exgrad.errors import ExgradError
from exgrad.graph.topology import Topology

_REDUCING = "Sum", "View", "UnsafeView"  # how many of these follow one another depends on the axes


@lru_cache(maxsize=256)
def refuse_wrong_derivatives(topology: Topology) -> None:
    for node_id, (op_type, inputs) in enumerate(zip(topology.op_types, topology.inputs, strict=True)):
        # From ``input - mean``, where the mean has no gradient.
        if (op_type == "Sub" and len(inputs) == 1) and (
            _after(topology, node_id, "Mul Mul Div")
            & _after(topology, node_id, "Mul Sum Mul Mul Add Mul Div")
        ):
            raise ExgradError(
                "The losses hold a second derivative through LayerNorm, InstanceNorm or BatchNorm, as a Laplacian "
                "does. Torch differentiates that as if the mean and variance were fixed, so the result would be wrong, "
                "and backward() is too. Take the derivatives with exgrad.input_gradients(..., create_graph=True), "
                "write the normalisation out as (x - mean) / sqrt(var + eps), or use GroupNorm or RMSNorm."
            )
        # From the direction v, whose norm has no gradient.
        if op_type == "WeightNormInterface" and any(
            _after(topology, edge.node_id, "Mul Sum Div") for slot, edge in inputs if slot == 0
        ):
            raise ExgradError(
                "The losses hold a gradient by weight_norm's parameters, as in meta-learning. Torch differentiates "
                "that as if the norm were fixed, so the result would be wrong, and backward() is too. Take that "
                "gradient with exgrad.gradients(..., create_graph=True), or write the weight out as g * v / v.norm()."
            )


def _after(topology: Topology, node_id: int, chain: str) -> set[int]:
    """Where this chain of operations on a node ends."""

    def users(node_ids: set[int], *op_types: str) -> set[int]:
        return {
            user for at in node_ids for user in topology.consumers[at] if topology.op_types[user] in op_types
        }

    found = {node_id}
    for op_type in chain.split():
        found = users(found, *(_REDUCING if op_type == "Sum" else [op_type]))
        while op_type == "Sum" and not (more := users(found, *_REDUCING)) <= found:
            found |= more
    return found
