"""From a rule's term, which sums over the batch, to one that keeps the examples apart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from exgrad.einsum.expression import Einsum, Factor, Indices, unused_name
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.operands import Operand
from exgrad.ops.base import Term
from exgrad.ownership.owners import Owners, collapse, locate, rows_by_example

EXAMPLE, COLUMN, POSITION = "example", "column", "position"
# The einsum is None if its indices cannot express the owners. The flag says that the input has rows for the examples
# too, so that nothing is summed over them.
Separated: TypeAlias = tuple[Einsum | None, bool]


def separate(term: Term, owners: Owners, count: int, leading: int) -> Separated:
    """The term with the example's index in its output, after the ``leading`` ones."""
    if count == 1:
        index = next((index for index in term.rows if _is_summed(term.einsum, index)), None)
        einsum = term.einsum.split(index, {EXAMPLE: 1, index: term.einsum.size(index)}) if index else None
        has_rows = False
    elif isinstance(owners, int):
        einsum, has_rows = _by_stride(term, owners, count)
    else:
        einsum, has_rows = _by_table(term, owners.reshape(term.shape), count)
    return einsum and einsum.keeping((*einsum.output[:leading], EXAMPLE, *einsum.output[leading:])), has_rows


def _is_summed(einsum: Einsum, index: str) -> bool:
    return index in einsum.summed and einsum.can_rearrange(index)


