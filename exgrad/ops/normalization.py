"""Normalisation layers: a shift's gradient is δ, and a scale's is δ times the normalised input."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from exgrad.checks import working_dtype
from exgrad.einsum.expression import Factor, axis_names
from exgrad.graph.nodes import Node, Reader, SavedTensors, Shape
from exgrad.graph.topology import Mask
from exgrad.ops.base import (
    SHARED,
    UNKNOWN,
    LocalHessian,
    NodeInput,
    ParameterUse,
    Reaches,
    Term,
    Unfused,
    Unowned,
    define,
    multilinear,
)
from exgrad.ops.convolution import batch_axis

_LIBRARY_DERIVATIVES = "CudnnBatchNormBackward", "MiopenBatchNormBackward"  # built in training mode only


def _layer_norm_axis(given: NodeInput, axis: int) -> int | Unowned:
    if given.output != 0 or axis >= len(given.output_shape) - len(_last_dims(given.node)):
        return UNKNOWN
    return axis if given.slot < (4 if given.node.op_type.endswith("Backward") else 1) else SHARED


def _batch_norm_axis(given: NodeInput, axis: int) -> int | Unowned:
    """Whether the batch's statistics mix examples is decided by the caller, which knows ``mixing``."""
    derivative = given.node.op_type.endswith("Backward")
    if given.output != 0 or (derivative and axis != 1 and _is_training(given.node)):
        return UNKNOWN
    if len(given.shape) == len(given.output_shape):
        return axis
    return 0 if axis == 1 else SHARED  # an instance norm folds the examples into the channels


def _pools_batch(node: Node, axis: int | None) -> bool:
    """An instance norm is a batch norm too, on a batch of one."""
    return _is_training(node) and (node.shapes[0][0] > 1 if axis is None else axis != 1)


def _is_training(node: Node) -> bool:
    always = node.op_type in ("BatchNormWithUpdate", *_LIBRARY_DERIVATIVES)
    return bool(node.setting("training", node.setting("train", always)))


def layer_norm(use: ParameterUse) -> list[Term] | None:
    dims = _last_dims(use.node)
    if use.slot != 1:
        return _affine(use, dims) if use.slot == 2 else None
    inputs = use.saved("input")
    if use.node.op_type == "NativeLayerNorm":
        return _affine(use, dims, _normalised(inputs, dims, use.saved("result1"), use.saved("result2"))[0])
    scale = use.saved("result1").view(*inputs.shape[: dims[0]], *[1] * len(dims))
    return _affine(use, dims, _normalised(inputs, dims, None, scale)[0])


def group_norm(use: ParameterUse) -> list[Term] | None:
    if use.slot != 1:
        return _affine(use, (1,)) if use.slot == 2 else None
    groups = use.saved("input").reshape(use.output_shape[0], use.node.setting("group"), -1)
    mean, scale = (use.saved(name).view(*groups.shape[:2], 1) for name in ("result1", "result2"))
    return _affine(use, (1,), _normalised(groups, (2,), mean, scale)[0].view(use.output_shape))


def batch_norm(use: ParameterUse) -> list[Term] | None:
    if use.slot != 1:
        return _affine(use, (1,)) if use.slot == 2 else None
    inputs = use.saved("input")
    if not _is_training(use.node):
        centred = inputs - _by_channel(use.saved("running_mean"), inputs.ndim)
        return _affine(use, (1,), centred.mul_(_running_scale(use)))
    mean, scale = (_by_channel(use.saved(name), inputs.ndim) for name in ("result1", "result2"))
    return _affine(use, (1,), _normalised(inputs, (0, *range(2, inputs.ndim)), mean, scale)[0])


def layer_norm_derivative(use: ParameterUse) -> list[Term] | None:
    """The input's gradient is J·(weight·grad_out), with J the normalisation's Jacobian, which is symmetric."""
    if use.slot < 4 or not use.has_first_delta_only:
        return None
    if use.slot == 5:
        return []
    dims, rows = _last_dims(use.node), axis_names(len(use.output_shape))
    unit, scale = _normalised(use.saved("input"), dims, use.saved("mean"), use.saved("rstd"))
    pushed = _times_jacobian(use.delta, unit, scale, dims)
    return [use.term(rows, rows[dims[0] :], (pushed, rows), (use.saved("grad_out"), rows))]


