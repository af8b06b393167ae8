"""The steps that a plan is made of.

A kernel knows axes by position only. So two steps that differ just in their index names are equal, and run
once, and one kernel serves slices of any size.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from math import gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.einsum import blas
from exgrad.einsum.operands import OneHot, Shape, row_major_strides
from exgrad.einsum.patches import Geometry, Patches

_LONGEST_RUNNING_SUM = 2**14  # vector_norm adds in sequence, so longer rows lose digits in float32
MOST_PARTS = 16  # that a deep sum is split into


class Kernel(ABC):
    @abstractmethod
    def __call__(self, *inputs: Any) -> Tensor: ...

    def write(self, out: Tensor, add: bool, *inputs: Any) -> None:
        """Put the result into ``out``, or add it; where the kernel can, with no array in between."""
        (out.add_ if add else out.copy_)(self(*inputs))

    @property
    def writes_directly(self) -> bool:
        """Whether ``write`` needs no array in between, so that one array can serve slice after slice."""
        return False


class Alignment(NamedTuple):
    """Reorders a tensor's axes and inserts axes of length one, for broadcasting."""

    order: Shape | None
    inserted: Shape

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.order is not None:
            tensor = tensor.permute(self.order)
        for dim in self.inserted:
            tensor = tensor.unsqueeze(dim)
        return tensor


class Matrices(NamedTuple):
    """Sees a tensor as a batch of matrices, copying it if its layout demands that."""

    order: Shape
    batch: int  # how many of the ordered axes form the batch
    rows: int
    transposed: bool  # a copy is fastest with the innermost axis kept innermost; BLAS transposes for free

    def __call__(self, tensor: Tensor) -> tuple[Tensor, Shape, Shape, Shape]:
        tensor = tensor.permute(self.order)
        shape, middle = tuple(tensor.shape), self.batch + self.rows
        batch, rows, columns = shape[: self.batch], shape[self.batch : middle], shape[middle:]
        tensor = tensor.reshape(prod(batch), prod(rows), prod(columns))
        return (tensor.mT, batch, columns, rows) if self.transposed else (tensor, batch, rows, columns)


@dataclass(frozen=True)
class Form(Kernel):
    dtype: torch.dtype
    max_bytes: int
    directly: bool

    @property
    def writes_directly(self) -> bool:
        return self.directly

    def write(self, out: Tensor, add: bool, *inputs: Any) -> None:
        if self.directly and not add:
            inputs[0].form(self.dtype, self.max_bytes, out)
        else:
            super().write(out, add, *inputs)

    def __call__(self, *inputs: Any) -> Tensor:
        (operand,) = inputs
        result: Tensor
        result = (
            operand.to(self.dtype)
            if isinstance(operand, Tensor)
            else operand.form(self.dtype, self.max_bytes)
        )
        return result


@dataclass(frozen=True)
class Sum(Kernel):
    dims: Shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sum(self.dims)


@dataclass(frozen=True)
class SumOfSquares(Kernel):
    """Over the last ``summed`` axes in this order, the very last being innermost. Makes no array of squares."""

    order: Alignment
    summed: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        tensor = self.order(inputs[0])
        # vector_norm is fast along one contiguous row, and has no second derivative at zero.
        merged, length = 0, 1
        for size, stride in zip(tensor.shape[: -self.summed - 1 : -1], tensor.stride()[::-1], strict=False):
            if (size > 1 and stride != length) or length * size > _LONGEST_RUNNING_SUM:
                break
            merged, length = merged + 1, length * size
        if length == 1 or tensor.requires_grad:
            return (tensor * tensor).sum(tuple(range(-self.summed, 0)))
        squares: Tensor = torch.linalg.vector_norm(tensor.flatten(-merged) if merged > 1 else tensor, dim=-1)
        squares.mul_(squares)
        return squares if merged == self.summed else squares.sum(tuple(range(merged - self.summed, 0)))


