"""Products of two arrays that are matrix products: their kernels, and how the planner lays them out."""

from __future__ import annotations

from itertools import pairwise
from math import gcd

import torch
from torch import Tensor

from exgrad.einsum import onednn
from exgrad.einsum.cost import Cost
from exgrad.einsum.expression import Indices
from exgrad.einsum.steps import Kernel, Steps, Value, put, regroup, shape_of

_DEEP = 64  # times the longer side of its result, from which the sum of a matrix product is split
_MOST_PARTS = 16  # that a deep sum is split into
_GROUP_ENTRIES = 2**15  # of small products that are computed together and then copied
_FEWEST_TOGETHER = 16


def matmul(steps: Steps, left: Value, right: Value, kept: set[str], summed: set[str]) -> Value:
    """``kept`` and ``summed`` are the indices that both have."""
    larger = max(left, right, key=lambda value: steps.count(value.indices))
    batch = larger.by_layout(kept)
    rows = left.by_layout(set(left.indices) - set(right.indices))
    columns = right.by_layout(set(right.indices) - set(left.indices))
    if _groups_of(steps.output, batch, columns, rows):
        left, right = right, left
        rows, columns = columns, rows
    batch, rows, columns = _groups_of(steps.output, batch, rows, columns) or (batch, rows, columns)
    first, first_cost = _as_matrices(steps, left, batch, rows, larger.by_layout(summed))
    second, second_cost = _as_matrices(steps, right, batch, larger.by_layout(summed), columns)
    cost = Cost(2 * steps.count({*left.indices, *right.indices})).beside(first_cost).beside(second_cost)

    height, depth, width = map(steps.count, (rows, summed, columns))
    name = "matmul"
    if steps.budget.device.type == "cpu" and not batch and depth >= _DEEP * max(height, width, _DEEP):
        name = "split matmul"
        cost = cost.beside(Cost(scratch=_MOST_PARTS * steps.bytes(rows + columns)))
    elif onednn.is_faster(height, depth, width, steps.budget):
        name = "onednn matmul"
    plain: Kernel = torch.bmm if batch else torch.mm
    multiply = {"split matmul": _in_parts, "onednn matmul": onednn.product}.get(name, plain)
    shape = shape_of([left, right], batch + rows + columns)
    is_shaped = len(batch) <= len(rows) == len(columns) == 1

    def product(a: Tensor, b: Tensor) -> Tensor:
        result = multiply(first(a), second(b))
        return result if is_shaped else result.view(shape(a, b))

    def write(out: Tensor, add: bool, a: Tensor, b: Tensor) -> None:
        _write(out, add, first(a), second(b))

    writer = write if multiply is plain else None
    return steps.add(name, product, [left, right], batch + rows + columns, cost, writer)


def _write(out: Tensor, add: bool, left: Tensor, right: Tensor) -> None:
    try:
        matrices = out.view(*left.shape[:-1], right.shape[-1])
    except RuntimeError:  # a slice of the result whose rows are not evenly spaced
        put(out, add, (left @ right).view(out.shape))
        return
    together = _GROUP_ENTRIES // max(1, left.shape[-2] * right.shape[-1])
    if left.ndim == 2:
        matrices.addmm_(left, right, beta=int(add))
    elif matrices.is_contiguous() or not out.is_cpu or together < _FEWEST_TOGETHER:
        matrices.baddbmm_(left, right, beta=int(add))
    else:  # into a window of a larger array, torch makes a call for each matrix, which outlasts a small product
        for start in range(0, len(matrices), together):
            group = slice(start, start + together)
            put(matrices[group], add, torch.bmm(left[group], right[group]))


def _in_parts(left: Tensor, right: Tensor) -> Tensor:
    """One small matrix from a long sum. BLAS shares out only the result among threads, so here the sum is split."""
    parts = gcd(len(right), _MOST_PARTS), -1
    return torch.bmm(left.unflatten(1, parts).transpose(0, 1), right.unflatten(0, parts)).sum(0)


def _as_matrices(
    steps: Steps, value: Value, batch: Indices, rows: Indices, columns: Indices
) -> tuple[Kernel, Cost]:
    long = [index for index in value.indices if steps.sizes[index] > 1]
    stride = dict(zip(value.indices, value.strides, strict=True))
    innermost = value.by_layout(long)[-1]
    # A copy is fastest with the innermost axis kept innermost, and BLAS transposes for free.
    if innermost in rows:
        transposed, cost = _as_matrices(steps, value, batch, columns, rows)
        return lambda tensor: transposed(tensor).mT, cost
    groups = [batch, rows, columns] if batch else [rows, columns]
    viewable = stride[innermost] == 1 and all(
        stride[outer] == stride[inner] * steps.sizes[inner]
        for group in groups
        for outer, inner in pairwise(index for index in group if index in long)
    )
    size = steps.bytes(value.indices)
    return regroup(value.indices, *groups), Cost(0, size) if viewable else Cost(0, 4 * size, size)


def _groups_of(output: Indices, *groups: Indices) -> list[Indices] | None:
    """The groups with their indices in the output's order, if the output is one group after the other."""
    ordered = [tuple(index for index in output if index in group) for group in groups]
    return ordered if sum(ordered, ()) == output and len(output) == sum(map(len, groups)) else None
