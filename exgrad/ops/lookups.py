"""Rows picked from a table: embeddings, bags of them, and indexing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding as look_up
from torch.nn.functional import pad

from exgrad.checks import working_dtype
from exgrad.einsum.expression import Factor, axis_names
from exgrad.einsum.memory import to_device
from exgrad.einsum.one_hot import OneHot
from exgrad.graph.nodes import Node, Reader, Shape
from exgrad.ops.along_axis import off_the_axis
from exgrad.ops.base import (
    UNKNOWN,
    NodeInput,
    ParameterUse,
    Table,
    Term,
    Unfused,
    Unowned,
    define,
    piecewise_linear,
)
from exgrad.ops.tables import Positions, gathered_from, only_along, to_host

_MEAN, _MAX = 1, 2  # a bag's modes, besides the sum
_MOST_PADDING = 3  # times the members that there are
_MASKS = torch.bool, torch.uint8


def embedding(use: ParameterUse) -> list[Term]:
    ids, delta = use.saved("indices"), use.delta
    if isinstance(delta, Tensor):  # one axis of rows suits owners in any layout
        ids, delta = ids.reshape(-1), use.delta_as((-1, use.shape[1]))
    picks = ("row",) if ids.ndim == 1 else axis_names(ids.ndim, "row")
    rows, one_hot = (*picks, "feature"), OneHot(_without_padding(use.node, ids), use.shape[0])
    factors: list[Factor] = [(delta, rows), (one_hot, (*picks, "id"))]
    if use.node.setting("scale_grad_by_freq"):  # the frequency in the whole batch, as on the graph that ran
        counts = torch.bincount(ids.flatten())[ids]
        factors.append((counts.to(working_dtype(use.node.dtype())).reciprocal(), picks))
    return [use.term(rows, ("id", "feature"), *factors, shape=(*ids.shape, use.shape[1]))]


class Bags(NamedTuple):
    """Weighted rows of a table, which are summed in groups."""

    bags: Table  # for each member, in rising order
    ids: Tensor  # for each member; -1 where there is none
    weights: Tensor | None


def bag_gradient(use: ParameterUse, members: Bags) -> list[Term]:
    """Bags of much the same size are padded, so that their δ is not copied for each member."""
    bags, ids, weights = members
    if not len(bags):
        return []
    sizes = np.bincount(bags, minlength=use.output_shape[0])
    is_padded = len(sizes) * sizes.max() <= _MOST_PADDING * max(len(sizes), len(bags))
    if is_padded:
        offsets = np.arange(sizes.max())
        at = np.where(offsets < sizes[:, None], (sizes.cumsum() - sizes)[:, None] + offsets, len(bags))
        padded = to_device(at, ids.device)
        ids = pad(ids, (0, 1), value=-1)[padded]
        weights = None if weights is None else pad(weights, (0, 1))[padded]
    delta = (
        use.delta if is_padded else use.delta.index_select(use.delta.ndim - 2, to_device(bags, ids.device))
    )
    rows, picks = ("row", "feature"), ("row", "member")[: ids.ndim]
    factors: list[Factor] = [(delta, rows), (OneHot(ids, use.shape[0]), (*picks, "id"))]
    factors += [] if weights is None else [(weights, picks)]
    return [use.term(rows, ("id", "feature"), *factors)._replace(sources=None if is_padded else bags)]


def _read_bags(node: Node, read: Reader, weights: Tensor | None) -> Bags:
    count, ids = node.shapes[0][0], _without_padding(node, read("indices"))
    bounds = np.append(to_host(read("offsets").contiguous())[0], len(ids))[: count + 1]
    bags = np.repeat(np.arange(count), np.diff(bounds))
    ids = ids[: len(bags)]
    if node.setting("mode") == _MEAN:
        sizes = _bag_sizes(bags, ids, count)[to_device(bags, ids.device)]
        weights = 1 / sizes.clamp_min(1).to(working_dtype(node.dtype()))
    return Bags(bags, ids, weights if weights is None else weights[: len(bags)])


def _bag_sizes(bags: Table, ids: Tensor, count: int) -> Tensor:
    return ids.new_zeros(count).index_add_(0, to_device(bags, ids.device), (ids >= 0).to(ids.dtype))


def _largest_members(node: Node, read: Reader) -> Tensor:
    """(bag, feature): the ids at which a bag has its maxima, and -1 for an empty bag."""
    bags, ids, _ = _read_bags(node, read, None)
    largest: Tensor = read("result3")
    return largest.masked_fill(_bag_sizes(bags, ids, len(largest))[:, None] == 0, -1)


def embedding_bag(use: ParameterUse) -> list[Term] | None:
    if use.slot != 0 or use.node.setting("scale_grad_by_freq"):
        return None
    if use.node.setting("mode") != _MAX:
        return bag_gradient(use, _read_bags(use.node, use.saved, use.saved("per_sample_weights")))
    rows, largest = ("row", "feature"), OneHot(_largest_members(use.node, use.saved), use.shape[0])
    return [use.term(rows, ("id", "feature"), (use.delta, rows), (largest, (*rows, "id")))]


def _unfused_bag(node: Node, read: Reader) -> Unfused:
    def forward(table: Tensor, per_sample_weights: Tensor | None) -> list[Tensor]:
        if node.setting("mode") == _MAX:
            return [table.gather(0, largest.clamp_min(0).long()).masked_fill(largest < 0, 0)]
        rows = look_up(ids.clamp_min(0), table).masked_fill(ids[:, None] < 0, 0)
        scales = weights if per_sample_weights is None else per_sample_weights[: len(ids)]
        rows = rows if scales is None else rows * scales[:, None].to(rows.dtype)
        return [rows.new_zeros(node.shapes[0]).index_add(0, to_device(bags, ids.device), rows)]

    (bags, ids, weights), table = _read_bags(node, read, None), read("weight")
    largest = _largest_members(node, read) if node.setting("mode") == _MAX else ids
    if table is None:  # it is saved only where its values matter
        shape = node.setting("weight_sym_argsize_0"), node.shapes[0][1]
        table = torch.zeros(shape, dtype=node.dtype(), device=ids.device, requires_grad=True)
    return Unfused([table, read("per_sample_weights")], forward)


def _without_padding(node: Node, ids: Tensor) -> Tensor:
    padding = node.setting("padding_idx")
    return ids if padding < 0 else ids.masked_fill(ids == padding, -1)


def _indexed_axes(indices: Sequence[Tensor | None]) -> list[int]:
    """The input's axes that advanced indexing picks from. A mask covers as many as it has."""
    axes: list[int] = []
    axis = 0
    for index in indices:
        width = index.ndim if index is not None and index.dtype in _MASKS else 1
        if index is not None:
            axes += range(axis, axis + width)
        axis += width
    return axes