def batch_norm_derivative(use: ParameterUse) -> list[Term] | None:
    if use.slot != 2 or _is_training(use.node) or not use.has_first_delta_only:
        return None
    return _affine(use, (1,), use.saved("grad_out") * _running_scale(use))


def weight_norm(use: ParameterUse) -> list[Term] | None:
    """For w = g·u with u = v/‖v‖: the gradient by g is δ·u, and by v it is (δ − (δ·u)u)·g/‖v‖."""
    if not use.has_first_delta_only:
        return None
    direction, gain, rows = use.saved("v"), use.saved("g"), axis_names(len(use.output_shape))
    dim = use.node.setting("dim") % len(rows)
    others = [axis for axis in range(len(rows)) if axis != dim]
    length = torch.linalg.vector_norm(direction, dim=others, keepdim=True) if others else direction.abs()
    unit, kept = direction / length, (rows[dim],)
    if use.slot == 1:
        return [use.term(rows, kept, (use.delta, rows), (unit, rows))]
    summed = tuple(name if axis == dim else f"{name}'" for axis, name in enumerate(rows))
    return [
        use.term(rows, rows, (use.delta, rows), ((gain / length).flatten(), kept)),
        use.term(summed, rows, (use.delta, summed), (unit, summed), (-unit * gain / length, rows)),
    ]


def _affine(use: ParameterUse, dims: Shape, normalised: Tensor | None = None) -> list[Term]:
    if use.delta is None:  # only the statistics got a gradient
        return []
    rows = axis_names(len(use.output_shape))
    factors: list[Factor] = [(use.delta, rows)] + ([] if normalised is None else [(normalised, rows)])
    return [use.term(rows, tuple([rows[dim] for dim in dims]), *factors)]


def _normalised(inputs: Tensor, dims: Shape, mean: Tensor | None, scale: Tensor) -> tuple[Tensor, Tensor]:
    """``(inputs - mean) * scale``, and the scale. Saved statistics have no derivative, so a needed one is added."""
    if inputs.dtype.itemsize < 4:
        inputs = inputs.float()
    if not inputs.requires_grad:
        return inputs * scale if mean is None else (inputs - mean).mul_(scale), scale
    centred = inputs if mean is None else inputs - inputs.mean(dims, keepdim=True)
    variance = centred.square().mean(dims, keepdim=True)
    scale = (variance - variance.detach() + scale.detach() ** -2).rsqrt()
    return centred * scale, scale


def _times_jacobian(vectors: Tensor, unit: Tensor, scale: Tensor, dims: Shape) -> Tensor:
    centred = vectors - vectors.mean(dims, keepdim=True)
    return (centred - unit * (unit * vectors).mean(dims, keepdim=True)) * scale


def _last_dims(node: Node) -> Shape:
    return tuple(range(-len(node.setting("normalized_shape")), 0))


def _by_channel(statistic: Tensor, rank: int) -> Tensor:
    return statistic.view(-1, *[1] * (rank - 2))


def _running_scale(use: ParameterUse) -> Tensor:
    eps = use.node.setting("eps", use.node.setting("epsilon"))
    return _by_channel(use.saved("running_var") + eps, len(use.output_shape)).rsqrt()


def _curvature(node: Node, reaches: Reaches) -> Mask:
    """Linear in the scale and the shift, and with running statistics in the input too."""
    frozen = "BatchNorm" in node.op_type and not _is_training(node)
    return multilinear(node, reaches) | (0 if frozen else reaches.get(0, 0))


