"""The windows of an image as an operand: unfolded a slice at a time, or multiplied with no unfolding at all."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from exgrad.einsum import pairs
from exgrad.einsum.cost import VECTOR_LANES, Budget, Cost
from exgrad.einsum.operands import Derived, Shape, round_up, row_major_strides
from exgrad.einsum.steps import Kernel, Steps, Value

_CORRELATED_POSITIONS = 64  # with fewer, reordering a convolution's result takes longer than unfolding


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


@dataclass(frozen=True, eq=False)
class Patches(Derived):
    """``(..., channel, *kernel, *positions)``, from an image ``(..., channel, *space)``."""

    window: Window

    @classmethod
    def of(cls, image: Tensor, window: Window, positions: Shape) -> Patches:
        """The first ``positions`` windows: a transposed convolution may use fewer than fit."""
        rank = len(positions)
        fitting = window.positions(tuple(image.shape[-rank:]))
        cuts = [(dim - rank, 0, length) for dim, length in enumerate(positions) if length != fitting[dim]]
        return cls(image, image.ndim - rank, (*window.kernel, *fitting), tuple(cuts), window)

    @property
    def signature(self) -> Hashable:
        return super().signature, self.window

    def cost(self, budget: Budget) -> Cost:
        """The copy that follows goes in short runs, so it takes longer than its bytes suggest."""
        overlapping = prod(self.window.kernel) > 1
        return (
            super().cost(budget).beside(Cost(0, overlapping * 6 * prod(self.shape) * budget.dtype.itemsize))
        )

    def derive(self, base: Tensor) -> Tensor:
        """A view of overlapping windows, which the step that uses it copies into the layout that it needs."""
        kernel, stride, padding, dilation = self.window
        widths, channel = [side for width in reversed(padding) for side in (width, width)], self.free - 1
        if self._channels_last:
            base = pad(base.movedim(channel, -1), [0, 0, *widths]).contiguous().movedim(-1, channel)
        elif any(padding):
            base = pad(base, widths)
        for axis, positions in enumerate(self.trailing[len(kernel) :]):
            # A window over positions that starts at each kernel offset gives the axes in the wanted order.
            base = base.unfold(self.free + axis, (positions - 1) * stride[axis] + 1, dilation[axis])
            base = base.narrow(self.free + axis, 0, kernel[axis])[..., :: stride[axis]]
        return base

    def stride(self) -> Shape:
        _, stride, padding, dilation = self.window
        leading = self.base.shape[: self.free]
        space = [size + 2 * width for size, width in zip(self.base.shape[self.free :], padding, strict=True)]
        padded = row_major_strides((*leading, *space))
        if self._channels_last:
            moved = row_major_strides((*leading[:-1], *space, leading[-1]))
            padded = (*moved[: self.free - 1], 1, *moved[self.free - 1 : -1])
        pixel = padded[self.free :]
        steps = zip((*pixel, *pixel), (*dilation, *stride), strict=True)
        return (*padded[: self.free], *(size * step for size, step in steps))

    @property
    def _channels_last(self) -> bool:
        """Unfolding copies runs of neighbouring entries, so the longer of a row and the channels goes innermost."""
        channels, row = self.base.shape[self.free - 1], self.base.shape[-1]
        return prod(self.window.kernel) > 1 and round_up(channels) > round_up(row)


@dataclass(frozen=True)
class Correlate(Kernel):
    """A tensor times patches, summed over the positions: a grouped convolution's weight gradient, which is fast."""

    weights: Shape  # orders the tensor's axes as (*summed, *groups, *out, *positions)
    image: Shape  # orders the image's axes before the channel as (*summed, *groups)
    summed: int

    def __call__(self, *inputs: Any) -> Tensor:
        weights, image, order = inputs[0].permute(self.weights), inputs[1].base, self.image
        kernel, stride, padding, dilation = inputs[1].window
        image = image.permute(*order, *range(len(order), image.ndim)).to(weights.dtype)
        batch, groups = prod(image.shape[: self.summed]), prod(image.shape[self.summed : len(order)])
        kept, window = weights.shape[self.summed : -len(kernel)], (image.shape[len(order)], *kernel)
        weights, image = (side.reshape(batch, -1, *side.shape[-len(kernel) :]) for side in (weights, image))
        result: Tensor = torch.ops.aten.convolution_backward(
            weights, image, image.new_empty(prod(kept), *window), None, stride, padding, dilation,
            False, [0] * len(kernel), groups, (False, True, False),
        )[1]  # fmt: skip
        return result.view(*kept, *window)


@dataclass(frozen=True)
class Image(Kernel):
    """What patches are cut from."""

    def __call__(self, *inputs: Any) -> Tensor:
        image: Tensor = inputs[0].base
        return image


@dataclass(frozen=True)
class SumOverWindows(Kernel):
    """From pixels to positions. The axes of one direction in space take the same offset in the window."""

    axes: tuple[Shape, ...]  # for each direction
    window: Window

    def __call__(self, *inputs: Tensor) -> Tensor:
        widths = [0] * (2 * inputs[0].ndim)
        for dims, padding in zip(self.axes, self.window.padding, strict=True):
            for dim in dims:
                widths[2 * dim : 2 * dim + 2] = padding, padding
        padded = torch.constant_pad_nd(inputs[0], widths[::-1])
        shape, strides = list(padded.shape), list(row_major_strides(padded.shape))
        # Shifting the flat array adds long runs. What wraps around an edge lands on no position.
        flat = padded.reshape(-1)
        for dims, kernel, stride, _, dilation in zip(self.axes, *self.window, strict=True):
            shift = dilation * sum(strides[dim] for dim in dims)
            length = len(flat) - (kernel - 1) * shift
            first, *others = [flat.narrow(0, offset * shift, length) for offset in range(kernel)]
            flat = reduce(Tensor.add_, others[1:], first + others[0]) if others else first
            for dim in dims:
                shape[dim] = (shape[dim] - dilation * (kernel - 1) - 1) // stride + 1
                strides[dim] *= stride
        return flat.as_strided(shape, strides).contiguous()


