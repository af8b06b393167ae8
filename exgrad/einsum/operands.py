"""The operands of a network: tensors, and arrays too large to store that are made a slice at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from exgrad.einsum.cost import Cost

Shape: TypeAlias = tuple[int, ...]


class Deferred(ABC):
    """An array that offers a few of a tensor's methods without holding its entries."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def signature(self) -> Hashable:
        """All that a plan depends on."""

    @abstractmethod
    def tensors(self) -> Iterator[Tensor]:
        """The tensors that it is made from."""

    @abstractmethod
    def map(self, change: Callable[[Tensor], Tensor]) -> Deferred:
        """The same array, made from changed tensors."""

    @abstractmethod
    def narrow(self, dim: int, start: int, length: int) -> Deferred: ...

    @abstractmethod
    def index_select(self, dim: int, index: Tensor) -> Deferred: ...

    @abstractmethod
    def unflatten(self, dim: int, sizes: Sequence[int]) -> Deferred: ...

    @abstractmethod
    def can_rearrange(self, dim: int) -> bool:
        """Whether ``index_select`` and ``unflatten`` work on this axis. ``narrow`` always does."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Formable(Deferred):
    """A deferred array whose slices are computed as tensors."""

    @abstractmethod
    def form(self, dtype: torch.dtype, max_bytes: int) -> Tensor: ...

    @abstractmethod
    def cost(self, dtype: torch.dtype, max_bytes: int) -> Cost:
        """The cost of ``form``, its result counted as scratch."""

    @abstractmethod
    def slices_cheaply(self, dim: int) -> bool:
        """Whether a slice along this axis costs only its share."""

    def forms_directly(self, dtype: torch.dtype, max_bytes: int) -> bool:
        """Whether ``form`` takes an array to fill as a third argument, and needs none in between."""
        return False

    def stride(self) -> Shape:
        """The layout of what ``form`` returns."""
        return row_major_strides(self.shape)


Operand: TypeAlias = Tensor | Deferred


@dataclass(frozen=True, eq=False)
class OneHot(Deferred):
    """``one_hot(ids - first, classes)``, with a row of zeros for an id out of range.

    The planner gathers, compares or scatters by ``ids``, instead of forming the rows.
    """

    ids: Tensor
    classes: int
    first: int = 0

    @property
    def shape(self) -> Shape:
        return (*self.ids.shape, self.classes)

    @property
    def signature(self) -> Hashable:
        return "one-hot", self.ids.shape, self.classes

    def tensors(self) -> Iterator[Tensor]:
        yield self.ids

    def map(self, change: Callable[[Tensor], Tensor]) -> OneHot:
        return replace(self, ids=change(self.ids))

    def narrow(self, dim: int, start: int, length: int) -> OneHot:
        if dim == self.ids.ndim:
            return OneHot(self.ids, length, self.first + start)
        return replace(self, ids=self.ids.narrow(dim, start, length))

    def index_select(self, dim: int, index: Tensor) -> OneHot:
        return replace(self, ids=self.ids.index_select(dim, index))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> OneHot:
        return replace(self, ids=self.ids.unflatten(dim, sizes))

    def can_rearrange(self, dim: int) -> bool:
        return dim < self.ids.ndim

    def form(self, dtype: torch.dtype, max_bytes: int) -> Tensor:
        classes = torch.arange(self.first, self.first + self.classes, device=self.ids.device)
        return (self.ids[..., None] == classes).to(dtype)

    def resolve(self) -> tuple[Tensor, Tensor]:
        """The ids clamped into range, and which of them were in range."""
        ids = self.ids.long() - self.first
        clamped = ids.clamp(0, self.classes - 1)
        return clamped, clamped == ids


@dataclass(frozen=True, eq=False)
class Derived(Formable):
    """A function of a source array that leaves its ``free`` leading axes alone.

    Slices along those axes cost only their share. A slice along another is cut from the function's result.
    """

    source: Tensor | Formable
    free: int
    trailing: Shape
    cuts: tuple[tuple[int, int, int], ...]  # (axis from the end, start, length)

    @abstractmethod
    def derive(self, source: Tensor) -> Tensor: ...

    @property
    def shape(self) -> Shape:
        shape = [*self.source.shape[: self.free], *self.trailing]
        for dim, _, length in self.cuts:
            shape[dim] = length
        return tuple(shape)

    @property
    def signature(self) -> Hashable:
        return type(self), signature_of(self.source), self.shape, self.stride(), bool(self.cuts)

    def tensors(self) -> Iterator[Tensor]:
        return tensors_of(self.source)

    def map(self, change: Callable[[Tensor], Tensor]) -> Derived:
        return self._from(map_operand(self.source, change))

    def narrow(self, dim: int, start: int, length: int) -> Derived:
        if dim < self.free:
            return self._from(self.source.narrow(dim, start, length))
        return replace(self, cuts=(*self.cuts, (dim - self.ndim, start, length)))

    def index_select(self, dim: int, index: Tensor) -> Derived:
        return self._from(self.source.index_select(dim, index))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Derived:
        return replace(self._from(self.source.unflatten(dim, sizes)), free=self.free + len(sizes) - 1)

    def can_rearrange(self, dim: int) -> bool:
        return dim < self.free and can_rearrange(self.source, dim)

    def slices_cheaply(self, dim: int) -> bool:
        return dim < self.free

    def form(self, dtype: torch.dtype, max_bytes: int) -> Tensor:
        source = self.source
        result = self.derive(
            source.to(dtype) if isinstance(source, Tensor) else source.form(dtype, max_bytes)
        )
        for cut in self.cuts:
            result = result.narrow(*cut)
        return result

    def cost(self, dtype: torch.dtype, max_bytes: int) -> Cost:
        if isinstance(self.source, Formable):
            return self.source.cost(dtype, max_bytes)
        size = self.source.numel() * dtype.itemsize
        return Cost(0, 2 * size, size)

    def _from(self, source: Operand) -> Derived:
        assert isinstance(source, Tensor | Formable)
        return replace(self, source=source)


class Reshaped(Derived):
    """The source with other trailing axes, where splitting indices cannot give them."""

    def derive(self, source: Tensor) -> Tensor:
        return source.reshape(*source.shape[: self.free], *self.trailing)


def signature_of(operand: Operand) -> Hashable:
    if isinstance(operand, Tensor):
        return operand.shape, operand.stride(), operand.dtype
    return operand.signature


def tensors_of(operand: Operand) -> Iterator[Tensor]:
    return iter((operand,)) if isinstance(operand, Tensor) else operand.tensors()


def map_operand(operand: Operand, change: Callable[[Tensor], Tensor]) -> Operand:
    return change(operand) if isinstance(operand, Tensor) else operand.map(change)


def can_rearrange(operand: Operand, dim: int) -> bool:
    return isinstance(operand, Tensor) or operand.can_rearrange(dim)


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
