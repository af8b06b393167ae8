"""Chooses the kernel for a product of two arrays."""

from __future__ import annotations

from itertools import pairwise

from exgrad.einsum import blas, kernels
from exgrad.einsum.cost import CALL, Cost
from exgrad.einsum.network import Indices
from exgrad.einsum.steps import VECTOR_LANES, Steps, Value, alignment

_LONG_ROW = 2**15  # entries that are worth a call of their own
_DEEP = 64  # times the longer side of its result, from which the sum of a matrix product is split


def summed_alone(steps: Steps, value: Value, kept: set[str]) -> Value:
    summed = [index for index in value.indices if index not in kept]
    if not summed:
        return value
    value, indices = steps.formed(value), tuple(index for index in value.indices if index in kept)
    return steps.add(kernels.Sum(value.dims(summed)), [value], indices, steps.pass_over(value.indices))


def contract(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """Their product, summed over the indices that are not kept."""
    left, right = steps.formed(left), steps.formed(right)
    shared = set(left.indices) & set(right.indices)
    summed = shared - kept
    if steps.count(summed) > 1 and steps.count(set(left.indices) ^ set(right.indices)) > 1:
        return _matmul(steps, left, right, shared - summed, summed)
    if summed and left == right and left.by_layout(left.indices)[-1] in summed:
        indices = tuple(index for index in left.indices if index in kept)
        kernel = kernels.SumOfSquares(alignment(left.indices, indices + left.by_layout(summed)), len(summed))
        return steps.add(kernel, [left, right], indices, steps.pass_over(left.indices))
    alike = len(shared) == len(left.indices) == len(right.indices)
    if alike and summed == set(left.by_layout(shared)[:1]) and len(summed) == 1 and steps.on_cpu:
        order = (*summed, *(index for index in left.indices if index in kept))
        if steps.count(order[1:]) >= _LONG_ROW:
            accumulate = kernels.Accumulate(alignment(left.indices, order), alignment(right.indices, order))
            cost = steps.pass_over(left.indices, right.indices).beside(CALL.repeated(steps.count(summed)))
            return steps.add(accumulate, [left, right], order[1:], cost)
    every = (*left.indices, *(index for index in right.indices if index not in shared))
    if set(every) == set(steps.output):
        every = steps.output
    dims = tuple(dim for dim, index in enumerate(every) if index in summed)
    cost = steps.pass_over(left.indices, right.indices)
    if summed:
        cost = cost.beside(Cost(steps.count(every), 2 * steps.bytes(every), steps.bytes(every)))
    multiply = kernels.Multiply(alignment(left.indices, every), alignment(right.indices, every), dims)
    return steps.add(multiply, [left, right], tuple(index for index in every if index in kept), cost)


def _matmul(
    steps: Steps, left: Value, right: Value, batch_indices: set[str], summed_indices: set[str]
) -> Value:
    larger = max(left, right, key=lambda value: steps.count(value.indices))
    batch, summed = larger.by_layout(batch_indices), larger.by_layout(summed_indices)
    rows = left.by_layout(set(left.indices) - set(right.indices))
    columns = right.by_layout(set(right.indices) - set(left.indices))
    if _groups_of(steps.output, batch, columns, rows):
        left, right, rows, columns = right, left, columns, rows
    batch, rows, columns = _groups_of(steps.output, batch, rows, columns) or (batch, rows, columns)
    height, depth, width = steps.count(rows), steps.count(summed), steps.count(columns)
    if width % VECTOR_LANES and not height % VECTOR_LANES and depth >= 8 * max(height, width):
        # Whole vectors along the result's rows save more than transposing so small a result costs.
        left, right, rows, columns, height, width = right, left, columns, rows, width, height
    left_view, left_cost = _as_matrices(steps, left, batch, rows, summed)
    right_view, right_cost = _as_matrices(steps, right, batch, summed, columns)
    flops = Cost(2 * steps.count({*left.indices, *right.indices}))
    cost = flops.beside(left_cost).beside(right_cost)
    kernel: kernels.Kernel
    if steps.on_cpu and steps.count(batch) == 1 and depth >= _DEEP * max(height, width, _DEEP):
        kernel = kernels.DeepMatmul(left_view, right_view)
        cost = cost.beside(Cost(scratch=kernels.MOST_PARTS * steps.bytes(rows + columns)))
    else:
        roomy = steps.max_bytes >= 4 * blas.LARGEST_COPY
        kernel = kernels.Matmul(
            left_view, right_view, roomy and blas.suits_onednn(height, depth, width, steps.dtype)
        )
    return steps.add(kernel, [left, right], batch + rows + columns, cost)


def _as_matrices(
    steps: Steps, value: Value, batch: Indices, rows: Indices, columns: Indices
) -> tuple[kernels.Matrices, Cost]:
    long = [index for index in value.indices if steps.sizes[index] > 1]
    stride = dict(zip(value.indices, value.strides, strict=True))
    innermost = value.by_layout(long)[-1]
    transposed = innermost in rows
    if transposed:
        rows, columns = columns, rows
    viewable = stride[innermost] == 1 and all(
        stride[outer] == stride[inner] * steps.sizes[inner]
        for group in (batch, rows, columns)
        for outer, inner in pairwise(index for index in group if index in long)
    )
    size = steps.bytes(value.indices)
    view = kernels.Matrices(value.dims(batch + rows + columns), len(batch), len(rows), transposed)
    return view, Cost(0, size) if viewable else Cost(0, 4 * size, size)


def _groups_of(output: Indices, *groups: Indices) -> list[Indices] | None:
    """The groups with their indices in the output's order, if the output is one group after the other."""
    ordered = [tuple(index for index in output if index in group) for group in groups]
    return ordered if sum(ordered, ()) == output and len(output) == sum(map(len, groups)) else None
