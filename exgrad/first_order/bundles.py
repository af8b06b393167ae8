"""Small stored gradients, such as those of biases and norm layers, as one long vector for each example.

A Transformer has twice as many of them as it has weights, and working on each alone is all overhead.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from exgrad.einsum.reshaping import reshape
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.parameter import ParameterGradients
from exgrad.first_order.trees import Layout, Leaf

_FEWEST_MEMBERS, _MOST_ENTRIES = 4, 2**15  # otherwise copying them takes longer than it saves


def bundled(layout: Layout, arrays: Sequence[EinsumSum | None], max_bytes: int) -> list[ParameterGradients]:
    """The gradients by all the parameters that have one, with the small ones of each dtype and device joined."""
    found = [
        ParameterGradients(position, layout.leaves[position], array, max_bytes)
        for position, array in enumerate(arrays)
        if array is not None
    ]
    small: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
    for g in found if len(found) > _FEWEST_MEMBERS else ():
        if (stored := g.array.stored) is not None and stored.numel() <= _MOST_ENTRIES:
            small.setdefault((g.leaf.dtype, g.leaf.device), {})[g.position] = stored
    for (dtype, device), members in small.items():
        if len(members) >= _FEWEST_MEMBERS:
            with torch._C._InferenceMode(
                False
            ):  # which also turns grad mode on, for gradients that have a graph
                joined = torch.cat([m if m.ndim == 2 else m.reshape(len(m), -1) for m in members.values()], 1)
            leaf, array = (
                Leaf(None, (joined.shape[1],), dtype, device),
                EinsumSum.of(joined, ("example", "entry")),
            )
            found = [g for g in found if g.position not in members]
            found.append(ParameterGradients(-1, leaf, array, max_bytes, tuple(members)))
    return found


def unbundled(layout: Layout, g: ParameterGradients) -> list[ParameterGradients]:
    """One for each parameter."""
    if not g.members:
        return [g]
    found, start = [], 0
    for position in g.members:
        leaf = layout.leaves[position]
        terms = [reshape(term, 1, leaf.shape) for term in g.array.narrow(1, start, leaf.size).terms]
        found.append(ParameterGradients(position, leaf, EinsumSum(terms), g.max_bytes))
        start += leaf.size
    return found


def by_position(layout: Layout, g: ParameterGradients, result: Tensor) -> dict[int, Tensor]:
    """A result that has the parameters' entries along its last axis, as a tensor of its own for each."""
    if not g.members:
        return {g.position: result}
    sizes = [layout.leaves[position].size for position in g.members]
    return dict(zip(g.members, torch.ops.aten.split_with_sizes_copy(result, sizes, -1), strict=True))
