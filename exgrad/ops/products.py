"""Matrix products, with a parameter on either side."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from exgrad.einsum.expression import Factor, Indices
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
    """A product as an einsum. If ``first`` is 1, the input at slot 0 is added to it."""

    output: Indices
    factors: tuple[Indices, ...]
    saved_as: tuple[str, ...]
    first: int = 0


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


def _trilinear_equation(given: NodeInput) -> Equation:
    node = given.node
    rank = len(given.output_shape) + len(node.setting("sumdim"))

    def all_but(name: str) -> Indices:
        return tuple(f"axis{dim}" for dim in range(rank) if dim not in node.setting(name))

    return Equation(all_but("sumdim"), tuple(all_but(f"expand{n}") for n in (1, 2, 3)), ("i1", "i2", "i3"))


def _factors_axis(given: NodeInput, axis: int) -> int | Unowned:
    output, factors, _, first = _EQUATIONS.get(given.node.op_type) or _trilinear_equation(given)
    if given.slot < first:
        return broadcast_axis(given, axis)
    indices = factors[given.slot - first]
    return indices.index(output[axis]) if output[axis] in indices else SHARED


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
    rows, indices, saved_as, first = _EQUATIONS.get(use.node.op_type) or _trilinear_equation(use)
    if use.slot < first:
        return broadcast(use, use.node.setting("beta"))
    if use.node.op_type == "SparseAddmm" and use.slot == 1:  # that gradient has the sparse factor's pattern
        return None
    if (members := _sparse_rows(use, partial(use.saved_tensors.read, use.node))) is not None:
        return bag_gradient(use, members)
    factors: list[Factor] = [(use.delta, rows)]
    for number, name in enumerate(saved_as):
        if number + first != use.slot:
            factors.append((use.saved(name), indices[number]))
    if first and (alpha := use.node.setting("alpha")) != 1:
        factors.append(constant(use, alpha))
    return [use.term(rows, indices[use.slot - first], *factors)]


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


_PRODUCTS = [*_EQUATIONS, "Trilinear"]
define(
    _PRODUCTS, axis_map=_factors_axis, rule=linear, symbolic=True, looks_up_rows=True, curvature=multilinear
)
define("Mm Bmm", data_slot=0)
define("Addmm SparseAddmm", data_slot=1)
define([name for name, equation in _EQUATIONS.items() if equation.first], added_slot=0)
define("Mm Addmm", saves_jacobian=_is_unscaled)
define("GroupedMm", axis_map=_rows_of_experts, rule=experts, curvature=multilinear)
define("Mm Addmm SparseAddmm", owner_map=_owners_of_summed_rows)