def _indexing_layout(rank: int, picked: Sequence[int], output_rank: int) -> list[int | None]:
    """For each axis of the output, the input's axis that it is, or None for an axis of the indices."""
    others = [axis for axis in range(rank) if axis not in picked]
    start = picked[0] if picked[-1] - picked[0] == len(picked) - 1 else 0
    return [*others[:start], *[None] * (output_rank - len(others)), *others[start:]]


def advanced_positions(indices: Sequence[Tensor | None], shape: Shape) -> tuple[Positions, Shape]:
    """Where the entries of ``tensor[indices]`` are in a tensor of this shape, and the shape that they have."""
    given, picked = [index for index in indices if index is not None], _indexed_axes(indices)
    columns: list[Table] = []
    shapes = []
    for index, values in zip(given, to_host(*given), strict=True):
        columns += np.broadcast_to(values, index.shape).nonzero() if index.dtype in _MASKS else [values]
        shapes.append(columns[-1].shape if index.dtype in _MASKS else tuple(index.shape))
    picks = np.broadcast_shapes(*shapes)
    layout = _indexing_layout(len(shape), picked, len(shape) - len(picked) + len(picks))
    end, sizes = (layout.index(None) if picks else 0) + len(picks), iter(picks)
    arrays = {
        axis: ids.reshape((1,) * (end - ids.ndim) + ids.shape + (1,) * (len(layout) - end))
        for axis, ids in zip(picked, columns, strict=True)
    }
    positions = [arrays[axis] if axis in arrays else layout.index(axis) for axis in range(len(shape))]
    return positions, tuple([next(sizes) if axis is None else shape[axis] for axis in layout])


def _owners_of_indexed(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    return gathered_from(table, advanced_positions(read("indices"), given.shape)[0], given.shape)


def owners_of_selected(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    if table.ndim != len(given.shape):
        return UNKNOWN
    (index,) = to_host(read("index" if given.node.saves("index") else "indices"))
    dim = given.node.setting("dim") % table.ndim
    return gathered_from(table, only_along(dim, index, table.ndim), given.shape)


def _owners_of_embedded(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    return gathered_from(table, [to_host(read("indices"))[0][..., None], table.ndim - 1], given.shape)


def _unindexed_axis(given: NodeInput, axis: int) -> int | Unowned:
    picked = _indexed_axes(given.node.setting("indices"))
    found = _indexing_layout(len(given.shape), picked, len(given.output_shape))[axis]
    return UNKNOWN if found is None else found


def indexing(use: ParameterUse) -> list[Term]:
    saved = use.saved("indices")
    given = [index for index in saved if index is not None]
    columns: list[Tensor] = []
    for index in given:
        columns += index.nonzero().unbind(1) if index.dtype in _MASKS else [index]
    picked, output = _indexed_axes(saved), axis_names(len(use.shape))
    layout = _indexing_layout(len(use.shape), picked, len(use.output_shape))
    rows = tuple(f"pick{dim}" if axis is None else output[axis] for dim, axis in enumerate(layout))
    picks = tuple(name for name in rows if name not in output)
    factors: list[Factor] = [(use.delta, rows)]
    for axis, ids in zip(picked, torch.broadcast_tensors(*columns), strict=True):
        size = use.shape[axis]
        factors.append((OneHot(ids.to(use.delta.device) % size, size), (*picks, output[axis])))
    return [use.term(rows, output, *factors)]


def selection(use: ParameterUse) -> list[Term] | None:
    if not use.shape:
        return None
    output, dim = axis_names(len(use.shape)), use.node.setting("dim") % len(use.shape)
    if use.output_shape != (*use.shape[:dim], *use.output_shape[dim : dim + 1], *use.shape[dim + 1 :]):
        return None
    rows, ids = (*output[:dim], "pick", *output[dim + 1 :]), use.saved("index")
    ids, picks = (ids, rows) if use.node.op_type == "Gather" else (ids.reshape(-1), ("pick",))
    return [use.term(rows, output, (use.delta, rows), (OneHot(ids, use.shape[dim]), (*picks, output[dim])))]


define("Embedding Index IndexSelect Gather", looks_up_rows=True, curvature=piecewise_linear)
define("Embedding", owner_map=_owners_of_embedded, rule=embedding, symbolic=True, data_slot=-1)
define("EmbeddingBag", rule=embedding_bag, data_slot=-1, unfuse=_unfused_bag)
define("Index", axis_map=_unindexed_axis, owner_map=_owners_of_indexed, rule=indexing, symbolic=True)
define("IndexSelect Gather", axis_map=off_the_axis, owner_map=owners_of_selected)
define("IndexSelect Gather", rule=selection, symbolic=True)
