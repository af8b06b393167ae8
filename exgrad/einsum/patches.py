"""The windows of an image as an operand: unfolded a slice at a time, or multiplied with no unfolding at all."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial, reduce
from math import prod
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from exgrad.einsum import pairs
from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.operands import Derived, Shape, row_major_strides
from exgrad.einsum.steps import Steps, Value, regroup, shape_of

# With fewer, a convolution for each example leaves its vectors unfilled, or takes longer to reorder than to unfold.
_FEWEST_CHANNELS = 16
_FEWEST_POSITIONS = 64
_PIXEL = ".pixel"  # turns the index of a position into that of a pixel


class Window(NamedTuple):
    """Each field has one number for each direction in space."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def positions(self, space: Shape) -> Shape:
        """How many windows fit into an image."""
        axes = zip(space, *self, strict=True)
        return tuple([(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes])


class Patches(Derived):
    """``(..., channel, *kernel, *positions)``, from an image ``(..., channel, *space)``."""

    base: Tensor
    window: Window

    @classmethod
    def of(cls, image: Tensor, window: Window, positions: Shape) -> Patches:
        """The first ``positions`` windows: a transposed convolution may use fewer than fit."""
        rank = len(positions)
        fitting = window.positions(tuple(image.shape[-rank:]))
        cuts = [(dim - rank, 0, length) for dim, length in enumerate(positions) if length != fitting[dim]]
        return cls(image, image.ndim - rank, window.kernel + fitting).changed(window=window, cuts=tuple(cuts))

    @property
    def signature(self) -> Hashable:
        return super().signature, self.window

    def cost(self, budget: Budget) -> Cost:
        """The copy that follows goes in short runs, so it takes longer than its bytes suggest."""
        copied = prod(self.shape) * budget.dtype.itemsize if prod(self.window.kernel) > 1 else 0
        return super().cost(budget).beside(Cost(0, 6 * copied))

    def materialize(self, budget: Budget) -> Tensor:
        """A view of overlapping windows, which the step that uses it copies into the layout that it needs."""
        kernel, stride, padding, dilation = self.window
        base = self.base.to(budget.dtype)
        if any(padding):
            base = pad(base, [side for width in reversed(padding) for side in (width, width)])
        for axis, positions in enumerate(self.trailing[len(kernel) :]):
            # A window over positions that starts at each kernel offset gives the axes in the wanted order.
            base = base.unfold(self.free + axis, (positions - 1) * stride[axis] + 1, dilation[axis])
            base = base.narrow(self.free + axis, 0, kernel[axis])[..., :: stride[axis]]
        return self.cut(base)

    def stride(self) -> Shape:
        _, stride, padding, dilation = self.window
        space = [size + 2 * width for size, width in zip(self.base.shape[self.free :], padding, strict=True)]
        padded = row_major_strides((*self.base.shape[: self.free], *space))
        pixel = padded[self.free :]
        steps = zip((*pixel, *pixel), (*dilation, *stride), strict=True)
        return (*padded[: self.free], *(size * step for size, step in steps))


def contract(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """As ``pairs.contract``, to which it leaves all products that need no patches, or need them unfolded."""
    for weights, patches in ((left, right), (right, left)):
        if correlated := _correlate(steps, weights, patches, kept):
            return correlated
    unfolded = partial(pairs.contract, steps, left, right, kept)
    if window := _common_window(left, right, kept):
        return steps.cheapest(unfolded, partial(_through_pixels, steps, left, right, kept, window))
    return unfolded()


def _correlate(steps: Steps, weights: Value, value: Value, kept: set[str]) -> Value | None:
    """An array times patches, summed over the positions, is a grouped convolution's weight gradient."""
    patches = value.pending
    if not isinstance(patches, Patches) or patches.cuts or isinstance(weights.pending, Patches):
        return None
    kernel, stride, padding, dilation = patches.window
    positions = value.indices[-len(kernel) :]
    *leading, channel = value.indices[: patches.free]
    if set(weights.indices) & set(value.indices) != {*leading, *positions} or kept & set(positions):
        return None
    out = [index for index in weights.indices if index not in value.indices]
    summed = [index for index in leading if index not in kept]
    groups = [index for index in leading if index in kept]
    is_wide = min(steps.sizes[channel], steps.count(out)) >= _FEWEST_CHANNELS
    is_tuned = steps.budget.dtype == torch.float32 and not steps.budget.differentiable
    if groups and not (is_wide and is_tuned and steps.count(positions) >= _FEWEST_POSITIONS):
        return None
    indices = (*groups, *out, *value.indices[len(leading) : -len(kernel)])
    as_deltas = regroup(weights.indices, summed, groups + out, *zip(positions))
    as_images = regroup((*leading, channel, *positions), summed, [*groups, channel], *zip(positions))
    shape = shape_of([weights, value], indices)

    def correlate(tensor: Tensor, windows: Patches) -> Tensor:
        deltas = as_deltas(tensor)
        images = as_images(windows.base).to(tensor.dtype)
        channels = windows.shape[len(leading)]
        result: Tensor = torch.ops.aten.convolution_backward(
            deltas, images, images.new_empty(deltas.shape[1], channels, *kernel), None, stride, padding, dilation,
            False, [0] * len(kernel), images.shape[1] // channels, (False, True, False),
        )[1]  # fmt: skip
        return result.view(shape(tensor, windows))

    # The convolution copies its inputs and its result between layouts of its own.
    copies = prod(patches.base.shape) * steps.budget.dtype.itemsize
    copies += steps.bytes(weights.indices) + steps.bytes(indices)
    flops = 2 * steps.count({*weights.indices, *value.indices})
    cost = Cost(flops, 3 * copies, copies + steps.bytes(indices))
    inputs = [steps.materialized(weights), value]
    return steps.add("correlate", correlate, inputs, indices, cost, result_counted=True)


def _common_window(left: Value, right: Value, kept: set[str]) -> Window | None:
    """If both are patches, to be multiplied at equal offsets in one window and summed over those."""
    first, second = left.pending, right.pending
    if not (isinstance(first, Patches) and isinstance(second, Patches)):
        return None
    if first.cuts or second.cuts or first.window != second.window:
        return None
    rank = len(first.window.kernel)
    offsets = left.indices[-2 * rank : -rank]
    mine, theirs = left.indices[-rank:], right.indices[-rank:]
    if offsets != right.indices[-2 * rank : -rank] or kept & set(offsets) or not kept >= {*mine, *theirs}:
        return None
    apart = not (set(mine) & set(right.indices) or set(theirs) & set(left.indices))
    return first.window if apart or (mine == theirs and first is second) else None


def _through_pixels(steps: Steps, left: Value, right: Value, kept: set[str], window: Window) -> Value:
    """Two patches' inner product is a sum of their pixels' inner products, each of which many windows share."""
    rank = len(window.kernel)
    images = [_image(steps, value, rank) for value in (left, right)]
    pixels = [image.indices[-rank:] for image in images]
    products = pairs.contract(steps, images[0], images[1], kept.union(*pixels))
    indices = tuple(index.removesuffix(_PIXEL) for index in products.indices)
    directions = [products.dims(dict.fromkeys(pair)) for pair in zip(*pixels, strict=True)]
    widths = {dim: width for dims, width in zip(directions, window.padding, strict=True) for dim in dims}
    entries = prod(steps.sizes[index] + 2 * widths.get(dim, 0) for dim, index in enumerate(products.indices))
    padded = entries * steps.budget.dtype.itemsize
    additions = sum(window.kernel) - rank
    cost = Cost(0, (3 + 2 * additions) * padded + 3 * steps.bytes(indices), 3 * padded, additions + 2)
    kernel = partial(_sum_over_windows, directions, widths, window)
    return steps.add("sum over windows", kernel, [products], indices, cost)


def _image(steps: Steps, value: Value, rank: int) -> Value:
    """What patches are cut from."""
    assert isinstance(value.pending, Patches)
    pixels = tuple(position + _PIXEL for position in value.indices[-rank:])
    steps.sizes.update(zip(pixels, value.pending.base.shape[-rank:], strict=True))
    indices = value.indices[: -2 * rank] + pixels
    image = steps.add("image", attrgetter("base"), [value], indices, Cost(), result_counted=True)
    return steps.operand(image.register, value.pending.base, indices)


def _sum_over_windows(
    directions: list[Shape], widths: dict[int, int], window: Window, array: Tensor
) -> Tensor:
    """From pixels to positions. The axes of one direction in space take the same offset in the window."""
    padded = pad(array, [widths.get(dim, 0) for dim in reversed(range(array.ndim)) for _ in range(2)])
    shape = list(padded.shape)
    strides = list(row_major_strides(shape))
    # Shifting the flat array adds long runs. What wraps around an edge lands on no position.
    flat = padded.reshape(-1)
    for dims, kernel, stride, _, dilation in zip(directions, *window, strict=True):
        shift = dilation * sum(strides[dim] for dim in dims)
        length = len(flat) - (kernel - 1) * shift
        first, *others = [flat.narrow(0, offset * shift, length) for offset in range(kernel)]
        flat = reduce(Tensor.add_, others[1:], first + others[0]) if others else first
        for dim in dims:
            shape[dim] = (shape[dim] - dilation * (kernel - 1) - 1) // stride + 1
            strides[dim] *= stride
    return flat.as_strided(shape, strides).contiguous()
