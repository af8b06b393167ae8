"""Operations that only move entries about. A term goes back through them by renaming and cutting its indices."""

from __future__ import annotations

from math import prod

import numpy as np
import torch

from exgrad.einsum.expression import Einsum, Indices, unused_name
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.reshaping import common_shape, reshape
from exgrad.einsum.segments import Segments, row_index
from exgrad.graph.nodes import Node, Reader, Shape
from exgrad.ops.along_axis import off_the_axis
from exgrad.ops.base import UNKNOWN, NodeInput, Table, Unowned, define, piecewise_linear
from exgrad.ops.reductions import surviving_axis
from exgrad.ops.tables import NOBODY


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


def _part(given: NodeInput) -> tuple[int, range]:
    """The input's axis that a part was cut from, and the positions along it."""
    node = given.node
    dim = node.setting("dim") % len(given.shape)
    positions = range(given.shape[dim])
    if len(given.output_shape) < len(given.shape):
        return dim, positions[node.setting("index", given.output) :][:1]
    if node.op_type == "Slice":
        return dim, positions[slice(*map(node.setting, ("start", "end", "step")))]
    start = sum([earlier[dim] for earlier in node.shapes[: given.output]])
    return dim, positions[start : start + given.output_shape[dim]]


def _owners_of_whole(given: NodeInput, table: Table, read: Reader) -> Table:
    dim, part = _part(given)
    table = np.expand_dims(table, dim) if table.ndim < len(given.shape) else table
    # Rows that are cut across their features keep their owners, which spares a table as large as the tensor.
    across_features = dim == table.ndim - 1 and table.shape[dim] == 1 < min(table.size, len(part))
    if len(part) == given.shape[dim] or across_features:
        return table
    whole = np.full((*table.shape[:dim], given.shape[dim], *table.shape[dim + 1 :]), NOBODY)
    whole[(slice(None),) * dim + (slice(part.start, part.stop, part.step),)] = table
    return whole


def _through_part(given: NodeInput, term: Einsum, leading: int) -> Einsum:
    """A part of a tensor is one-hot rows times that tensor."""
    shape = given.output_shape
    if prod(shape) == prod(given.shape):
        return term
    (dim, part), (term, groups) = _part(given), _grouped(term, leading, shape)
    size, device, whole = given.shape[dim], term.tensors()[0].device, unused_name("whole", term.indices)
    if len(shape) < len(given.shape):
        groups.insert(dim, ())
    # As one expert's of a stack: its rows will join the others'.
    if not groups[dim] and (row := row_index(term)):
        term = term.times(Segments.of(np.full(term.size(row), part.start), size, device), (row, whole))
    else:
        positions = torch.arange(part.start, part.stop, part.step, device=device)
        term = term.times(
            OneHot(positions.view(list(map(term.size, groups[dim]))), size), (*groups[dim], whole)
        )
    groups[dim] = (whole,)
    return _with_groups(term, leading, groups)


def _piece(given: NodeInput) -> tuple[int, int, int]:
    """The output's axis that an input was joined along, and its start and length there."""
    node, shape = given.node, given.output_shape
    dim = node.setting("dim") % len(shape)
    if node.op_type == "Stack":
        return dim, given.slot, 1
    # Inputs that need no gradient have left no shape in the graph, so a concatenation is asked where it cuts.
    if node.memo is None:
        positions = torch.arange(shape[dim], dtype=torch.float64, device="cpu")
        node.memo = node.backward([positions.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape)])
    return dim, int(node.memo[given.slot][(0,) * len(shape)]), given.shape[dim]


def _owners_of_piece(given: NodeInput, table: Table, read: Reader) -> Table:
    dim, start, length = _piece(given)
    piece = table[(slice(None),) * dim + (slice(start, start + length),)] if table.shape[dim] > 1 else table
    return piece.squeeze(dim) if piece.ndim > len(given.shape) else piece


def _through_join(given: NodeInput, term: Einsum, leading: int) -> Einsum:
    dim, start, length = _piece(given)
    term = reshape(term, leading, given.output_shape)
    return term.narrow(term.output[leading + dim], start, length)


def _same_axis(given: NodeInput, axis: int) -> int:
    return axis  # a slice that keeps the length keeps everything


def _beside_complex_parts(given: NodeInput, axis: int) -> int | Unowned:
    return axis if axis < len(given.shape) else UNKNOWN


def _beside_new_axis(given: NodeInput, axis: int) -> int | Unowned:
    (new,) = given.node.axes("dim", len(given.output_shape))
    return UNKNOWN if axis == new else axis - (axis > new)


def _grouped(term: Einsum, leading: int, shape: Shape) -> tuple[Einsum, list[Indices]]:
    """The term with indices that each lie within one axis of ``shape``, and those of each axis."""
    if term.shape[leading:] == shape:
        return term, list(zip(term.output[leading:]))
    long = tuple(size for size in shape if size > 1)
    term = reshape(term, leading, common_shape(term.shape[leading:], shape) or long)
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
define(f"Slice Select Unbind {_SPLITS}", owner_map=_owners_of_whole)
define("Cat Stack", owner_map=_owners_of_piece)
define("ViewAsReal ViewAsComplex", axis_map=_beside_complex_parts, curvature=piecewise_linear)
define("SliceBackward", axis_map=_same_axis, curvature=piecewise_linear)
define("SelectBackward", axis_map=_beside_new_axis, curvature=piecewise_linear)
define("Diagonal AsStrided SliceScatter SelectScatter", curvature=piecewise_linear)
define("CopySlices", remedy="Replace the in-place operation on a view by an out-of-place one")