@dataclass(frozen=True)
class Multiply(Kernel):
    left: Alignment
    right: Alignment
    summed: Shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        product = self.left(inputs[0]) * self.right(inputs[1])
        return product.sum(self.summed) if self.summed else product

    @property
    def writes_directly(self) -> bool:
        return not self.summed

    def write(self, out: Tensor, add: bool, *inputs: Tensor) -> None:
        if self.summed:
            super().write(out, add, *inputs)
        elif add:
            out.addcmul_(self.left(inputs[0]), self.right(inputs[1]))
        else:
            torch.mul(self.left(inputs[0]), self.right(inputs[1]), out=out)


@dataclass(frozen=True)
class Accumulate(Kernel):
    """A product summed over its first axis, one long row after the other, with no array of products."""

    left: Alignment
    right: Alignment

    def __call__(self, *inputs: Tensor) -> Tensor:
        left, right = self.left(inputs[0]), self.right(inputs[1])
        if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
            return (left * right).sum(0)  # a graph of rows would hold as much, and take longer
        return self._add_rows(left[0] * right[0], left, right, 1)

    @property
    def writes_directly(self) -> bool:
        return True

    def write(self, out: Tensor, add: bool, *inputs: Tensor) -> None:
        left, right = self.left(inputs[0]), self.right(inputs[1])
        if not add:
            torch.mul(left[0], right[0], out=out)
        self._add_rows(out, left, right, 0 if add else 1)

    @staticmethod
    def _add_rows(out: Tensor, left: Tensor, right: Tensor, first: int) -> Tensor:
        for row in range(first, len(left)):
            out.addcmul_(left[row], right[row])
        return out


@dataclass(frozen=True)
class DeepMatmul(Kernel):
    """One small matrix from a long sum. BLAS shares out only the result among threads, so here the sum is split."""

    left: Matrices
    right: Matrices

    def __call__(self, *inputs: Tensor) -> Tensor:
        left, batch, rows, _ = self.left(inputs[0])
        right, _, _, columns = self.right(inputs[1])
        parts = gcd(left.shape[2], MOST_PARTS), -1
        products = torch.bmm(left[0].unflatten(1, parts).transpose(0, 1), right[0].unflatten(0, parts))
        return products.sum(0).view(batch + rows + columns)


@dataclass(frozen=True)
class Matmul(Kernel):
    left: Matrices
    right: Matrices
    onednn: bool

    def __call__(self, *inputs: Tensor) -> Tensor:
        left, batch, rows, _ = self.left(inputs[0])
        right, _, _, columns = self.right(inputs[1])
        if self.onednn and blas.can_use_onednn(left, right):
            products = list(map(blas.onednn_product, left, right))
            return (products[0] if len(products) == 1 else torch.stack(products)).view(batch + rows + columns)
        return torch.bmm(left, right).view(batch + rows + columns)

    @property
    def writes_directly(self) -> bool:
        return not self.onednn

    def write(self, out: Tensor, add: bool, *inputs: Tensor) -> None:
        left, batch, rows, _ = self.left(inputs[0])
        right, _, _, columns = self.right(inputs[1])
        try:
            matrices = out.view(left.shape[0], left.shape[1], right.shape[2])
        except RuntimeError:  # a slice of the result whose rows are not evenly spaced
            (out.add_ if add else out.copy_)(torch.bmm(left, right).view(batch + rows + columns))
            return
        if self.onednn and blas.can_use_onednn(left, right):
            for matrix, product in zip(matrices, map(blas.onednn_product, left, right), strict=True):
                (matrix.add_ if add else matrix.copy_)(product)
        else:
            matrices.baddbmm_(left, right, beta=int(add))


@dataclass(frozen=True)
class Correlate(Kernel):
    """Patches times a tensor, summed over the positions, by torch's convolution kernels."""

    weights: Shape  # orders the tensor's axes as (*summed, *groups, *out, *positions)
    image: Shape
    summed: int

    def __call__(self, *inputs: Any) -> Tensor:
        patches: Patches = inputs[1]
        weights = inputs[0].permute(self.weights)
        result = patches.correlate(weights, self.image, self.summed)
        kept = weights.shape[self.summed : -len(patches.geometry.kernel)]
        return result.view(*kept, *result.shape[1:])


@dataclass(frozen=True)
class Image(Kernel):
    """What patches are cut from."""

    def __call__(self, *inputs: Any) -> Tensor:
        image: Tensor = inputs[0].source
        return image


