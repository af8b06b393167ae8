"""The operands of an einsum: tensors, and arrays too large to store that are made a slice at a time.

Plans are made for *rounded* sizes, so that a batch of a new size or length finds the plan of a similar one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import lru_cache
from math import prod
from typing import Self, TypeAlias

import torch
from torch import Tensor

from exgrad.einsum.cost import Budget, Cost

Shape: TypeAlias = tuple[int, ...]


class Deferred(ABC):
    """An array that offers a few of a tensor's methods without holding its entries."""

    shape: Shape

    @property
    @abstractmethod
    def signature(self) -> Hashable:
        """All that a plan depends on: what ``rounded`` keeps."""

    @abstractmethod
    def rounded(self) -> Deferred:
        """A stand-in for planning, with rounded sizes and no values."""

    @abstractmethod
    def tensors(self) -> Sequence[Tensor]:
        """The tensors that it is made from."""

    @abstractmethod
    def map(self, change: Callable[[Tensor], Tensor]) -> Deferred:
        """The same array, made from changed tensors."""

    @abstractmethod
    def narrow(self, dim: int, start: int, length: int) -> Deferred: ...

    @abstractmethod
    def index_select(self, dim: int, index: Tensor) -> Operand: ...

    @abstractmethod
    def unflatten(self, dim: int, sizes: Sequence[int]) -> Deferred: ...

    @abstractmethod
    def can_rearrange(self, dim: int) -> bool:
        """Whether ``index_select`` and ``unflatten`` work on this axis. ``narrow`` always does."""

    @abstractmethod
    def materialize(self, budget: Budget) -> Tensor: ...

    @abstractmethod
    def cost(self, budget: Budget) -> Cost:
        """The cost of ``materialize``, its result counted as scratch."""

    def stride(self) -> Shape:
        """The layout of what ``materialize`` returns."""
        return row_major_strides(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


Operand: TypeAlias = Tensor | Deferred


class Derived(Deferred):
    """A function of a base array that leaves its ``free`` leading axes alone, and puts ``trailing`` ones after them.

    Slices along the free axes cost only their share. A slice along another is cut from the function's result.
    """

    cuts: tuple[tuple[int, int, int], ...] = ()  # (axis from the end, start, length)

    def __init__(self, base: Operand, free: int, trailing: Shape) -> None:
        self.base = base
        self.free = free
        self.trailing = trailing
        self.shape = (*base.shape[:free], *trailing)

    def changed(self, **fields: object) -> Self:
        other = copy(self)
        vars(other).update(fields)
        shape = [*other.base.shape[: other.free], *other.trailing]
        for dim, _, length in other.cuts:
            shape[dim] = length
        other.shape = tuple(shape)
        return other

    @property
    def signature(self) -> Hashable:
        cuts = tuple([(dim, round_up(length)) for dim, _, length in self.cuts])
        return type(self), signature_of(self.base), self.free, rounded_shape(self.trailing), cuts

    def rounded(self) -> Self:
        cuts = tuple((dim, 0, round_up(length)) for dim, _, length in self.cuts)
        return self.changed(base=rounded(self.base), trailing=rounded_shape(self.trailing), cuts=cuts)

    def tensors(self) -> Sequence[Tensor]:
        return tensors_of(self.base)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.changed(base=map_operand(self.base, change))

    def narrow(self, dim: int, start: int, length: int) -> Self:
        if dim < self.free:
            return self.changed(base=self.base.narrow(dim, start, length))
        return self.changed(cuts=(*self.cuts, (dim - self.ndim, start, length)))

    def index_select(self, dim: int, index: Tensor) -> Operand:
        return self.changed(base=self.base.index_select(dim, index))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Derived:
        return self.changed(base=self.base.unflatten(dim, sizes), free=self.free + len(sizes) - 1)

    def can_rearrange(self, dim: int) -> bool:
        return dim < self.free and can_rearrange(self.base, dim)

    def cost(self, budget: Budget) -> Cost:
        return materializing_cost(self.base, budget)

    def cut(self, whole: Tensor) -> Tensor:
        for cut in self.cuts:
            whole = whole.narrow(*cut)
        return whole


def materialize(operand: Operand, budget: Budget) -> Tensor:
    return operand.to(budget.dtype) if isinstance(operand, Tensor) else operand.materialize(budget)


def materializing_cost(operand: Operand, budget: Budget) -> Cost:
    return copying_cost(operand, budget) if isinstance(operand, Tensor) else operand.cost(budget)


def can_rearrange(operand: Operand, dim: int) -> bool:
    return isinstance(operand, Tensor) or operand.can_rearrange(dim)


def copying_cost(operand: Operand, budget: Budget) -> Cost:
    size = prod(operand.shape) * budget.dtype.itemsize
    return Cost(0, 2 * size, size)


def tensors_of(operand: Operand) -> Sequence[Tensor]:
    return (operand,) if isinstance(operand, Tensor) else operand.tensors()


def map_operand(operand: Operand, change: Callable[[Tensor], Tensor]) -> Operand:
    return change(operand) if isinstance(operand, Tensor) else operand.map(change)


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def signature_of(operand: Operand) -> Hashable:
    if isinstance(operand, Tensor):
        return _rounded_layout(operand.shape, operand.stride(), operand.dtype)
    return operand.signature


def rounded(operand: Operand) -> Operand:
    if isinstance(operand, Deferred):
        return operand.rounded()
    shape, strides, dtype = _rounded_layout(operand.shape, operand.stride(), operand.dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def round_up(size: int) -> int:
    """To one of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... Upwards, so that a plan's scratch memory is a bound."""
    unit = 1 << max(0, size.bit_length() - 2)
    return -(-size // unit) * unit


@lru_cache(maxsize=4096)
def rounded_shape(shape: Shape) -> Shape:
    return tuple([round_up(size) for size in shape])


@lru_cache(maxsize=4096)
def _rounded_layout(shape: Shape, strides: Shape, dtype: torch.dtype) -> tuple[Shape, Shape, torch.dtype]:
    """The strides keep their order, and whether each axis follows on the next without a gap."""
    sizes, new_strides = rounded_shape(tuple(shape)), [0] * len(shape)
    span = new_span = 1
    for stride, dim in sorted([(strides[dim], dim) for dim, size in enumerate(shape) if size > 1]):
        if stride:
            new_strides[dim] = new_span if stride == span else 2 * new_span
            span, new_span = stride * shape[dim], new_strides[dim] * sizes[dim]
    outermost = [new_span if size <= 1 else stride for size, stride in zip(shape, new_strides, strict=True)]
    return sizes, tuple(outermost), dtype
