"""The quantities for one parameter. Each is an einsum over its per-example gradients ``(example, *axes)``."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.kernels import Accumulate
from exgrad.einsum.memory import allocate
from exgrad.einsum.network import Indices, Network
from exgrad.einsum.operands import Shape
from exgrad.einsum.product import Product, square
from exgrad.einsum.total import Total, aligned
from exgrad.first_order.trees import Leaf


class Part(NamedTuple):
    """One parameter's gradients. ``formed`` forbids the factored route, for where it would lose digits."""

    leaf: Leaf
    total: Total
    max_bytes: int
    formed: bool = False

    @property
    def axes(self) -> Indices:
        return self.total.indices[1:]

    @property
    def sides(self) -> tuple[Indices, Indices]:
        """The axes that make the rows, and the columns, of the parameter seen as ``(shape[0], -1)``."""
        rows, shape = self.leaf.sides[0], self.total.shape[1:]
        count = next(count for count in range(len(shape) + 1) if prod(shape[:count]) == rows)
        return self.axes[:count], self.axes[count:]

    def times(self, other: Total, indices: Indices, output: Indices) -> Product:
        equation = self.total.indices, indices, output
        return Product(self.total, other, equation, self.leaf.working, self.max_bytes, formed=self.formed)


def squared_norms(part: Part) -> Product:
    return square(part.total, part.leaf.working, (0,), part.max_bytes, part.formed)


def squares(part: Part) -> Product:
    """Σ_i g_i², entry by entry."""
    return part.times(part.total, part.total.indices, part.axes)


def gram(part: Part, other: Total | None = None) -> Product:
    left, right = aligned(part.total, part.total if other is None else other, 1, 1)
    part = part._replace(total=left)
    return part.times(right, ("other", *part.axes), (left.indices[0], "other"))


def dot(part: Part, vector: Tensor) -> Product:
    """With one vector for all examples, or with one for each if it has a leading axis."""
    own = part.total.indices[: vector.ndim - len(part.leaf.shape)]
    indices, shape = own + part.axes, part.total.shape[1 - len(own) :]
    return part.times(
        Total.of(vector.to(part.leaf.device).reshape(shape), indices), indices, part.total.indices[:1]
    )


def outer_moment(part: Part, side: Indices, diagonal: bool) -> Product:
    """Σ_i G_i G_iᵀ, with the rows of G_i along ``side``."""
    twin = {index: index if diagonal else f"other {index}" for index in side}
    output = side if diagonal else (*side, *twin.values())
    return part.times(part.total, tuple(twin.get(index, index) for index in part.total.indices), output)


def projection(part: Part, left: Tensor, right: Tensor) -> Product:
    """``left[k] @ G_i @ right[k]`` for each k: directions of rank one keep the gradients' factors apart."""
    (rows, columns), sizes = part.sides, dict(zip(part.total.indices, part.total.shape, strict=True))
    factors = [
        (signs.view(len(signs), *(sizes[index] for index in side)), ("direction", *side))
        for signs, side in ((left, rows), (right, columns))
    ]
    indices = ("direction", *part.axes)
    directions = Network(tuple(signs for signs, _ in factors), tuple(axes for _, axes in factors), indices)
    return part.times(Total([directions]), indices, (part.total.indices[0], "direction"))


def squares_and_sum(product: Product, centre: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Runs the formed route of ``squares``, about ``centre`` if given. Its slices yield their sum too."""
    (plan,), total = product.route.plans, product.left
    dtype, nested_bytes = plan.budget.dtype, plan.budget.max_bytes // 2
    results = [allocate(plan.shape, dtype, total.device).zero_() for _ in range(2)]
    centre = results[1] if centre is None else centre.to(dtype).view(plan.shape)
    walks = [plan.parts((total,), whole) for whole in (*results, centre)]
    block = None
    for ((piece,), squared, _), (_, summed, _), (_, middle, _) in zip(*walks, strict=True):
        assert isinstance(piece, Total)
        if block is not None and (
            block.shape != piece.shape or not piece.forms_directly(dtype, nested_bytes)
        ):
            block = None  # freed before the next is made
        block = piece.form(dtype, nested_bytes, block)
        if centre is not results[1]:
            block -= middle
        if isinstance(plan.schedule.steps[-1].kernel, Accumulate):
            for row in range(len(block)):
                summed += block[row]
                squared.addcmul_(block[row], block[row])
        else:
            summed += block.sum(0)
            squared += block.square_().sum(0)
    return results[0], results[1]


def kronecker_factors(part: Part, max_dim: int | None) -> tuple[Tensor, Tensor] | None:
    (term, *others), sizes = part.total.terms, part.total.terms[0].sizes
    if others or len(part.leaf.shape) < 2 or len(term.operands) < 2:
        return None
    delta, inputs, *weights = term.factors()
    long = {index for index, size in sizes.items() if size > 1}
    samples = {term.output[0], *term.summed}
    wanted = [(samples | set(side)) & long for side in part.sides]
    found = [set(delta[1]) & long, set(inputs[1]) & long]
    if wanted not in (found, found[::-1]) or any(set(axes) - samples for _, axes in weights):
        return None
    sides = [([delta, *weights], sizes[term.output[0]]), ([inputs], prod(sizes[index] for index in samples))]
    moments = []
    for (factors, count), side, length in zip(
        sides[:: 1 if wanted == found else -1], part.sides, part.leaf.sides, strict=True
    ):
        kept = tuple(index for index in side if index in long)
        single = Network(tuple(operand for operand, _ in factors), tuple(axes for _, axes in factors), kept)
        diagonal = max_dim is not None and length > max_dim
        twin = single if diagonal else single.rename({index: f"other {index}" for index in kept})
        moment = Total([single.join(twin, kept if diagonal else kept + twin.output)]).form(
            part.leaf.working, part.max_bytes
        )
        moments.append(
            (moment / count).reshape((length,) if diagonal else (length, length)).to(part.leaf.dtype)
        )
    return moments[0], moments[1]


def random_signs(shape: Shape, seeds: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same on any device, in any dtype, and with any version of torch."""
    words = np.random.PCG64([seed % 2**64 for seed in seeds]).random_raw(ceil(prod(shape) / 64))
    bits = np.unpackbits(words.astype("<u8").view(np.uint8), count=prod(shape))
    return torch.from_numpy(bits).view(shape).to(device, dtype).mul_(2).sub_(1)
