"""Matrix products, with a parameter on either side. ``Linear`` is the node that Apple's GPUs build for a layer."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from exgrad.einsum.expression import Factor, Indices, axis_names
from exgrad.einsum.segments import Segments
from exgrad.graph.nodes import Node, Reader
from exgrad.ops.base import (
    SHARED,
    UNKNOWN,
    NodeInput,
    ParameterUse,
    Table,
    Term,
    Unowned,
    define,
    multilinear,
)
from exgrad.ops.elementwise import broadcast, broadcast_axis, constant
from exgrad.ops.lookups import Bags, bag_gradient
from exgrad.ops.tables import gathered_from, to_host


class Equation(NamedTuple):
    """A product as an einsum. Its factors lie at the slots from ``first`` on, and any other input is added to it."""

    output: Indices
    factors: tuple[Indices, ...]
    saved_as: tuple[str, ...]
    first: int = 0

    def at(self, slot: int) -> Indices | None:
        return self.factors[slot - self.first] if 0 <= slot - self.first < len(self.factors) else None


_MATRICES = ("row", "in"), ("in", "out")
_BATCHES = ("batch", "row", "in"), ("batch", "in", "out")
_EQUATIONS = {
    "Mm": Equation(("row", "out"), _MATRICES, ("self", "mat2")),
    "Addmm": Equation(("row", "out"), _MATRICES, ("mat1", "mat2"), 1),
    "SparseAddmm": Equation(("row", "out"), _MATRICES, ("mat1", "mat2"), 1),
    "Bmm": Equation(("batch", "row", "out"), _BATCHES, ("self", "mat2")),
    "Baddbmm": Equation(("batch", "row", "out"), _BATCHES, ("batch1", "batch2"), 1),
    "Addbmm": Equation(("row", "out"), _BATCHES, ("batch1", "batch2"), 1),
    "Mv": Equation(("row",), (("row", "in"), ("in",)), ("self", "vec")),
    "Addmv": Equation(("row",), (("row", "in"), ("in",)), ("mat", "vec"), 1),
    "Dot": Equation((), (("in",), ("in",)), ("self", "tensor")),
    "Addr": Equation(("row", "out"), (("row",), ("out",)), ("vec1", "vec2"), 1),
}


def _equation(given: NodeInput) -> Equation:
    node = given.node
    if node.op_type in _EQUATIONS:
        return _EQUATIONS[node.op_type]
    if node.op_type == "Trilinear":
        axes = axis_names(len(given.output_shape) + len(node.setting("sumdim")))
        lacking = map(node.setting, ("sumdim", "expand1", "expand2", "expand3"))
        output, *factors = [
            tuple(name for dim, name in enumerate(axes) if dim not in dims) for dims in lacking
        ]
        return Equation(output, tuple(factors), ("i1", "i2", "i3"))
    rows = axis_names(len(given.output_shape) - 1, "row")  # of a Linear, or of its derivative
    return Equation((*rows, "out"), ((*rows, "in"), ("out", "in")), ("input", "weight"))


def _factors_axis(given: NodeInput, axis: int) -> int | Unowned:
    equation = _equation(given)
    if (indices := equation.at(given.slot)) is None:
        return broadcast_axis(given, axis)
    if len(indices) != len(given.shape):  # a Linear whose weight is a vector
        return UNKNOWN
    return indices.index(equation.output[axis]) if equation.output[axis] in indices else SHARED


def _sparse_rows(given: NodeInput, read: Reader) -> Bags | None:
    """A constant sparse matrix, times this input, sums bags of its rows."""
    equation = _EQUATIONS.get(given.node.op_type)
    if equation is None or equation.factors is not _MATRICES or given.slot != equation.first + 1:
        return None
    matrix = read(equation.saved_as[0])
    if matrix.layout == torch.strided or matrix.requires_grad:
        return None
    matrix = matrix.to_sparse_coo().coalesce()
    rows, columns = matrix.indices().clone()
    return Bags(to_host(rows)[0], columns, matrix.values() * given.node.setting("alpha", 1))


def _owners_of_summed_rows(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    if len(table) == 1 or (bags := _sparse_rows(given, read)) is None:
        return UNKNOWN
    return gathered_from(table[bags.bags], [to_host(bags.ids)[0][:, None], 1], given.shape)


def linear(use: ParameterUse) -> list[Term] | None:
    """The gradient by one factor is δ times all the others."""
    node, equation = use.node, _equation(use)
    if (own := equation.at(use.slot)) is None:
        return broadcast(use, node.setting("beta", 1))
    if node.op_type == "SparseAddmm" and use.slot == 1:  # that gradient has the sparse factor's pattern
        return None
    if (len(own), len(equation.output)) != (len(use.shape), len(use.output_shape)):
        return None
    if (members := _sparse_rows(use, partial(use.saved_tensors.read, node))) is not None:
        return bag_gradient(use, members)
    factors: list[Factor] = [(use.delta, equation.output)]
    for number, name in enumerate(equation.saved_as):
        if number + equation.first != use.slot:
            factors.append((use.saved(name), equation.factors[number]))
    if equation.first and (alpha := node.setting("alpha")) != 1:
        factors.append(constant(use, alpha))
    return [use.term(equation.output, own, *factors)]


def _derivative_axis(given: NodeInput, axis: int) -> int | Unowned:
    if given.output != 0 or axis == len(given.output_shape) - 1:
        return UNKNOWN
    return axis if given.slot < 2 else SHARED


def linear_derivative(use: ParameterUse) -> list[Term] | None:
    """The input's gradient is the output's times the weight."""
    if use.slot != 2 or len(use.shape) != 2 or not use.has_first_delta_only:
        return None
    layer = _equation(use)
    rows, weight = layer.factors
    return [use.term(rows, weight, (use.saved("grad_output"), layer.output), (use.delta, rows))]


def _rows_of_experts(given: NodeInput, axis: int) -> int | Unowned:
    if axis != 0 or len(given.output_shape) != 2:
        return UNKNOWN
    return SHARED if given.slot else 0


def experts(use: ParameterUse) -> list[Term] | None:
    """Consecutive groups of rows, each times its own matrix of a stack."""
    if use.slot != 1 or len(use.output_shape) != 2 or len(use.shape) != 3:
        return None
    (ends,), inputs, delta, rows = to_host(use.saved("offs")), use.saved("self"), use.delta, ("row", "out")
    if ends[-1] < len(inputs):  # rows past the last group are uninitialised
        unused = torch.arange(len(inputs), device=inputs.device)[:, None] >= int(ends[-1])
        inputs, delta = inputs.masked_fill(unused, 0), delta.masked_fill(unused, 0)
    chosen = Segments.of(ends.searchsorted(np.arange(len(inputs)), "right"), len(ends), inputs.device)
    factors = (delta, rows), (inputs, ("row", "in")), (chosen, ("row", "expert"))
    return [use.term(rows, ("expert", "in", "out"), *factors)]


def _is_unscaled(node: Node, slot: int) -> bool:
    return bool(node.setting("alpha", 1) == node.setting("beta", 1) == 1)


_PRODUCTS = [*_EQUATIONS, "Trilinear", "Linear"]
define(_PRODUCTS, axis_map=_factors_axis, rule=linear, symbolic=True, looks_up_rows=True)
define([*_PRODUCTS, "GroupedMm"], curvature=multilinear)
define([name for name, equation in _EQUATIONS.items() if equation.first], added_slot=0)
define("Linear", added_slot=2)
define("Mm Bmm Linear", data_slot=0)
define("Addmm SparseAddmm", data_slot=1)
define("Mm Addmm Linear", saves_jacobian=_is_unscaled)
define("Mm Addmm SparseAddmm", owner_map=_owners_of_summed_rows)
define("LinearBackward", axis_map=_derivative_axis, rule=linear_derivative)
define("GroupedMm", axis_map=_rows_of_experts, rule=experts)
