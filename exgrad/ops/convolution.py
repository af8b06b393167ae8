"""Convolutions of any rank, grouped or transposed, and the pooling, padding and resampling that go with them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from exgrad.einsum.expression import axis_names
from exgrad.einsum.patches import Patches, Window
from exgrad.graph.nodes import Node, Reader
from exgrad.ops.base import (
    SHARED,
    UNKNOWN,
    NodeInput,
    ParameterUse,
    Term,
    Unfused,
    Unowned,
    define,
    multilinear,
    piecewise_linear,
)


def batch_axis(given: NodeInput, axis: int, batched_slots: int = 1) -> int | Unowned:
    """For a layer that takes batches at its first slots, and weights at the others."""
    if axis != 0:
        return UNKNOWN
    return 0 if given.slot < batched_slots else SHARED


def _batch_axis_of_derivative(given: NodeInput, axis: int) -> int | Unowned:
    return batch_axis(given, axis, batched_slots=2) if given.output == 0 else UNKNOWN


def _before_space(rank: int, given: NodeInput, axis: int) -> int | Unowned:
    return axis if axis < len(given.output_shape) - rank else UNKNOWN


def convolution(use: ParameterUse) -> list[Term] | None:
    if use.slot == 2:
        rows = ("row", "out", *axis_names(len(use.output_shape) - 2, "position"))
        return [use.term(rows, ("out",), (use.delta, rows))]
    return _kernel_gradient(use, use.saved("input"), use.delta) if use.slot == 1 else None


def convolution_derivative(use: ParameterUse) -> list[Term] | None:
    """The input's gradient is a transposed convolution by the same kernel."""
    if use.slot != 2 or not use.has_first_delta_only:
        return None
    return _kernel_gradient(use, use.delta, use.saved("grad_output"))


def _kernel_gradient(use: ParameterUse, input_side: Tensor, output_side: Tensor) -> list[Term]:
    """The side that the kernel slides over is cut into patches, and the other side weights them."""
    setting, rank = use.node.setting, len(use.shape) - 2
    image, weights = (output_side, input_side) if setting("transposed") else (input_side, output_side)
    settings = map(setting, ("stride", "padding", "dilation"))
    window = Window(use.shape[2:], *(each * rank if len(each) == 1 else each for each in settings))
    group = ("group",) if setting("groups") > 1 else ()
    if group:
        image, weights = (side.unflatten(-rank - 1, (setting("groups"), -1)) for side in (image, weights))
    kernel, positions = axis_names(rank, "kernel"), axis_names(rank, "position")
    patches = Patches.of(image, window, weights.shape[-rank:])
    first = weights, ("row", *group, "out", *positions)
    second = patches, ("row", *group, "in", *kernel, *positions)
    rows = ("row", "channel", *axis_names(rank, "space"))
    return [use.term(rows, (*group, "out", "in", *kernel), first, second)]


def _unfused_pooling(node: Node, read: Reader) -> Unfused:
    """Only Apple's GPUs build this node, and torch has no derivative of its backward."""
    settings = list(map(node.setting, ("kernel_size", "stride", "padding", "dilation", "ceil_mode")))
    return Unfused([read("self")], lambda x: torch.ops.aten.max_pool2d_with_indices(x, *settings)[:1])


def _saves_jacobian(node: Node, slot: int) -> bool:
    return slot > 0 and not node.setting("transposed")


define("Convolution", axis_map=batch_axis, rule=convolution, data_slot=0)
define("Convolution", curvature=multilinear, added_slot=2, saves_jacobian=_saves_jacobian)
define("ConvolutionBackward", axis_map=_batch_axis_of_derivative, rule=convolution_derivative)
define("MaxPool2D", unfuse=_unfused_pooling)
define("Im2Col Col2Im", curvature=piecewise_linear)

# These are piecewise linear over the last so many axes, whatever lies before them. Not each exists in every rank.
_PATTERNS = """
    MaxPool{}D MaxPool{}DWithIndices AvgPool{}D AdaptiveAvgPool{}D AdaptiveMaxPool{}D ReflectionPad{}D
    ReplicationPad{}D UpsampleNearest{}D UpsampleNearestExact{}D UpsampleLinear{}D UpsampleBilinear{}D
    UpsampleBicubic{}D UpsampleTrilinear{}D
"""
SPATIAL = {pattern.format(rank): rank for rank in (1, 2, 3) for pattern in _PATTERNS.split()}
SPATIAL |= {"PixelShuffle": 3, "PixelUnshuffle": 3}
for _op_type, _rank in SPATIAL.items():
    define([_op_type, _op_type + "Backward"], axis_map=partial(_before_space, _rank))
    define(_op_type, curvature=piecewise_linear)
