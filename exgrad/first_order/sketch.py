"""The random map behind ``Gradients.sketch``. Saved trackers hold sketches, so the map must never change."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.expression import Einsum
from exgrad.einsum.product import Product
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.parameter import ParameterGradients

BLOCK = 256  # directions drawn at once


def projection(g: ParameterGradients, seed: int = 0, start: int = 0, width: int = BLOCK) -> Product:
    """``left[k] @ G_i @ right[k]`` for each k: directions of rank one keep the gradients' factors apart."""
    leaf, sizes, factors = g.leaf, dict(zip(g.array.indices, g.array.shape, strict=True)), []
    for number, (side, length) in enumerate(zip(g.sides, leaf.sides, strict=True)):
        signs = random_signs((width, length), (seed, g.position, start, number), leaf.working, leaf.device)
        factors.append((signs.view(width, *(sizes[index] for index in side)), ("direction", *side)))
    indices = ("direction", *g.axes)
    return g.times(EinsumSum([Einsum.of(indices, *factors)]), indices, (g.example, "direction"))


def random_signs(
    shape: Sequence[int], seeds: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The same on any device, in any dtype, and with any version of torch."""
    words = np.random.PCG64([seed % 2**64 for seed in seeds]).random_raw(ceil(prod(shape) / 64))
    bits = np.unpackbits(words.astype("<u8").view(np.uint8), count=prod(shape))
    return torch.from_numpy(bits).view(tuple(shape)).to(device, dtype).mul_(2).sub_(1)
