"""Operations where each entry of the output depends on one entry of each input, after broadcasting.

Parameters enter them as biases, scales, class tokens and slopes. A new one only needs its name in a list at the end.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from exgrad.einsum.expression import Factor, Indices, axis_names
from exgrad.einsum.operands import Operand, tensors_of
from exgrad.graph.nodes import Node, Reader, Shape
from exgrad.graph.passes import differentiate
from exgrad.graph.topology import Mask
from exgrad.ops.base import (
    OPS,
    SHARED,
    LocalHessian,
    NodeInput,
    ParameterUse,
    Reaches,
    Table,
    Term,
    Unfused,
    Unowned,
    define,
    multilinear,
    piecewise_linear,
)
from exgrad.ops.tables import collapse, reshaped


def broadcast_axis(given: NodeInput, axis: int) -> int | Unowned:
    axis += len(given.shape) - len(given.output_shape)
    return SHARED if axis < 0 or given.shape[axis] == 1 else axis


def broadcast(use: ParameterUse, *slopes: Tensor | float) -> list[Term]:
    """δ times the slopes, summed over the axes that the input was broadcast along."""
    rows = axis_names(len(use.output_shape))
    factors: list[Factor] = [(use.delta, rows)]
    for slope in slopes:
        if isinstance(slope, Tensor) and (slope.device == use.delta.device or slope.requires_grad):
            factors.append((slope.squeeze().to(use.delta.device), _long_axes(rows, slope.shape)))
        elif slope != 1:  # a Python number is saved as a float64 on the CPU
            factors.append(constant(use, float(slope)))
    return [use.term(rows, _long_axes(rows, use.shape), *factors)]


def constant(use: ParameterUse, value: float) -> Factor:
    dtype = torch.promote_types(use.node.dtype(), torch.float32)
    return torch.full((), value, dtype=dtype, device=use.delta.device), ()


def deltas_and_slopes(use: ParameterUse) -> list[tuple[Operand, Tensor]] | None:
    """Each δ, with what the node makes of ones in its place."""
    node, pairs = use.node, []
    for output, delta in enumerate(use.deltas):
        if delta is None:
            continue
        # Zeros for the other outputs, since some nodes answer None unless they get them all.
        seeds = [
            torch.full((), number == output, dtype=node.dtype(number), device=delta.device).expand(shape)
            for number, shape in enumerate(node.shapes)
        ]
        if (slopes := node.backward(seeds)[use.slot]) is None:
            continue
        if OPS[node.op_type].curvature is piecewise_linear:  # torch may have no derivative of these constants
            slopes = slopes.detach()
        # Autograd drops a masked NaN by selecting, where a product with a slope of zero would keep it.
        can_mask = isinstance(delta, Tensor) and slopes.shape == use.output_shape
        # On an accelerator, masking is quicker than waiting to learn whether it is needed.
        if (can_mask and not delta.is_cpu) or not all(t.isfinite().all() for t in tensors_of(delta)):
            if not can_mask:
                return None
            delta = delta.masked_fill((slopes == 0) & ~delta.isfinite(), 0)
        pairs.append((delta, slopes))
    return pairs


def elementwise(use: ParameterUse) -> list[Term] | None:
    """The node itself knows its slopes."""
    pairs = deltas_and_slopes(use)
    if pairs is None or any(slopes.shape != use.output_shape for _, slopes in pairs):
        return None
    return [term for delta, slopes in pairs for term in broadcast(replace(use, deltas=[delta]), slopes)]


def offset(use: ParameterUse) -> list[Term]:
    sign = -1 if use.node.op_type == "Sub" else 1
    return broadcast(use, sign * use.node.setting("alpha", 1) if use.slot else 1)


def scale(use: ParameterUse) -> list[Term]:
    return broadcast(use, use.saved("self" if use.slot else "other"))


def quotient(use: ParameterUse) -> list[Term]:
    if use.node.setting("rounding_mode") is not None:
        return []
    divisor = use.saved("other")
    if isinstance(divisor, Tensor):
        divisor = divisor.to(torch.promote_types(use.node.dtype(), torch.float32))
    if use.slot == 0:
        return broadcast(use, 1 / divisor)
    return broadcast(use, use.saved("self"), -1 / divisor / divisor)


def _copies(given: NodeInput) -> Shape:
    """The output's shape, with each axis split into the copies and the input's axis."""
    repeats = given.node.setting("repeats")
    sizes = (1,) * (len(repeats) - len(given.shape)) + given.shape
    return tuple(size for pair in zip(repeats, sizes, strict=True) for size in pair)


def repeat(use: ParameterUse) -> list[Term]:
    shape = _copies(use)
    rows = axis_names(len(shape))
    return [use.term(rows, rows[1::2], (use.delta_as(shape), rows), shape=shape)]


def _owners_of_repeated(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    shape = _copies(given)
    found = collapse(reshaped(table, given.output_shape, shape), tuple(range(0, len(shape), 2)))
    return SHARED if found is None else found.reshape(found.shape[1::2][-len(given.shape) :])


@lru_cache(maxsize=4096)
def _long_axes(rows: Indices, shape: Shape) -> Indices:
    return tuple(name for name, size in zip(rows[len(rows) - len(shape) :], shape, strict=True) if size != 1)


def _curved_in_divisor(node: Node, reaches: Reaches) -> Mask:
    return reaches.get(1, 0)


def _diagonal_hessian(node: Node, slot: int, delta: Tensor) -> LocalHessian:
    with torch.enable_grad():
        first = node.backward([delta])[slot]
    second = None
    if first is not None:
        (second,) = differentiate([first], [torch.ones_like(first)], [node.inputs[slot]])
    second = torch.zeros_like(delta) if second is None else second
    return LocalHessian(torch.where(second < 0, -1.0, 1.0), partial(torch.mul, second.abs().sqrt()), second)


def _unfused_hardsigmoid(node: Node, read: Reader) -> Unfused:
    return Unfused([read("self")], lambda x: [torch.nn.functional.hardtanh(x, -3, 3) / 6 + 0.5])


_PIECEWISE_LINEAR = """
    Add Sub Rsub Neg Expand Where MaskedFill CopyBackwards Relu LeakyRelu Hardtanh Threshold Abs Clamp ClampMin
    ClampMax Maximum Minimum Hardshrink Softshrink Hardsigmoid NativeDropout FusedDropout RreluWithNoise NanToNum
    Conj Complex Floor Ceil Round Trunc Sign Sgn Zero Fill Tril Triu