def _by_stride(term: Term, stride: int, count: int) -> Separated:
    place, einsum = locate(stride, term.shape, count), term.einsum
    if place is None:
        return None, False
    index, inner, size = term.rows[place[0]], place[1], term.shape[place[0]]
    if index not in einsum.indices or not einsum.can_rearrange(index):
        return None, False
    parts = {f"{index}_outer": size // inner // count} if size > inner * count else {}
    parts[EXAMPLE] = count
    if inner > 1:
        parts[POSITION] = inner
    einsum = einsum.split(index, parts)
    if EXAMPLE not in einsum.output:
        return einsum, False
    own_row = OneHot(torch.arange(count, device=einsum.tensors()[0].device), count)
    output = tuple("own_row" if name == EXAMPLE else name for name in einsum.output)
    return einsum.times(own_row, (EXAMPLE, "own_row")).keeping(output), True


def _by_table(term: Term, owners: Tensor, count: int) -> Separated:
    """Gather each example's rows, padded with zeros to the most that any has."""
    einsum = term.einsum
    summed = [dim for dim, index in enumerate(term.rows) if _is_summed(einsum, index)]
    for dim in [*(dim for dim in range(owners.ndim) if dim not in summed), *reversed(summed[1:])]:
        collapsed = collapse(owners, dim) if owners.shape[dim] > 1 else None
        owners = owners if collapsed is None else collapsed
    if (
        summed
        and owners.numel() > owners.shape[summed[0]]
        and (collapsed := collapse(owners, summed[0])) is not None
    ):
        owners = collapsed
    varying = [dim for dim, size in enumerate(owners.shape) if size > 1]
    gathered = [dim for dim in varying if dim in summed] or ([] if varying else summed[:1])
    kept = [dim for dim in varying if dim not in summed]
    if not gathered:
        return None, bool(kept) and all(term.rows[dim] in einsum.output for dim in kept)
    names, kept_names = [term.rows[dim] for dim in gathered], tuple(term.rows[dim] for dim in kept)
    touched = [(part, axes) for part, axes in einsum.factors() if set(names) & set(axes)]
    simple = len(gathered) == 1 and not kept
    if not simple and not all(
        isinstance(part, Tensor | OneHot) and set(kept_names) <= set(axes) for part, axes in touched
    ):
        return None, False

    rest = [dim for dim in range(owners.ndim) if dim not in kept + gathered]
    table = owners.permute(kept + gathered + rest).reshape(prod(term.shape[dim] for dim in kept), -1)
    rows, present = rows_by_example(table, count)
    shape = (*(term.shape[dim] for dim in kept), count, rows.shape[-1])
    indices, present = (*kept_names, EXAMPLE, POSITION), present.view(shape)
    if simple:
        einsum = einsum.select(names[0], rows.flatten()).split(
            names[0], {EXAMPLE: count, POSITION: shape[-1]}
        )
    else:
        places = dict(
            zip(names, torch.unravel_index(rows.view(shape), [term.shape[d] for d in gathered]), strict=True)
        )
        for dim, name in enumerate(kept_names):
            places[name] = torch.arange(shape[dim], device=rows.device).view(
                -1, *[1] * (len(shape) - dim - 1)
            )
        factors = [
            _picked(part, axes, places, indices) if set(names) & set(axes) else (part, axes)
            for part, axes in einsum.factors()
        ]
        einsum = Einsum.of(einsum.output, *factors)
    return _masked(einsum, present, indices), False


def _picked(operand: Operand, axes: Indices, places: dict[str, Tensor], indices: Indices) -> Factor:
    dims = [dim for dim, name in enumerate(axes) if name in places]

    def pick(tensor: Tensor) -> Tensor:
        return tensor.movedim(dims, list(range(len(dims))))[tuple(places[axes[dim]] for dim in dims)]

    picked = pick(operand) if isinstance(operand, Tensor) else operand.map(pick)
    return picked, (*indices, *(name for name in axes if name not in places))


def _masked(einsum: Einsum, present: Tensor, indices: Indices) -> Einsum:
    """Zero the padding in every tensor that has it, so that the factors also stand on their own."""
    operands, done = [], False
    for operand, axes in einsum.factors():
        if isinstance(operand, Tensor) and set(indices) <= set(axes):
            mask = present.permute([indices.index(name) for name in axes if name in indices])
            operand = torch.where(
                mask[tuple(slice(None) if name in indices else None for name in axes)], operand, 0
            )
            done = True
        operands.append(operand)
    einsum = einsum._replace(operands=tuple(operands))
    return einsum if done else einsum.times(present.float(), indices)


def is_one_pass(term: Einsum) -> bool:
    """Whether evaluating it takes one pass over its largest tensor."""
    return _has_one_full_factor(term.inputs, term.output) and term.is_plain


@lru_cache(maxsize=4096)
def _has_one_full_factor(inputs: tuple[Indices, ...], output: Indices) -> bool:
    return inputs != (output,) and max(map(len, inputs)) == len({index for axes in inputs for index in axes})


def merged(terms: Sequence[Einsum], dtype: torch.dtype) -> list[Einsum]:
    """Fewer terms with the same sum: the uses of one weight at many time steps become positions of one term."""
    if len(terms) == 1:
        return list(terms)
    output = terms[0].output
    groups: dict[object, list[Einsum]] = {}
    for number, term in enumerate(terms):
        term = term.relabel(output)
        summed = set(term.summed)
        uniform = all(isinstance(part, Tensor) and summed <= set(axes) for part, axes in term.factors())
        layout = tuple(tuple(index for index in axes if index in output) for axes in term.inputs)
        groups.setdefault(layout if uniform else number, []).append(term)
    return [group[0] if len(group) == 1 else _concatenated(group, dtype) for group in groups.values()]


def _concatenated(terms: list[Einsum], dtype: torch.dtype) -> Einsum:
    output = terms[0].output
    position = unused_name(POSITION, output)
    operands, inputs = [], []
    for number, axes in enumerate(terms[0].inputs):
        kept = [index for index in axes if index in output]
        pieces = []
        for term in terms:
            tensor, names = term.tensors()[number], term.inputs[number]
            tensor = tensor.permute([names.index(index) for index in (*term.summed, *kept)])
            pieces.append(tensor.reshape(-1, *tensor.shape[tensor.ndim - len(kept) :]).to(dtype))
        operands.append(torch.cat(pieces))
        inputs.append((position, *kept))
    if len(operands) == 1:
        return Einsum((operands[0].sum(0),), (inputs[0][1:],), output)
    return Einsum(tuple(operands), tuple(inputs), output)