def contract(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """As ``pairs.contract``, to which it leaves all products that need no patches, or need them unfolded."""
    for weights, patches in ((left, right), (right, left)):
        if correlated := _correlate(steps, weights, patches, kept):
            return correlated
    unfolded = partial(pairs.contract, steps, left, right, kept)
    if _have_one_window(left, right, kept):
        return steps.cheapest(unfolded, partial(_through_pixels, steps, left, right, kept))
    return unfolded()


def _correlate(steps: Steps, weights: Value, value: Value, kept: set[str]) -> Value | None:
    """The step that needs no unfolding, where the indices allow it and the channels fill its kernels."""
    patches, dtype = value.pending, steps.budget.dtype
    if not isinstance(patches, Patches) or patches.cuts or isinstance(weights.pending, Patches):
        return None
    leading, rank = value.indices[: patches.free - 1], len(patches.window.kernel)
    window, positions = value.indices[patches.free - 1 : -rank], value.indices[-rank:]
    if set(weights.indices) & set(value.indices) != {*leading, *positions} or kept & set(positions):
        return None
    out = tuple(index for index in weights.indices if index not in value.indices)
    summed = tuple(index for index in leading if index not in kept)
    groups = tuple(index for index in leading if index in kept)
    wide = min(steps.sizes[window[0]], steps.count(out)) >= VECTOR_LANES
    if groups and not (
        not steps.budget.differentiable
        and wide
        and steps.count(positions) >= _CORRELATED_POSITIONS
        and dtype == torch.float32
    ):
        return None
    weights, indices = steps.materialized(weights), groups + out + window
    kernel = Correlate(
        weights.dims(summed + groups + out + positions), value.dims(summed + groups), len(summed)
    )
    # The convolution copies its inputs and its result between layouts of its own.
    copies = prod(patches.base.shape) * dtype.itemsize + steps.bytes(weights.indices) + steps.bytes(indices)
    cost = Cost(
        2 * steps.count({*weights.indices, *value.indices}), 3 * copies, copies + steps.bytes(indices)
    )
    return steps.add(kernel, [weights, value], indices, cost, result_counted=True)


def _have_one_window(left: Value, right: Value, kept: set[str]) -> bool:
    """Whether both are patches, to be multiplied at equal offsets in the window and summed over those."""
    first, second = left.pending, right.pending
    if not (isinstance(first, Patches) and isinstance(second, Patches)):
        return False
    if first.cuts or second.cuts or first.window != second.window:
        return False
    rank = len(first.window.kernel)
    offsets, mine, theirs = left.indices[-2 * rank : -rank], left.indices[-rank:], right.indices[-rank:]
    apart = not (set(mine) & set(right.indices) or set(theirs) & set(left.indices))
    return (
        offsets == right.indices[-2 * rank : -rank]
        and not kept & set(offsets)
        and kept >= {*mine, *theirs}
        and (apart or (mine == theirs and first is second))
    )


def _through_pixels(steps: Steps, left: Value, right: Value, kept: set[str]) -> Value:
    """Two patches' inner product is a sum of their pixels' inner products, each of which many windows share."""
    assert isinstance(left.pending, Patches)
    window, rank = left.pending.window, len(left.pending.window.kernel)
    images = [_image(steps, value, rank) for value in (left, right)]
    pixels = [image.indices[-rank:] for image in images]
    positions = dict(zip(pixels[0] + pixels[1], left.indices[-rank:] + right.indices[-rank:], strict=True))
    products = pairs.contract(steps, images[0], images[1], kept | set(positions))
    axes = [dict.fromkeys(pair) for pair in zip(*pixels, strict=True)]
    indices = tuple(positions.get(index, index) for index in products.indices)
    margins = {pixel: 2 * width for pair, width in zip(axes, window.padding, strict=True) for pixel in pair}
    entries = prod(steps.sizes[index] + margins.get(index, 0) for index in products.indices)
    padded, additions = entries * steps.budget.dtype.itemsize, sum(window.kernel) - rank
    cost = Cost(0, (3 + 2 * additions) * padded + 3 * steps.bytes(indices), 3 * padded)
    kernel = SumOverWindows(tuple(products.dims(pair) for pair in axes), window)
    return steps.add(kernel, [products], indices, cost.beside(Cost(calls=additions + 2)))


def _image(steps: Steps, value: Value, rank: int) -> Value:
    assert isinstance(value.pending, Patches)
    base = value.pending.base
    pixels = tuple(f"{position}.pixel" for position in value.indices[-rank:])
    steps.sizes.update(zip(pixels, base.shape[-rank:], strict=True))
    indices = value.indices[: -2 * rank] + pixels
    return steps.operand(
        steps.add(Image(), [value], indices, Cost(), result_counted=True).register, base, indices
    )
