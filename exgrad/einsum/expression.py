"""An unevaluated einsum: operands with named indices, multiplied, and summed over all but the output indices."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

from torch import Tensor

from exgrad.einsum.operands import (
    Operand,
    Shape,
    can_rearrange,
    map_operand,
    rounded,
    signature_of,
    tensors_of,
)

Indices: TypeAlias = tuple[str, ...]
Factor: TypeAlias = tuple[Operand, Indices]
_is_tensor = partial(type.__instancecheck__, Tensor)  # isinstance, with no Python call for each operand


class Einsum(NamedTuple):
    """No index repeats within an operand, and every output index is in some operand."""

    operands: tuple[Operand, ...]
    inputs: tuple[Indices, ...]
    output: Indices

    @classmethod
    def of(cls, output: Indices, *factors: Factor) -> Einsum:
        operands, inputs = zip(*factors, strict=True)
        return cls(operands, inputs, output)

    @classmethod
    def stored(cls, operand: Operand, indices: Indices) -> Einsum:
        """One that is just an array."""
        return cls((operand,), (indices,), indices)

    def factors(self) -> Iterator[Factor]:
        return zip(self.operands, self.inputs, strict=True)

    def size(self, index: str) -> int:
        number, dim = _first_axes(self.inputs)[index]
        return self.operands[number].shape[dim]

    @property
    def indices(self) -> Mapping[str, object]:
        return _first_axes(self.inputs)

    @property
    def sizes(self) -> dict[str, int]:
        return {index: self.size(index) for index in self.indices}

    @property
    def shape(self) -> Shape:
        operands = self.operands
        return tuple([operands[number].shape[dim] for number, dim in output_axes(self.inputs, self.output)])

    @property
    def summed(self) -> Indices:
        return tuple([index for index in self.indices if index not in self.output])

    @property
    def is_plain(self) -> bool:
        """Whether all operands are tensors."""
        return all(map(_is_tensor, self.operands))

    @property
    def signature(self) -> Hashable:
        """All that a plan depends on, including which operands are one object."""
        identities = list(map(id, self.operands))
        return self.inputs, self.output, *map(signature_of, self.operands), *map(identities.index, identities)

    @property
    def equation(self) -> str:
        return f"{', '.join(' '.join(indices) for indices in self.inputs)} -> {' '.join(self.output)}"

    def tensors(self) -> Sequence[Tensor]:
        if self.is_plain:
            return self.operands  # type: ignore[return-value]
        return [tensor for operand in self.operands for tensor in tensors_of(operand)]

    def map(self, change: Callable[[Tensor], Tensor]) -> Einsum:
        return self._each(lambda operand: map_operand(operand, change))

    def rounded(self) -> Einsum:
        return self._each(rounded)

    def keeping(self, output: Indices) -> Einsum:
        """The same product, with these indices in the output."""
        return Einsum(self.operands, self.inputs, output)

    def times(self, operand: Operand, indices: Indices) -> Einsum:
        return Einsum((*self.operands, operand), (*self.inputs, indices), self.output)

    def join(self, other: Einsum, output: Indices) -> Einsum:
        return Einsum(self.operands + other.operands, self.inputs + other.inputs, output)

    def rename(self, names: Mapping[str, str]) -> Einsum:
        return Einsum(self.operands, *_replaced(self.inputs, self.output, *names.items()))

    def relabel(self, output: Indices, taken: Container[str] = ()) -> Einsum:
        """Give the output these names, and keep the summed indices apart from them and from ``taken``."""
        names = dict(zip(self.output, output, strict=True))
        for index in self.summed:
            names[index] = unused_name(index, taken, names.values())
        return self.rename(names)

    def can_rearrange(self, index: str) -> bool:
        """Whether ``select`` and ``split`` work on this index."""
        return self.is_plain or all(
            can_rearrange(operand, axes.index(index)) for operand, axes in self.factors() if index in axes
        )

    def narrow(self, index: str, start: int, length: int) -> Einsum:
        return Einsum(self._along(index, "narrow", start, length), self.inputs, self.output)

    def select(self, index: str, positions: Tensor) -> Einsum:
        return Einsum(self._along(index, "index_select", positions), self.inputs, self.output)

    def split(self, index: str, parts: Mapping[str, int]) -> Einsum:
        """Replace an index by several, in row-major order."""
        operands = self._along(index, "unflatten", tuple(parts.values())) if len(parts) > 1 else self.operands
        return Einsum(operands, *_replaced(self.inputs, self.output, (index, *parts)))

    def _each(self, change: Callable[[Operand], Operand]) -> Einsum:
        changed = {id(operand): change(operand) for operand in self.operands}
        return Einsum(tuple([changed[id(operand)] for operand in self.operands]), self.inputs, self.output)

    def _along(self, index: str, method: str, *arguments: object) -> tuple[Operand, ...]:
        changed: dict[tuple[int, int], Operand] = {}  # twins stay one object, so that their steps are shared
        operands = []
        for operand, indices in zip(self.operands, self.inputs, strict=True):
            if index in indices:
                key = id(operand), indices.index(index)
                if key not in changed:
                    changed[key] = getattr(operand, method)(key[1], *arguments)
                operand = changed[key]
            operands.append(operand)
        return tuple(operands)


@lru_cache(maxsize=256)
def axis_names(rank: int, stem: str = "axis") -> Indices:
    return tuple(f"{stem}{dim}" for dim in range(rank))


def unused_name(name: str, *used: Container[str]) -> str:
    while any(name in names for names in used):
        name += "'"
    return name


# The same few equations come back at every call, so what follows from the names alone is cached.


@lru_cache(maxsize=4096)
def _first_axes(inputs: tuple[Indices, ...]) -> dict[str, tuple[int, int]]:
    """For each index, the first operand and axis that have it."""
    found: dict[str, tuple[int, int]] = {}
    for number, indices in enumerate(inputs):
        for dim, index in enumerate(indices):
            found.setdefault(index, (number, dim))
    return found


@lru_cache(maxsize=4096)
def output_axes(inputs: tuple[Indices, ...], output: Indices) -> list[tuple[int, int]]:
    return [_first_axes(inputs)[index] for index in output]


@lru_cache(maxsize=4096)
def _replaced(
    inputs: tuple[Indices, ...], output: Indices, *changes: Indices
) -> tuple[tuple[Indices, ...], Indices]:
    """Each change is an index, followed by those that take its place."""
    names = {old: new for old, *new in changes}
    *lists, last = [tuple(new for old in axes for new in names.get(old, [old])) for axes in (*inputs, output)]
    return tuple(lists), last
