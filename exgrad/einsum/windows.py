"""Products with a convolution's patches that need no unfolding."""

from __future__ import annotations

from functools import partial
from math import prod

import torch

from exgrad.einsum import kernels, pairs
from exgrad.einsum.cost import CALL, Cost
from exgrad.einsum.patches import Patches
from exgrad.einsum.steps import VECTOR_LANES, Steps, Value

_CONVOLUTION_POSITIONS = 64  # with fewer, reordering their result takes longer than unfolding


def contract(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """As ``pairs.contract``, to which it leaves all other products."""
    for weights, patches in ((left, right), (right, left)):
        if correlated := _correlate(steps, weights, patches, kept):
            return correlated
    unfolded = partial(pairs.contract, steps, left, right, kept)
    if _have_one_window(left, right, kept):
        return steps.cheapest(unfolded, partial(_through_pixels, steps, left, right, kept))
    return unfolded()


def _correlate(steps: Steps, weights: Value, value: Value, kept: set[str]) -> Value | None:
    """The step that needs no unfolding, where the indices allow it and the channels fill its kernels."""
    patches = value.unformed
    if not isinstance(patches, Patches) or not patches.is_whole or isinstance(weights.unformed, Patches):
        return None
    leading, rank = value.indices[: patches.free - 1], len(patches.geometry.kernel)
    window, positions = value.indices[patches.free - 1 : -rank], value.indices[-rank:]
    if set(weights.indices) & set(value.indices) != {*leading, *positions} or kept & set(positions):
        return None
    out = tuple(index for index in weights.indices if index not in value.indices)
    summed = tuple(index for index in leading if index not in kept)
    groups = tuple(index for index in leading if index in kept)
    wide = min(steps.sizes[window[0]], steps.count(out)) >= VECTOR_LANES
    if groups and not (
        wide and steps.count(positions) >= _CONVOLUTION_POSITIONS and steps.dtype == torch.float32
    ):
        return None
    weights = steps.formed(weights)
    kernel = kernels.Correlate(
        weights.dims(summed + groups + out + positions), value.dims(summed + groups), len(summed)
    )
    indices = groups + out + window
    # The convolution copies its inputs and its result between layouts of its own.
    copies = prod(patches.source.shape) * steps.dtype.itemsize + steps.bytes(weights.indices)
    copies += steps.bytes(indices)
    cost = Cost(
        2 * steps.count({*weights.indices, *value.indices}), 3 * copies, copies + steps.bytes(indices)
    )
    return steps.add(kernel, [weights, value], indices, cost, result_counted=True)


def _have_one_window(left: Value, right: Value, kept: set[str]) -> bool:
    """Whether both are patches, to be multiplied at equal offsets in the window and summed over those."""
    first, second = left.unformed, right.unformed
    if not (
        isinstance(first, Patches) and isinstance(second, Patches) and first.is_whole and second.is_whole
    ):
        return False
    rank = len(first.geometry.kernel)
    if first.geometry != second.geometry or first.source.shape[-rank:] != second.source.shape[-rank:]:
        return False
    offsets, mine, theirs = left.indices[-2 * rank : -rank], left.indices[-rank:], right.indices[-rank:]
    apart = not (set(mine) & set(right.indices) or set(theirs) & set(left.indices))
    return (
        offsets == right.indices[-2 * rank : -rank]
        and not kept & set(offsets)
        and kept >= {*mine, *theirs}
        and (apart or mine == theirs)
    )


def _through_pixels(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """Two patches' inner product is a sum of their pixels' inner products, each of which many windows share."""
    assert isinstance(left.unformed, Patches)
    geometry, rank = left.unformed.geometry, len(left.unformed.geometry.kernel)
    images = [_image(steps, value, rank) for value in (left, right)]
    positions = {
        pixel: position
        for image, value in zip(images, (left, right), strict=True)
        for pixel, position in zip(image.indices[-rank:], value.indices[-rank:], strict=True)
    }
    products = pairs.contract(steps, images[0], images[1], kept | set(positions))
    axes = [
        dict.fromkeys(pixels) for pixels in zip(*(image.indices[-rank:] for image in images), strict=True)
    ]
    indices = tuple(positions.get(index, index) for index in products.indices)
    margins = {
        pixel: 2 * width for pixels, width in zip(axes, geometry.padding, strict=True) for pixel in pixels
    }
    padded = (
        prod(steps.sizes[index] + margins.get(index, 0) for index in products.indices) * steps.dtype.itemsize
    )
    additions = sum(geometry.kernel) - rank
    cost = Cost(0, (3 + 2 * additions) * padded + 3 * steps.bytes(indices), 3 * padded)
    kernel = kernels.SumOverWindows(tuple(products.dims(pixels) for pixels in axes), geometry)
    return steps.add(kernel, [products], indices, cost.beside(CALL.repeated(additions + 2)))


def _image(steps: Steps, value: Value, rank: int) -> Value:
    patches = value.unformed
    assert isinstance(patches, Patches)
    source = patches.source
    pixels = tuple(f"{position}.pixel" for position in value.indices[-rank:])
    steps.sizes.update(zip(pixels, source.shape[-rank:], strict=True))
    indices = value.indices[: -2 * rank] + pixels
    image = steps.add(kernels.Image(), [value], indices, Cost(), result_counted=True)
    return steps.operand(image.slot, source, indices)