def _local_hessian(node: Node, slot: int, delta: Tensor) -> LocalHessian:
    """For each row of D entries that is normalised to y, with g = weight ⊙ δ and P the centring matrix:

    Z = −(c·P + (u·yᵀ + y·uᵀ)/D)/σ², where c = g·y/D and u = P·g − 1.5·c·y. That is D + 2 signed columns.
    """
    read, dtype = partial(SavedTensors().read, node), working_dtype(delta.dtype)
    layer, weight = node.op_type == "NativeLayerNorm", read("weight")
    if weight is not None:
        delta = delta * (weight if layer else _by_channel(weight, delta.ndim)).detach()
    swapped = int("BatchNorm" in node.op_type)  # its rows are the channels
    mean, scale = (read(name).detach().reshape(-1, 1).to(dtype) for name in ("result1", "result2"))
    g, y = (t.detach().transpose(0, swapped).reshape(len(mean), -1).to(dtype) for t in (delta, read("input")))
    y = (y - mean) * scale
    c = (g * y).mean(1, keepdim=True)
    u = g - g.mean(1, keepdim=True) - 1.5 * c * y
    u_size, y_size = (t.abs().mean(1, keepdim=True).clamp_min(torch.finfo(dtype).tiny) for t in (u, y))
    u, y = u / u_size, y / y_size  # of one size, so that their sum and difference lose no digits
    pair = torch.stack([u + y, u - y], 1) * (scale * (u_size * y_size / (2 * y.shape[1])).sqrt())[:, None]
    root, shape = scale * c.abs().sqrt(), delta.transpose(0, swapped).shape

    def times_sqrt(vectors: Tensor) -> Tensor:
        rows = (vectors[..., 2:] - vectors[..., 2:].mean(-1, keepdim=True)).mul_(root)
        rows.addcmul_(vectors[..., :1], pair[:, 0]).addcmul_(vectors[..., 1:2], pair[:, 1])
        return rows.reshape(*vectors.shape[:-2], *shape).transpose(-len(shape), swapped - len(shape))

    ones = torch.ones_like(c)
    signs = torch.cat([-ones, ones, torch.where(c > 0, -ones, ones).expand_as(y)], 1)
    return LocalHessian(signs, times_sqrt, None)


def _unfused_weight_norm(node: Node, read: Reader) -> Unfused:
    dim = node.setting("dim")
    return Unfused([read("v"), read("g")], lambda v, g: [v * (g / torch.norm_except_dim(v, 2, dim))])


def _unfused_derivative(node: Node, read: Reader) -> Unfused | None:
    """Of a layer norm or a batch norm. Torch's own holds the statistics fixed, which spoils the third derivative."""
    inputs, weight = read("input"), read("weight")
    layer, cudnn = node.op_type == "NativeLayerNormBackward", node.op_type in _LIBRARY_DERIVATIVES
    if layer:
        dims, mean, scale = _last_dims(node), read("mean"), read("rstd")
    elif _is_training(node):
        dims, names = (0, *range(2, inputs.ndim)), ("save_mean", "save_var" if cudnn else "save_invstd")
        mean, scale = (_by_channel(read(name), inputs.ndim) for name in names)
    else:
        return None

    def backward(delta: Tensor, inputs: Tensor, *rest: Tensor | None) -> list[Tensor]:
        unit, inverse = _normalised(inputs, dims, mean, scale)
        shape = inputs.shape[dims[0] :] if layer else scale.shape
        weighted = delta if rest[-1] is None else delta * rest[-1].view(shape)
        sums = [part.sum_to_size(shape).view(shape if layer else -1) for part in (delta * unit, delta)]
        return [_times_jacobian(weighted, unit, inverse, dims).to(inputs.dtype), *sums]

    if cudnn:
        return Unfused([inputs, read("grad_output"), weight], lambda x, delta, w: backward(delta, x, w))
    return Unfused([read("grad_out"), inputs, *[None] * (2 if layer else 0), weight], backward)


_BATCH_NORMS = """
    NativeBatchNorm NativeBatchNormLegit NativeBatchNormLegitNoTraining BatchNormWithUpdate BatchNormNoUpdate
    CudnnBatchNorm MiopenBatchNorm
"""
define("NativeLayerNorm FusedRmsNorm", axis_map=_layer_norm_axis, rule=layer_norm, curvature=_curvature)
define("NativeGroupNorm", axis_map=batch_axis, rule=group_norm, curvature=_curvature)
define(_BATCH_NORMS, axis_map=_batch_norm_axis, rule=batch_norm, curvature=_curvature)
define(_BATCH_NORMS, pools_batch=_pools_batch)
define("NativeLayerNorm NativeGroupNorm NativeBatchNorm", local_hessian=_local_hessian)
define("NativeLayerNormBackward", axis_map=_layer_norm_axis, rule=layer_norm_derivative)
define("NativeBatchNormBackward", axis_map=_batch_norm_axis, rule=batch_norm_derivative)
define("NativeLayerNormBackward NativeBatchNormBackward", unfuse=_unfused_derivative)
define(_LIBRARY_DERIVATIVES, axis_map=_batch_norm_axis, unfuse=_unfused_derivative)
# Torch's own second derivative of it is wrong.
define("WeightNormInterface", rule=weight_norm, symbolic=True, unfuse=_unfused_weight_norm)
