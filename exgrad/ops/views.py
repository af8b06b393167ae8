"""Operations that only move entries about. A term goes back through them by renaming and cutting its indices."""

from __future__ import annotations

from math import prod

import torch

from exgrad.einsum.expression import Einsum, Indices, unused_name
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.reshaping import common_shape, reshape
from exgrad.graph.nodes import Node, Shape
from exgrad.ops.along_axis import off_the_axis
from exgrad.ops.base import UNKNOWN, NodeInput, Unowned, define, piecewise_linear
from exgrad.ops.reductions import surviving_axis


def _unchanged(given: NodeInput, term: Einsum, leading: int) -> Einsum:
    return term


def _permutation(node: Node, rank: int) -> list[int]:
    """For each axis of the output, the input's axis that it came from."""
    if node.op_type == "Permute":
        return [dim % rank for dim in node.setting("dims")]
    order = list(range(rank))
    if rank > 1:
        first, second = (0, 1) if node.op_type == "T" else (node.setting("dim0"), node.setting("dim1"))
        order[first], order[second] = order[second], order[first]
    return order


def _transposed_axis(given: NodeInput, axis: int) -> int:
    return _permutation(given.node, len(given.shape))[axis]


def _through_transpose(given: NodeInput, term: Einsum, leading: int) -> Einsum:
    term, groups = _grouped(term, leading, given.output_shape)
    if given.node.op_type == "T":
        return _with_groups(term, leading, groups[::-1])
    order = _permutation(given.node, len(groups))
    return _with_groups(term, leading, [groups[order.index(axis)] for axis in range(len(groups))])


def _through_part(given: NodeInput, term: Einsum, leading: int) -> Einsum:
    """A part of a tensor is one-hot rows times that tensor."""
    node, shape = given.node, given.output_shape
    if prod(shape) == prod(given.shape):
        return term
    dim = node.setting("dim") % len(given.shape)
    term, groups = _grouped(term, leading, shape)
    size, device, whole = given.shape[dim], term.tensors()[0].device, unused_name("whole", term.indices)
    if len(shape) < len(given.shape):
        groups.insert(dim, ())
        places = torch.full((), node.setting("index", given.output) % size, device=device)
    else:
        start, step = sum(earlier[dim] for earlier in node.shapes[: given.output]), 1
        if node.op_type == "Slice":
            start, _, step = slice(*map(node.setting, ("start", "end", "step"))).indices(size)
        places = start + step * torch.arange(shape[dim], device=device).view(
            list(map(term.size, groups[dim]))
        )
    term = term.times(OneHot(places, size), (*groups[dim], whole))
    groups[dim] = (whole,)
    return _with_groups(term, leading, groups)


def _through_join(given: NodeInput, term: Einsum, leading: int) -> Einsum:
    shape = given.output_shape
    dim = given.node.setting("dim") % len(shape)
    start, length = (
        (given.slot, 1) if given.node.op_type == "Stack" else (_offset(given, dim), given.shape[dim])
    )
    term = reshape(term, leading, shape)
    return term.narrow(term.output[leading + dim], start, length)


def _offset(given: NodeInput, dim: int) -> int:
    """Inputs that need no gradient have left no shape in the graph, so a concatenation is asked where it cuts."""
    shape = given.output_shape
    places = torch.arange(shape[dim], dtype=torch.float64, device="cpu").view(
        -1, *[1] * (len(shape) - dim - 1)
    )
    piece = given.node.backward([places.expand(shape)])[given.slot]
    assert piece is not None
    return int(piece[(0,) * piece.ndim])


def _same_axis(given: NodeInput, axis: int) -> int:
    return axis  # a slice that keeps the length keeps everything


def _beside_new_axis(given: NodeInput, axis: int) -> int | Unowned:
    (new,) = given.node.axes("dim", len(given.output_shape))
    return UNKNOWN if axis == new else axis - (axis > new)


def _grouped(term: Einsum, leading: int, shape: Shape) -> tuple[Einsum, list[Indices]]:
    """The term with indices that each lie within one axis of ``shape``, and those of each axis."""
    if term.shape[leading:] == shape:
        return term, list(zip(term.output[leading:]))
    term = reshape(
        term, leading, common_shape(term.shape[leading:], shape) or tuple(s for s in shape if s > 1)
    )
    remaining, groups = list(term.output[leading:]), []
    for size in shape:
        group: Indices = ()
        while prod(map(term.size, group)) < size:
            group += (remaining.pop(0),)
        groups.append(group)
    return term, groups


def _with_groups(term: Einsum, leading: int, groups: list[Indices]) -> Einsum:
    return term.keeping(sum(groups, term.output[:leading]))


_RESHAPES = "View UnsafeView ReshapeAlias Squeeze Unsqueeze Alias Clone ToCopy LazyClone"
_SPLITS = "Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes"
for _op_types, _axis_map, _view in (
    (_RESHAPES, None, _unchanged),
    ("T Transpose Permute", _transposed_axis, _through_transpose),
    ("Slice", _same_axis, _through_part),
    ("Select Unbind", surviving_axis, _through_part),
    (_SPLITS, off_the_axis, _through_part),
    ("Cat", off_the_axis, _through_join),
    ("Stack", _beside_new_axis, _through_join),
):
    define(_op_types, axis_map=_axis_map, view=_view, curvature=piecewise_linear)
define(_RESHAPES, reshapes=True)
define("SliceBackward", axis_map=_same_axis)
define("SelectBackward", axis_map=_beside_new_axis)
define("Diagonal", curvature=piecewise_linear)
define("CopySlices", remedy="Replace the in-place operation on a view by an out-of-place one")
