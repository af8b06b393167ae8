"""Operations that work along some axes and leave the others alone: softmax, scans, flips, FFTs and padding."""

from __future__ import annotations

import torch
from torch import Tensor

from exgrad.checks import working_dtype
from exgrad.errors import ExgradError
from exgrad.graph.freshness import NO_DERIVATIVE
from exgrad.graph.nodes import Node, Reader, SavedTensors
from exgrad.ops.base import UNKNOWN, LocalHessian, NodeInput, Unfused, Unowned, define, piecewise_linear


def off_the_axis(given: NodeInput, axis: int) -> int | Unowned:
    rank = len(given.output_shape)
    worked_on = given.node.axes("dims" if given.node.saves("dims") else "dim", rank)
    return axis if len(given.shape) == rank and axis not in worked_on else UNKNOWN


def _unpadded_axis(given: NodeInput, axis: int) -> int | Unowned:
    start = 2 * (len(given.output_shape) - 1 - axis)
    return UNKNOWN if any(given.node.setting("pad")[start : start + 2]) else axis


def _off_the_windows(given: NodeInput, axis: int) -> int | Unowned:
    rank = min(len(given.shape), len(given.output_shape))
    unfolded = given.node.axes("dimension" if given.node.op_type == "Unfold" else "dim", rank)
    return UNKNOWN if axis in unfolded or axis >= rank else axis


def _first_axis(given: NodeInput, axis: int) -> int | Unowned:
    return 0 if axis == 0 and given.node.setting("reduction") == 0 else UNKNOWN


def _softmax_hessian(node: Node, slot: int, delta: Tensor) -> LocalHessian:
    """Z = (I − p·1ᵀ)·diag(w)·(I − 1·pᵀ), with w = p ⊙ (δ − p·δ). For the logarithm, w = −p·Σδ."""
    dim = node.setting("dim") % delta.ndim - delta.ndim
    probabilities: Tensor = SavedTensors().read(node, "result").detach().to(working_dtype(delta.dtype))
    if node.op_type == "LogSoftmax":
        probabilities = probabilities.exp()
        factors = -delta.sum(dim, keepdim=True)
    else:
        factors = delta - (probabilities * delta).sum(dim, keepdim=True)
    scales = (probabilities * factors.abs()).sqrt()

    def times_sqrt(vectors: Tensor) -> Tensor:
        scaled = vectors * scales
        return scaled.addcmul_(probabilities, scaled.sum(dim, keepdim=True), value=-1)

    return LocalHessian(torch.where(factors < 0, -1.0, 1.0).expand(delta.shape), times_sqrt, None)


def _unfused_logcumsumexp(node: Node, read: Reader) -> Unfused:
    """As a scan in doubling steps. Torch's own second derivative is wrong wherever δ has a zero."""
    dim = node.setting("dim")

    def forward(inputs: Tensor) -> list[Tensor]:
        sums, step = torch.atleast_1d(inputs).movedim(dim, 0), 1
        while step < len(sums):
            sums, step = torch.cat([sums[:step], torch.logaddexp(sums[step:], sums[:-step])]), 2 * step
        return [sums.movedim(0, dim).reshape_as(inputs)]

    return Unfused([read("self")], forward)


def _refuse_saved_gradient(node: Node, read: Reader) -> None:
    """The kernel saves its gradient, which torch then takes for a constant. Its second derivative would be zero."""
    raise ExgradError(NO_DERIVATIVE.format("_ctc_loss_backward"))


define("CudnnCtcLoss MiopenCtcLoss", unfuse=_refuse_saved_gradient)
define("Logcumsumexp", unfuse=_unfused_logcumsumexp)
define("SoftmaxBackwardData LogSoftmaxBackwardData", axis_map=off_the_axis)
define("Softmax SafeSoftmax LogSoftmax", axis_map=off_the_axis, local_hessian=_softmax_hessian)
define("Cumprod Logcumsumexp Glu GluBackward", axis_map=off_the_axis)
define("Cumsum Flip Roll FftC2C FftR2C FftC2R", axis_map=off_the_axis, curvature=piecewise_linear)
define("ConstantPadNd", axis_map=_unpadded_axis, curvature=piecewise_linear)
define("Unfold UnfoldBackward", axis_map=_off_the_windows, curvature=piecewise_linear)
_LIKELIHOODS = "NllLoss NllLoss2D NllLossBackward NllLoss2DBackward"
define(_LIKELIHOODS, axis_map=_first_axis, curvature=piecewise_linear)
