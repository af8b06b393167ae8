"""The random maps behind ``Gradients.sketch``. Saved trackers and stores hold sketches, so no map may ever change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil, isqrt, prod

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.expression import Einsum, Factor
from exgrad.einsum.product import Product
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.parameter import ParameterGradients

KINDS = "rank_one", "kronecker"
_BLOCK = 256  # directions of rank one that are drawn at once


def projections(
    g: ParameterGradients, dim: int = _BLOCK, seed: int = 0, kind: str = "rank_one"
) -> Iterator[Product | EinsumSum]:
    """One parameter's part of the sketch, in blocks that stand side by side. The last may be wider than needed."""
    if kind == "kronecker":
        yield _both_sides(g, dim, seed)
    else:
        yield from (_rank_one(g, seed, start, min(_BLOCK, dim - start)) for start in range(0, dim, _BLOCK))


def _rank_one(g: ParameterGradients, seed: int, start: int, width: int) -> Product:
    """``left[k] @ G_i @ right[k]`` for each k: directions of rank one keep the gradients' factors apart."""
    factors = [_signs(g, side, "direction", width, (seed, g.position, start, side)) for side in (0, 1)]
    indices = ("direction", *g.axes)
    return g.times(EinsumSum([Einsum.of(indices, *factors)]), indices, (g.example, "direction"))


def _both_sides(g: ParameterGradients, dim: int, seed: int) -> EinsumSum:
    """``left @ G_i @ right.T``, where each matrix has about √dim rows."""
    height = isqrt(dim - 1) + 1
    left = _signs(g, 0, "left", height, (seed, g.position, -1, 0))
    right = _signs(g, 1, "right", ceil(dim / height), (seed, g.position, -1, 1))
    terms = [term.relabel(g.array.indices, ("left", "right")) for term in g.array.terms]
    return EinsumSum(
        [term.times(*left).times(*right).keeping((g.example, "left", "right")) for term in terms]
    )


def _signs(g: ParameterGradients, side: int, index: str, count: int, seeds: Sequence[int]) -> Factor:
    """So many vectors along one side of the parameter."""
    leaf, axes, sizes = g.leaf, g.sides[side], dict(zip(g.array.indices, g.array.shape, strict=True))
    signs = random_signs((count, leaf.sides[side]), seeds, leaf.working, leaf.device)
    return signs.view(count, *map(sizes.__getitem__, axes)), (index, *axes)


def random_signs(
    shape: Sequence[int], seeds: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The same on any device, in any dtype, and with any version of torch."""
    words = np.random.PCG64([seed % 2**64 for seed in seeds]).random_raw(ceil(prod(shape) / 64))
    bits = np.unpackbits(words.astype("<u8").view(np.uint8), count=prod(shape))
    return torch.from_numpy(bits).view(tuple(shape)).to(device, dtype).mul_(2).sub_(1)
