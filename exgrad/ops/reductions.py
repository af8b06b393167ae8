"""Sums, extremes, norms and variances. Parameters enter them in penalties, and in normalised weights."""

from exgrad.einsum.expression import axis_names
from exgrad.ops.base import NodeInput, ParameterUse, Term, define, piecewise_linear
from exgrad.ops.elementwise import deltas_and_slopes


def surviving_axis(given: NodeInput, axis: int) -> int:
    rank = len(given.shape)
    if rank == len(given.output_shape):  # the reduced axes were kept, with length one
        return axis
    reduced = given.node.axes("dim", rank)
    return [survivor for survivor in range(rank) if survivor not in reduced][axis]


def reduction(use: ParameterUse) -> list[Term] | None:
    """Each entry of the input feeds one of the output, so its gradient is that one's δ times a slope."""
    output, reduced = axis_names(len(use.shape)), use.node.axes("dim", len(use.shape))
    rows = tuple(name for axis, name in enumerate(output) if axis not in reduced)
    if len(use.output_shape) == len(output):
        rows = tuple(f"{name} reduced" if axis in reduced else name for axis, name in enumerate(output))
    if len(rows) != len(use.output_shape) or (pairs := deltas_and_slopes(use)) is None:
        return None
    return [use.term(rows, output, (delta, rows), (slopes, output)) for delta, slopes in pairs]


_PIECEWISE_LINEAR = "Sum Mean Amax Amin Max Min "
_SMOOTH = "Logsumexp Prod Var Std VarMean StdMean Norm LinalgVectorNorm"
define(_PIECEWISE_LINEAR + _SMOOTH, axis_map=surviving_axis, rule=reduction, symbolic=True)
define(_PIECEWISE_LINEAR, curvature=piecewise_linear)
