"""The nodes that only Apple's GPUs build, but for their LSTM: a linear layer and max pooling, each in one piece."""

from __future__ import annotations

import torch

from exgrad.einsum.expression import axis_names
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
)
from exgrad.ops.elementwise import broadcast, broadcast_axis


def _linear_axis(given: NodeInput, axis: int) -> int | Unowned:
    rank = len(given.output_shape)
    if given.slot == 2:
        return broadcast_axis(given, axis)
    if len(given.shape) != (2 if given.slot else rank):  # the weight is a vector
        return UNKNOWN
    if axis == rank - 1:
        return 0 if given.slot else SHARED
    return SHARED if given.slot else axis


def _derivative_axis(given: NodeInput, axis: int) -> int | Unowned:
    if given.output != 0 or axis == len(given.output_shape) - 1:
        return UNKNOWN
    return axis if given.slot < 2 else SHARED


def linear(use: ParameterUse) -> list[Term] | None:
    if use.slot == 2:
        return broadcast(use)
    if len(use.shape) != (2 if use.slot else len(use.output_shape)):
        return None
    positions = axis_names(len(use.output_shape) - 1, "row")
    rows, indices = (*positions, "out"), ((*positions, "in"), ("out", "in"))
    other = use.saved("input" if use.slot else "weight")
    return [use.term(rows, indices[use.slot], (use.delta, rows), (other, indices[1 - use.slot]))]


def linear_derivative(use: ParameterUse) -> list[Term] | None:
    """The input's gradient is the output's times the weight."""
    if use.slot != 2 or len(use.shape) != 2 or not use.has_first_delta_only:
        return None
    positions = axis_names(len(use.output_shape) - 1, "row")
    rows = (*positions, "in")
    return [use.term(rows, ("out", "in"), (use.saved("grad_output"), (*positions, "out")), (use.delta, rows))]


def _unfused_pooling(node: Node, read: Reader) -> Unfused:
    settings = list(map(node.setting, ("kernel_size", "stride", "padding", "dilation", "ceil_mode")))
    return Unfused([read("self")], lambda x: torch.ops.aten.max_pool2d_with_indices(x, *settings)[:1])


define("Linear", axis_map=_linear_axis, rule=linear, symbolic=True, looks_up_rows=True, data_slot=0)
define("Linear", curvature=multilinear, added_slot=2, saves_jacobian=lambda node, slot: True)
define("LinearBackward", axis_map=_derivative_axis, rule=linear_derivative)
define("MaxPool2D", unfuse=_unfused_pooling)  # torch has no derivative of its backward
