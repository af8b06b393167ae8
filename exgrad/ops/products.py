"""Matrix products, with a parameter on either side."""

from __future__ import annotations

from typing import NamedTuple

import torch

from exgrad.einsum.expression import Factor, Indices
from exgrad.einsum.one_hot import OneHot
from exgrad.graph.nodes import Node
from exgrad.ops.base import SHARED, NodeInput, ParameterUse, Term, Unowned, define, multilinear
from exgrad.ops.elementwise import broadcast, broadcast_axis, constant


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


def linear(use: ParameterUse) -> list[Term] | None:
    """The gradient by one factor is δ times all the others."""
    rows, indices, saved_as, first = _EQUATIONS.get(use.node.op_type) or _trilinear_equation(use)
    if use.slot < first:
        return broadcast(use, use.node.setting("beta"))
    if use.node.op_type == "SparseAddmm" and use.slot == 1:  # that gradient has the sparse factor's pattern
        return None
    factors: list[Factor] = [(use.delta, rows)]
    for number, name in enumerate(saved_as):
        if number + first != use.slot:
            factors.append((use.saved(name), indices[number]))
    if first and (alpha := use.node.setting("alpha")) != 1:
        factors.append(constant(use, alpha))
    return [use.term(rows, indices[use.slot - first], *factors)]


def experts(use: ParameterUse) -> list[Term] | None:
    """Consecutive groups of rows, each times its own matrix of a stack."""
    if use.slot != 1 or len(use.output_shape) != 2 or len(use.shape) != 3:
        return None
    ends, inputs, rows = use.saved("offs"), use.saved("self"), ("row", "out")
    groups = torch.bucketize(torch.arange(len(inputs), device=ends.device), ends, right=True)
    inputs = inputs.masked_fill(groups[:, None] == len(ends), 0)  # rows past the last group are uninitialised
    chosen = OneHot(groups, len(ends)), ("row", "expert")
    return [use.term(rows, ("expert", "in", "out"), (use.delta, rows), (inputs, ("row", "in")), chosen)]


def _is_unscaled(node: Node, slot: int) -> bool:
    return bool(node.setting("alpha", 1) == node.setting("beta", 1) == 1)


_PRODUCTS = [*_EQUATIONS, "Trilinear"]
define(_PRODUCTS, axis_map=_factors_axis, rule=linear, symbolic=True, takes_table=True, curvature=multilinear)
define("Mm Bmm", data_slot=0)
define("Addmm", data_slot=1)
define("Mm Addmm", saves_jacobian=_is_unscaled)
define("GroupedMm", rule=experts)
