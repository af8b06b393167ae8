"""From a rule's term, which sums over the batch, to one that keeps the examples apart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.expression import Einsum, Factor, Indices, unused_name
from exgrad.einsum.memory import to_device
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.operands import Operand, map_operand
from exgrad.einsum.segments import Segments
from exgrad.graph.nodes import Shape
from exgrad.ops.base import Table, Term
from exgrad.ops.tables import NOBODY, collapse, reshaped
from exgrad.ownership.owners import Owners, as_table, locate

EXAMPLE, COLUMN, POSITION, ROW = "example", "column", "position", "own row"
# The einsum is None if its indices cannot express the owners. The flag says that the input has rows for the examples
# too, so that nothing is summed over them.
Separated: TypeAlias = tuple[Einsum | None, bool]


def separate(term: Term, owners: Owners, shape: Shape, count: int, leading: int) -> Separated:
    """The term with the example's index in its output, after the ``leading`` ones. ``shape`` is that of δ."""
    if count == 1:
        index = next((index for index in term.rows if _is_summed(term.einsum, index)), None)
        einsum = term.einsum.split(index, {EXAMPLE: 1, index: term.einsum.size(index)}) if index else None
        has_rows = False
    elif isinstance(owners, int) and term.sources is None and (place := locate(owners, term.shape, count)):
        einsum, has_rows = _by_stride(term, *place, count)
    else:
        einsum, has_rows = _by_table(term, reshaped(as_table(owners, shape, count), shape, term.shape), count)
    return einsum and einsum.keeping((*einsum.output[:leading], EXAMPLE, *einsum.output[leading:])), has_rows


def _is_summed(einsum: Einsum, index: str) -> bool:
    return index in einsum.summed and einsum.can_rearrange(index)


def _by_stride(term: Term, axis: int, inner: int, count: int) -> Separated:
    einsum, index, size = term.einsum, term.rows[axis], term.shape[axis]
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


def _by_table(term: Term, table: Table, count: int) -> Separated:
    """Multiply by one-hot rows that pick each row's example. No row is moved, and none is padded."""
    einsum, device = term.einsum, term.einsum.tensors()[0].device
    summed = [axis for axis, index in enumerate(term.rows) if _is_summed(einsum, index)]
    for axis in [*(axis for axis in range(table.ndim) if axis not in summed), *reversed(summed[1:])]:
        collapsed = collapse(table, axis) if table.shape[axis] > 1 else None
        table = table if collapsed is None else collapsed
    if term.sources is not None and len(table) > 1:
        table = table[term.sources]
    if term.sources is not None and table.size > len(table):
        return None, False
    names = tuple([index for index, size in zip(term.rows, table.shape, strict=True) if size > 1])
    if not names and summed:
        names = (term.rows[summed[0]],)
        table = np.full(einsum.size(names[0]), table.item())
    kept = set(names) & set(einsum.output)
    if not all(index in kept or _is_summed(einsum, index) for index in names):
        return None, False
    table = table.reshape(tuple(map(einsum.size, names)))
    if kept == set(names) or _is_a_bias(einsum, count):
        owners = OneHot(to_device(table, device), count)
        return einsum.times(owners, (*names, EXAMPLE)), bool(names) and kept == set(names)
    rows = einsum.rename({names[0]: ROW}) if len(names) == 1 else _flattened(einsum, names, kept)
    if rows is None:
        return None, False
    ids = table.reshape(-1)
    if len(claimed := np.flatnonzero(ids != NOBODY)) < len(ids):
        claimed = claimed if len(claimed) else np.arange(1)
        rows, ids = rows.select(ROW, to_device(claimed, device)), ids[claimed]
    return rows.times(Segments.of(ids, count, device), (ROW, EXAMPLE)), False


def _is_a_bias(einsum: Einsum, count: int) -> bool:
    """Whether adding up each example's rows takes one pass, and leaves fewer numbers than there are."""
    rows = np.prod([einsum.size(index) for index in einsum.summed])
    return bool(is_one_sweep(einsum) and rows >= count)


def _flattened(einsum: Einsum, names: Indices, kept: set[str]) -> Einsum | None:
    """With these indices as one index of rows. Segments put each row in its place along those that are ``kept``."""
    factors: list[Factor] = []
    sizes, device = tuple(map(einsum.size, names)), einsum.tensors()[0].device
    for operand, axes in einsum.factors():
        if set(axes) & set(names) - kept:
            if not (set(names) <= set(axes) and isinstance(operand, Tensor | OneHot)):
                return None
            plain = operand.plain() if isinstance(operand, Segments) else operand
            operand = map_operand(plain, partial(_as_rows, tuple(map(axes.index, names))))
            axes = (ROW, *(index for index in axes if index not in names))
        factors.append((operand, axes))
    places = dict(zip(names, np.indices(sizes).reshape(len(names), -1), strict=True))
    factors += [(Segments.of(places[i], einsum.size(i), device), (ROW, i)) for i in names if i in kept]
    return Einsum.of(einsum.output, *factors)


def _as_rows(dims: Shape, tensor: Tensor) -> Tensor:
    return tensor.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1)


def is_one_sweep(term: Einsum) -> bool:
    """Whether evaluating it takes one sweep over its largest tensor."""
    if term.inputs[-1][-1:] == (EXAMPLE,) and type(term.operands[-1]) is OneHot and len(term.operands) > 1:
        rest = Einsum(term.operands[:-1], term.inputs[:-1], ())  # rows that are added up by a table
        return not set(term.inputs[-1][:-1]) <= set(term.output) and is_one_sweep(rest)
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
        summed, kinds = set(term.summed), tuple([type(part) is Segments for part in term.operands])
        uniform = all(
            (isinstance(part, Tensor) or (type(part) is Segments and {axes[0]} == summed))
            and summed <= set(axes)
            for part, axes in term.factors()
        )
        layout = tuple(tuple(index for index in axes if index in output) for axes in term.inputs)
        groups.setdefault((layout, kinds) if uniform else number, []).append(term)
    return [group[0] if len(group) == 1 else _concatenated(group, dtype) for group in groups.values()]


def _concatenated(terms: list[Einsum], dtype: torch.dtype) -> Einsum:
    output = terms[0].output
    position = unused_name(POSITION, output)
    operands: list[Operand] = []
    inputs = []
    for number, (first, axes) in enumerate(terms[0].factors()):
        kept = [index for index in axes if index in output]
        inputs.append((position, *kept))
        if isinstance(first, Segments):
            ids = np.concatenate([cast(Segments, term.operands[number]).numbers() for term in terms])
            operands.append(Segments.of(ids, first.shape[1], first.base.device))
            continue
        pieces = []
        for term in terms:
            tensor, names = term.tensors()[number], term.inputs[number]
            tensor = tensor.permute([names.index(index) for index in (*term.summed, *kept)])
            pieces.append(tensor.reshape(-1, *tensor.shape[tensor.ndim - len(kept) :]).to(dtype))
        operands.append(torch.cat(pieces))
    if len(operands) == 1 and isinstance(operands[0], Tensor):
        return Einsum((operands[0].sum(0),), (inputs[0][1:],), output)
    return Einsum(tuple(operands), tuple(inputs), output)
