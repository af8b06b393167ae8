"""Parameters that are worked on as one, since working on each alone would be all overhead.

Small stored gradients, such as those of biases and norm layers, become one long vector for each example. On an
accelerator, where each launch counts, the factors of layers of equal shape are stacked too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from exgrad.einsum.cost import prices_on
from exgrad.einsum.expression import Einsum
from exgrad.einsum.reshaping import reshape
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.parameter import ParameterGradients
from exgrad.first_order.trees import Layout, Leaf

_FEWEST_MEMBERS, _MOST_ENTRIES = 4, 2**15  # otherwise copying them takes longer than it saves
_LAYER = "stacked layer"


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
            # This also turns grad mode on, for gradients that have a graph.
            with torch._C._InferenceMode(False):
                joined = torch.cat([m if m.ndim == 2 else m.reshape(len(m), -1) for m in members.values()], 1)
            leaf = Leaf(None, (joined.shape[1],), dtype, device)
            array = EinsumSum.of(joined, ("example", "entry"))
            found = [g for g in found if g.position not in members]
            found.append(ParameterGradients(-1, leaf, array, max_bytes, tuple(members)))
    on_host = all(device.type == "cpu" for device in {leaf.device for leaf in layout.leaves})
    return found if on_host else _stacked(found, max_bytes)


def _stacked(parameters: list[ParameterGradients], max_bytes: int) -> list[ParameterGradients]:
    """The copies take up to ``max_bytes`` in all. Larger factors take longer to copy than their launches do."""
    groups: dict[object, list[ParameterGradients]] = {}
    room = max_bytes
    for g in parameters:
        term, key = g.array.terms[0], object()
        size = sum([tensor.nbytes for tensor in term.tensors()])
        is_stackable = len(g.array.terms) == 1 and term.is_plain and not g.members and g.array.stored is None
        if is_stackable and size <= min(room, 2 * prices_on(g.leaf.device).call_bytes):
            factors = tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in term.tensors()])
            key = term.inputs, term.output, factors, g.leaf._replace(name=None)
            room -= size
        groups.setdefault(key, []).append(g)
    found = []
    for first, *others in groups.values():
        if others:
            (term,), members = first.array.terms, [first, *others]
            with torch._C._InferenceMode(False):
                stacks = tuple(map(torch.stack, zip(*[g.array.tensors() for g in members], strict=True)))
            inputs = tuple([(_LAYER, *indices) for indices in term.inputs])
            array = EinsumSum([Einsum(stacks, inputs, (first.example, _LAYER, *first.axes))])
            leaf = first.leaf._replace(name=None, shape=(len(members), *first.leaf.shape))
            first = ParameterGradients(-1, leaf, array, max_bytes, tuple([g.position for g in members]))
        found.append(first)
    return found


def _one_layer(term: Einsum, number: int) -> Einsum:
    factors = [
        (cast(Tensor, part)[number], indices[1:]) if indices[:1] == (_LAYER,) else (part, indices)
        for part, indices in term.factors()
    ]
    return Einsum.of((term.output[0], *term.output[2:]), *factors)


def unbundled(layout: Layout, g: ParameterGradients) -> list[ParameterGradients]:
    """One for each parameter."""
    if not g.members:
        return [g]
    found, start = [], 0
    for number, position in enumerate(g.members):
        leaf = layout.leaves[position]
        if g.axes[0] == _LAYER:
            terms = [_one_layer(term, number) for term in g.array.terms]
        else:
            terms = [reshape(term, 1, leaf.shape) for term in g.array.narrow(1, start, leaf.size).terms]
        found.append(ParameterGradients(position, leaf, EinsumSum(terms), g.max_bytes))
        start += leaf.size
    return found


def by_position(layout: Layout, g: ParameterGradients, result: Tensor) -> dict[int, Tensor]:
    """A result that has the parameters' entries along its last axes, as a tensor of its own for each."""
    if not g.members:
        return {g.position: result}
    sizes = [layout.leaves[position].size for position in g.members]
    parts = torch.ops.aten.split_with_sizes_copy(result.flatten(-len(g.axes)), sizes, -1)
    return dict(zip(g.members, parts, strict=True))
