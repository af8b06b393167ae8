"""Gradients in other coordinates, such as a Kronecker-factored matrix's eigenbasis, still as their factors."""

from __future__ import annotations

from math import prod

from torch import Tensor

from exgrad.einsum.expression import Einsum, Indices, unused_name
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.first_order.parameter import ParameterGradients
from exgrad.first_order.trees import Leaf

Bases = tuple[Tensor | None, Tensor | None]


def checked_bases(pair: object, leaf: Leaf) -> Bases:
    pair = (None, None) if pair is None else pair
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(_fits, pair, leaf.sides)):
        rows, columns = leaf.sides
        raise ExgradError(
            f"bases[{leaf.name!r}] does not fit a parameter of shape {leaf.shape}. Pass None, or a pair of "
            f"matrices of shapes {(rows, rows)} and {(columns, columns)}, either of which may be None."
        )
    return pair[0], pair[1]


def _fits(basis: object, length: int) -> bool:
    return basis is None or (isinstance(basis, Tensor) and basis.shape == (length, length))


def changed_basis(g: ParameterGradients, bases: Bases, scales: Tensor | None) -> EinsumSum:
    """(Uᵀ·G_i·V) ∘ scales."""
    terms, device, dtype = [], g.array.device, g.leaf.working
    rows = 1 + len(g.sides[0])
    for term in g.array.terms:
        for basis, axes in zip(bases, (slice(1, rows), slice(rows, None)), strict=True):
            if basis is not None:
                term = _rotated(g, term, term.output[axes], basis.to(device, dtype))
        if scales is not None:
            term = term.times(scales.to(device, dtype).reshape(term.shape[1:]), term.output[1:])
        terms.append(term)
    return EinsumSum(terms)


def _rotated(g: ParameterGradients, term: Einsum, side: Indices, basis: Tensor) -> Einsum:
    """A factor that holds the whole side is multiplied now, if it is no larger than the gradients would be."""
    old = {index: unused_name(f"old {index}", term.indices) for index in side}
    matrix = basis.reshape([term.size(index) for index in side] * 2), (*old.values(), *side)
    factors = list(term.rename(old).factors())
    holders = [at for at, (_, axes) in enumerate(factors) if not set(axes).isdisjoint(old.values())]
    if len(holders) == 1 and prod(factors[holders[0]][0].shape) <= prod(term.shape):
        axes = term.inputs[holders[0]]
        product = EinsumSum([Einsum.of(axes, factors[holders[0]], matrix)])
        factors[holders[0]] = product.dense(g.leaf.working, g.max_bytes), axes
    else:
        factors.append(matrix)
    return Einsum.of(term.output, *factors)
