"""Gives unevaluated einsums other shapes, where possible by splitting their indices, which touches no number."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.cost import Budget
from exgrad.einsum.expression import Einsum, axis_names, unused_name
from exgrad.einsum.operands import Derived, Operand, Shape, materialize
from exgrad.einsum.segments import Segments, take_segments
from exgrad.einsum.sums import EinsumSum, split_index


class Reshaped(Derived):
    """The base with other trailing axes, where splitting indices cannot give them."""

    def materialize(self, budget: Budget) -> Tensor:
        return self.cut(materialize(self.base, budget).reshape(*self.shape[: self.free], *self.trailing))


def reshape(term: Einsum, leading: int, shape: Shape) -> Einsum:
    """The term with this shape after its ``leading`` axes."""
    if term.shape[leading:] == shape:
        return term
    names = term.output[:leading] + axis_names(len(shape))
    return _by_splitting(term, leading, shape) or Einsum.stored(
        Reshaped(EinsumSum([term]), leading, shape), names
    )


def with_common_shape(terms: Sequence[Einsum], leading: int, shape: Shape) -> Sequence[Einsum]:
    """Terms with equally many entries, in one shape whose axes split theirs and those of ``shape``."""
    shapes = {term.shape[leading:] for term in terms}
    if shapes <= {shape}:
        return terms
    common = common_shape(shape, *shapes)
    return [reshape(term, leading, shape if common is None else common) for term in terms]


def aligned(
    left: EinsumSum, right: EinsumSum, left_leading: int, right_leading: int
) -> tuple[EinsumSum, EinsumSum]:
    """Both with one shape after their leading axes."""
    shapes = left.shape[left_leading:], right.shape[right_leading:]
    if shapes[0] == shapes[1]:
        return left, right
    common = common_shape(*shapes) or shapes[0]
    return (
        EinsumSum([reshape(term, left_leading, common) for term in left.terms]),
        EinsumSum([reshape(term, right_leading, common) for term in right.terms]),
    )


def common_shape(*shapes: Sequence[int]) -> Shape | None:
    """The coarsest shape that splits every axis of these equally large ones, if there is one."""
    bounds = sorted({1, *(prod(shape[dim:]) for shape in shapes for dim in range(len(shape)))}, reverse=True)
    pairs = list(pairwise(bounds))
    return None if any(outer % inner for outer, inner in pairs) else tuple(a // b for a, b in pairs)


def interleaved(array: EinsumSum, dims: tuple[int, int] = (0, 1)) -> EinsumSum:
    """With two of its axes as one in front, along which the first of them varies fastest."""
    return EinsumSum([_interleaved_term(term, *(term.output[dim] for dim in dims)) for term in array.terms])


def _interleaved_term(term: Einsum, fast: str, slow: str) -> Einsum:
    device = term.tensors()[0].device
    if (taken := take_segments(term, slow)) and not any(slow in axes for axes in taken[0].inputs):
        (rest, row, ids), width = taken, term.size(fast)
        rest = _interleaved_term(rest.keeping(tuple(row if i == slow else i for i in term.output)), fast, row)
        ids = np.where(ids[:, None] < 0, -1, ids[:, None] * width + np.arange(width)).reshape(-1)
        rest = rest.times(Segments.of(ids, term.size(slow) * width, device), (row, slow))
        return rest.keeping((slow, *rest.output[1:]))
    positions = torch.arange(term.size(fast) * term.size(slow), device=device)
    factors = []
    for operand, axes in term.factors():
        if fast in axes and slow in axes:
            operand = _interleaved_operand(operand, (axes.index(fast), axes.index(slow)))
            axes = (slow, *(index for index in axes if index not in (fast, slow)))
        elif fast in axes:
            operand = operand.index_select(axes.index(fast), positions % term.size(fast))
            axes = tuple(slow if index == fast else index for index in axes)
        elif slow in axes:
            operand = operand.index_select(axes.index(slow), positions // term.size(fast))
        factors.append((operand, axes))
    return Einsum.of((slow, *(index for index in term.output if index not in (fast, slow))), *factors)


def _interleaved_operand(operand: Operand, dims: tuple[int, int]) -> Operand:
    if isinstance(operand, Tensor):
        return operand.movedim(dims, (1, 0)).flatten(0, 1)
    if isinstance(operand, Derived):
        return operand.changed(base=_interleaved_operand(operand.base, dims), free=operand.free - 1)
    assert isinstance(operand, EinsumSum)
    return interleaved(operand, dims)


def _by_splitting(term: Einsum, leading: int, shape: Shape) -> Einsum | None:
    # An index of length one may leave the output, since summing over it changes nothing.
    long = [index for index in term.output[leading:] if term.size(index) > 1]
    term = term.keeping((*term.output[:leading], *long))
    remaining = [size for size in shape if size > 1]
    for index in long:
        counts = [n for n in range(1, len(remaining) + 1) if prod(remaining[:n]) == term.size(index)]
        if not counts or (counts[0] > 1 and not term.can_rearrange(index)):
            return None
        if counts[0] > 1:
            term = split_index(term, index, remaining[: counts[0]])
        del remaining[: counts[0]]
    for dim, size in enumerate(shape, leading):
        if size == 1:
            term = _with_unit_axis(term, dim)
    return term


def _with_unit_axis(term: Einsum, dim: int) -> Einsum:
    name, factors = unused_name("unit", term.indices), list(term.factors())
    for number, (operand, axes) in enumerate(factors):
        if isinstance(operand, Tensor):
            factors[number] = operand.unsqueeze(0), (name, *axes)
            break
    else:
        factors.append((torch.ones(1, device=term.tensors()[0].device), (name,)))
    return Einsum.of((*term.output[:dim], name, *term.output[dim:]), *factors)
