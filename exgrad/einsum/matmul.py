"""Products of two arrays that are matrix products: their kernels, and how the planner lays them out."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.einsum import onednn
from exgrad.einsum.cost import VECTOR_LANES, Cost
from exgrad.einsum.expression import Indices
from exgrad.einsum.operands import Shape
from exgrad.einsum.steps import Alignment, Kernel, Steps, Value

_DEEP = 64  # times the longer side of its result, from which the sum of a matrix product is split
_MOST_PARTS = 16  # that a deep sum is split into
_GROUP_ENTRIES, _FEWEST_TOGETHER = 2**15, 16  # for small products that are computed together and then copied


class Matrices(NamedTuple):
    """Sees a tensor as a matrix, or a batch of them, copying it if its layout demands that."""

    order: Alignment
    batch: int  # how many of the ordered axes form the batch
    rows: int
    transposed: bool  # a copy is fastest with the innermost axis kept innermost; BLAS transposes for free

    def __call__(self, tensor: Tensor) -> tuple[Tensor, Shape, Shape, Shape]:
        """The matrices, and the shapes that went into their axes."""
        tensor = self.order(tensor)
        shape, middle = tuple(tensor.shape), self.batch + self.rows
        batch, rows, columns = shape[: self.batch], shape[self.batch : middle], shape[middle:]
        if not (len(batch) <= len(rows) == len(columns) == 1):
            tensor = tensor.reshape(*[prod(batch)] * bool(batch), prod(rows), prod(columns))
        return (tensor.mT, batch, columns, rows) if self.transposed else (tensor, batch, rows, columns)


@dataclass(frozen=True)
class Matmul(Kernel):
    left: Matrices
    right: Matrices

    def __call__(self, *inputs: Tensor) -> Tensor:
        left, batch, rows, _ = self.left(inputs[0])
        right, _, _, columns = self.right(inputs[1])
        product, shape = torch.bmm(left, right) if batch else torch.mm(left, right), batch + rows + columns
        return product if product.shape == shape else product.view(shape)

    def write(self, out: Tensor, add: bool, *inputs: Tensor) -> None:
        left, right = self.left(inputs[0])[0], self.right(inputs[1])[0]
        shape = *left.shape[:-1], right.shape[-1]
        try:
            matrices = out if out.shape == shape else out.view(shape)
        except RuntimeError:  # a slice of the result whose rows are not evenly spaced
            (out.add_ if add else out.copy_)((left @ right).view(out.shape))
            return
        together = _GROUP_ENTRIES // max(1, prod(shape[-2:]))
        if not self.left.batch:
            matrices.addmm_(left, right, beta=int(add))
        elif matrices.is_contiguous() or not out.is_cpu or together < _FEWEST_TOGETHER:
            matrices.baddbmm_(left, right, beta=int(add))
        else:  # into a window of a larger array, torch makes a call for each matrix, which outlasts a small product
            for start in range(0, len(matrices), together):
                group = slice(start, start + together)
                (Tensor.add_ if add else Tensor.copy_)(matrices[group], torch.bmm(left[group], right[group]))

    @property
    def writes_directly(self) -> bool:
        return True


@dataclass(frozen=True)
class OneDnnMatmul(Kernel):
    left: Matrices
    right: Matrices

    def __call__(self, *inputs: Tensor) -> Tensor:
        left, batch, rows, _ = self.left(inputs[0])
        right, _, _, columns = self.right(inputs[1])
        products = list(map(onednn.product, left, right)) if batch else [onednn.product(left, right)]
        return (products[0] if len(products) == 1 else torch.stack(products)).view(batch + rows + columns)


@dataclass(frozen=True)
class DeepMatmul(Kernel):
    """One small matrix from a long sum. BLAS shares out only the result among threads, so here the sum is split."""

    left: Matrices
    right: Matrices

    def __call__(self, *inputs: Tensor) -> Tensor:
        left, batch, rows, _ = self.left(inputs[0])
        right, _, _, columns = self.right(inputs[1])
        left, right = (left[0], right[0]) if batch else (left, right)
        parts = gcd(len(right), _MOST_PARTS), -1
        products = torch.bmm(left.unflatten(1, parts).transpose(0, 1), right.unflatten(0, parts))
        return products.sum(0).view(batch + rows + columns)


def matmul(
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
    cost = Cost(2 * steps.count({*left.indices, *right.indices})).beside(left_cost).beside(right_cost)
    kernel: Kernel = Matmul(left_view, right_view)
    if (
        steps.budget.device.type == "cpu"
        and steps.count(batch) == 1
        and depth >= _DEEP * max(height, width, _DEEP)
    ):
        kernel = DeepMatmul(left_view, right_view)
        cost = cost.beside(Cost(scratch=_MOST_PARTS * steps.bytes(rows + columns)))
    elif onednn.is_faster(height, depth, width, steps.budget):
        kernel = OneDnnMatmul(left_view, right_view)
    return steps.add(kernel, [left, right], batch + rows + columns, cost)


def _as_matrices(
    steps: Steps, value: Value, batch: Indices, rows: Indices, columns: Indices
) -> tuple[Matrices, Cost]:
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
    view = Matrices(Alignment.of(value.indices, batch + rows + columns), len(batch), len(rows), transposed)
    return view, Cost(0, size) if viewable else Cost(0, 4 * size, size)


def _groups_of(output: Indices, *groups: Indices) -> list[Indices] | None:
    """The groups with their indices in the output's order, if the output is one group after the other."""
    ordered = [tuple(index for index in output if index in group) for group in groups]
    return ordered if sum(ordered, ()) == output and len(output) == sum(map(len, groups)) else None