"""
_SMOOTH = """
    Tanh Sigmoid Gelu Silu Mish Elu Celu Softplus LogSigmoid Hardswish Exp Exp2 Expm1 Log Log2 Log10 Log1P Logit
    Sqrt Rsqrt Reciprocal Pow Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Erf Erfc Erfinv Lgamma
    Digamma MseLoss SmoothL1Loss HuberLoss SoftMarginLoss BinaryCrossEntropy BinaryCrossEntropyWithLogits
"""
_OTHERS = """
    Mul Div Addcmul Addcdiv Lerp Atan2 Hypot Logaddexp Xlogy Polar Angle PreluKernel
    ThresholdBackward LeakyReluBackward HardtanhBackward HardshrinkBackward SoftshrinkBackward TanhBackward
    SigmoidBackward GeluBackward EluBackward SoftplusBackward LogSigmoidBackward HardswishBackward
    NativeDropoutBackward PreluKernelBackward RreluWithNoiseBackward
"""
_ALL = _PIECEWISE_LINEAR + _SMOOTH + _OTHERS
define(_ALL, axis_map=broadcast_axis, elementwise=True, rule=elementwise, symbolic=True)
define(_PIECEWISE_LINEAR, curvature=piecewise_linear)
define(_SMOOTH, local_hessian=_diagonal_hessian)
define("Add Sub Expand", rule=offset)
define("Mul", rule=scale)
define("Mul PreluKernel", curvature=multilinear)
define("Div", rule=quotient, curvature=_curved_in_divisor)
define("Hardsigmoid", unfuse=_unfused_hardsigmoid)  # torch has no derivative of its backward
# An axis that is really repeated fails the check of its length.
define("Repeat", axis_map=broadcast_axis, owner_map=_owners_of_repeated)
define("Repeat", rule=repeat, curvature=piecewise_linear)
_LOSS_DERIVATIVES = "MseLossBackward SmoothL1LossBackward HuberLossBackward BinaryCrossEntropyBackward"
define(_LOSS_DERIVATIVES, axis_map=broadcast_axis)
