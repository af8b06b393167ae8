"""Products of two unevaluated arrays of one parameter, of which every diagonal, trace and norm is a sum."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.einsum.expression import axis_names
from exgrad.einsum.norms import have_large_factors
from exgrad.einsum.plan import add_up
from exgrad.einsum.product import Product
from exgrad.einsum.reshaping import aligned
from exgrad.einsum.sums import EinsumSum

Arrays: TypeAlias = dict[int, EinsumSum]  # by the parameter's position; what is absent is zero
EXAMPLES, ENTRIES, BOTH = slice(0, 1), slice(1, None), slice(None)  # which axes of a diagonal to keep
_DIAGONAL_AXES = "n", "..."


def product(
    equation: str, left: EinsumSum, right: EinsumSum, dtype: torch.dtype, onto: Tensor | None = None
) -> Tensor:
    """An einsum such as ``"cn,dn->ncd"``, with n for examples, and c and d for columns.

    The parameter's axes follow the inputs' letters, and are summed over unless the output ends in ``...``.
    """
    inputs, output = equation.split("->")
    first, second = inputs.split(",")
    left, right = aligned(left, right, len(first), len(second))
    axes = axis_names(left.ndim - len(first))
    kept = (*output[:-3], *axes) if output.endswith("...") else tuple(output)
    chosen = Product(left, right, ((*first, *axes), (*second, *axes), kept), dtype)
    # Multiplying the factors of both sides with each other is cheaper, but could overflow.
    risky = chosen.route.factored and left.stored is None and right.stored is None
    if risky and any(have_large_factors([side.tensors() for side in {left, right}], [dtype] * 2)):
        chosen = chosen.materialized()
    sizes = dict(zip((*second, *axes), right.shape, strict=True))
    return chosen.run(None if onto is None else onto.view([sizes[index] for index in kept]))


class Summand(NamedTuple):
    """Of one parameter's diagonal: Σ_column left ⊙ right, or just ``right`` if ``left`` is None."""

    position: int
    left: EinsumSum | None
    right: EinsumSum
    left_axes: str = "cn"  # or "c", if it is the same for all examples

    def add_to(self, out: Tensor, keep: slice) -> None:
        _, left, right, left_axes = self
        if left is None:
            add_up(right.keeping(keep).plans(right.budget(out.dtype)), out.view(right.shape[keep]), add=True)
        else:
            product(f"{left_axes},cn->{''.join(_DIAGONAL_AXES[keep])}", left, right, out.dtype, out)

    def by_column(self, columns: slice, keep: slice, dtype: torch.dtype) -> Tensor:
        """With these columns kept apart, along a first axis."""
        assert self.left is not None
        count = columns.stop - columns.start
        left = self.left.narrow(0, columns.start, count)
        right = left if self.right is self.left else self.right.narrow(0, columns.start, count)
        return product(f"{self.left_axes},cn->c{''.join(_DIAGONAL_AXES[keep])}", left, right, dtype)


def entrywise_products(lefts: Arrays, rights: Arrays, left_axes: str = "cn") -> list[Summand]:
    return [Summand(at, left, rights[at], left_axes) for at, left in lefts.items() if at in rights]


def signed_squares(arrays: Arrays, signs: Tensor) -> list[Summand]:
    """The diagonal of Σ_c sign_c · u_c · u_cᵀ."""
    signed = arrays if (signs >= 0).all() else {at: array.scaled(signs) for at, array in arrays.items()}
    return entrywise_products(signed, arrays)