@dataclass(frozen=True)
class SumOverWindows(Kernel):
    """From pixels to positions. The axes of one direction in space take the same offset in the window."""

    axes: tuple[Shape, ...]  # for each direction
    geometry: Geometry

    def __call__(self, *inputs: Tensor) -> Tensor:
        widths = [0] * (2 * inputs[0].ndim)
        for dims, padding in zip(self.axes, self.geometry.padding, strict=True):
            for dim in dims:
                widths[2 * dim : 2 * dim + 2] = padding, padding
        padded = torch.constant_pad_nd(inputs[0], widths[::-1])
        shape, strides = list(padded.shape), list(row_major_strides(padded.shape))
        # Shifting the flat array adds long runs. What wraps around an edge lands on no position.
        flat = padded.reshape(-1)
        for dims, kernel, positions, stride, _, dilation in zip(self.axes, *self.geometry, strict=True):
            shift = dilation * sum(strides[dim] for dim in dims)
            length = len(flat) - (kernel - 1) * shift
            first, *others = [flat.narrow(0, offset * shift, length) for offset in range(kernel)]
            flat = reduce(Tensor.add_, others[1:], first + others[0]) if others else first
            for dim in dims:
                shape[dim], strides[dim] = positions, strides[dim] * stride
        return flat.as_strided(shape, strides).contiguous()


@dataclass(frozen=True)
class Gather(Kernel):
    """One-hot rows times a tensor, summed over the class: (*the ids' axes, *the tensor's other axes)."""

    order: Shape  # the tensor's axes as (*shared with the ids, class, *others)
    shared: Shape  # where the ids have the shared axes

    def __call__(self, *inputs: Any) -> Tensor:
        ids, valid = inputs[0].resolve()
        grids = [_range_along(ids, dim) for dim in self.shared]
        picked = inputs[1].permute(self.order)[(*grids, ids)]
        return torch.where(valid.view(ids.shape + (1,) * (picked.ndim - ids.ndim)), picked, 0)


@dataclass(frozen=True)
class Match(Kernel):
    """One-hot rows times one-hot rows, summed over the class."""

    left: Alignment
    right: Alignment
    dtype: torch.dtype

    def __call__(self, *inputs: Any) -> Tensor:
        left, right = (torch.where(valid, ids, -1) for ids, valid in map(OneHot.resolve, inputs))
        left = self.left(left)
        return ((left == self.right(right)) & (left >= 0)).to(self.dtype)


@dataclass(frozen=True)
class Scatter(Kernel):
    """One-hot rows times a tensor that lacks the class: (*kept axes of the ids, class, *other axes)."""

    ids: Shape  # the ids' axes, the kept ones first
    kept: int
    source: Alignment  # to (*the ids' axes in that order, *other axes)

    def __call__(self, *inputs: Any) -> Tensor:
        shape, rows, values = self._rows(*inputs)
        return (
            values.new_zeros(prod(shape[: self.kept + 1]), values.shape[1])
            .index_add(0, rows, values)
            .view(shape)
        )

    def write(self, out: Tensor, add: bool, *inputs: Any) -> None:
        if not out.is_contiguous():
            return super().write(out, add, *inputs)
        _, rows, values = self._rows(*inputs)
        (out if add else out.zero_()).view(-1, values.shape[1]).index_add_(0, rows, values)

    def _rows(self, one_hot: OneHot, source: Tensor) -> tuple[Shape, Tensor, Tensor]:
        ids, valid = (part.permute(self.ids) for part in one_hot.resolve())
        source = self.source(source)
        kept, others = ids.shape[: self.kept], source.shape[ids.ndim :]
        values = torch.where(valid.view(ids.shape + (1,) * len(others)), source, 0)
        starts = torch.arange(prod(kept), device=ids.device)[:, None] * one_hot.classes
        rows = (starts + ids.reshape(prod(kept), -1)).flatten()
        return (*kept, one_hot.classes, *others), rows, values.reshape(len(rows), prod(others))


def _range_along(like: Tensor, dim: int) -> Tensor:
    return torch.arange(like.shape[dim], device=like.device).view(-1, *[1] * (like.ndim - dim - 1))
