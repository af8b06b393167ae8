"""Second moments of each side of a parameter's gradients G_i, seen as matrices."""

from __future__ import annotations

from math import prod

from exgrad.einsum.expression import Einsum, Factor
from exgrad.einsum.product import Product
from exgrad.einsum.segments import row_index
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.parameter import ParameterGradients


def outer_products(g: ParameterGradients, max_dim: int | None = None) -> list[Product]:
    """Σ_i G_i G_iᵀ, with the rows of G_i along one side and then along the other."""
    products = []
    for side, moment in zip(g.sides, g.leaf.moments(max_dim), strict=True):
        twins = {index: f"other {index}" for index in side if len(moment.shape) == 2}
        indices = tuple(twins.get(index, index) for index in g.array.indices)
        products.append(g.times_itself(indices, (*side, *twins.values())))
    return products


def factor_moments(g: ParameterGradients, max_dim: int | None = None) -> list[EinsumSum]:
    """K-FAC's Σ l·lᵀ and Σ r·rᵀ over examples and positions, or nothing unless G_i = Σ_t l_it·r_itᵀ."""
    moments = []
    for (factors, _), side, moment in zip(_sides(g), g.sides, g.leaf.moments(max_dim), strict=False):
        kept = tuple(index for index in side if g.array.terms[0].size(index) > 1)
        single = Einsum.of(kept, *factors)
        twins = {index: f"other {index}" for index in kept if len(moment.shape) == 2}
        moments.append(EinsumSum([single.join(single.rename(twins), (*kept, *twins.values()))]))
    return moments


def factor_scales(g: ParameterGradients) -> list[int]:
    """What those sums are divided by: δ's by the examples, and the input's by the examples and positions."""
    return [count for _, count in _sides(g)]


def _sides(g: ParameterGradients) -> list[tuple[list[Factor], int]]:
    term, *others = g.array.terms
    if others or len(g.leaf.shape) < 2 or len(term.operands) < 2:
        return []
    delta, inputs, *weights = term.factors()
    long, samples = {index for index in term.indices if term.size(index) > 1}, {*term.summed}
    samples |= set() if row_index(term, g.example) else {g.example}  # ragged examples' rows stand for them
    wanted = [(samples | set(side)) & long for side in g.sides]
    found = [set(delta[1]) & long, set(inputs[1]) & long]
    if wanted not in (found, found[::-1]) or any(set(axes) - samples - {g.example} for _, axes in weights):
        return []
    sides = [([delta, *weights], term.size(g.example)), ([inputs], prod(map(term.size, samples)))]
    return sides if wanted == found else sides[::-1]
