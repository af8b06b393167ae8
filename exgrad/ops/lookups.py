"""Rows picked from a table: embeddings, bags of them, and indexing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding as look_up
from torch.nn.functional import pad

from exgrad.einsum.expression import Factor, axis_names
from exgrad.einsum.one_hot import OneHot
from exgrad.graph.nodes import Node, Reader
from exgrad.ops.along_axis import off_the_axis
from exgrad.ops.base import UNKNOWN, NodeInput, ParameterUse, Term, Unfused, Unowned, define, piecewise_linear

_MEAN, _MAX = 1, 2  # a bag's modes, besides the sum
_MASKS = torch.bool, torch.uint8


def embedding(use: ParameterUse) -> list[Term]:
    ids, delta = use.saved("indices").reshape(-1), use.delta_as((-1, use.shape[1]))
    if use.node.setting("scale_grad_by_freq"):  # the frequency in the whole batch, as on the graph that ran
        delta = delta / torch.bincount(ids)[ids, None]
    one_hot = OneHot(_without_padding(use.node, ids), use.shape[0])
    rows, shape = ("row", "feature"), (len(ids), use.shape[1])
    return [use.term(rows, ("id", "feature"), (delta, rows), (one_hot, ("row", "id")), shape=shape)]


class _Bags(NamedTuple):
    """An embedding bag's ragged members, as padded arrays."""

    ids: Tensor  # (bag, member), or (bag, feature) for the maximum; -1 where there is none
    by_feature: bool
    places: Tensor  # (bag, member): where each member stands in the flat input
    divisors: Tensor | None  # (bag, 1), for the mean

    def weights(self, per_sample_weights: Tensor) -> Tensor:
        return pad(per_sample_weights, (0, 1))[self.places]


def _read_bags(node: Node, read: Reader) -> _Bags:
    count, mode = node.shapes[0][0], node.setting("mode")
    ids = _without_padding(node, read("indices"))
    bounds = torch.cat([read("offsets"), ids.new_full((1,), len(ids))])[: count + 1]
    places = bounds[:-1, None] + torch.arange(max(1, int(bounds.diff().max())), device=ids.device)
    places = places.masked_fill(places >= bounds[1:, None], len(ids))
    members = pad(ids, (0, 1), value=-1)[places]
    sizes = (members >= 0).sum(1, keepdim=True)
    if mode == _MAX:
        return _Bags(read("result3").masked_fill(sizes == 0, -1), True, places, None)
    return _Bags(members, False, places, sizes.clamp_min(1) if mode == _MEAN else None)


def embedding_bag(use: ParameterUse) -> list[Term] | None:
    if use.slot != 0 or use.node.setting("scale_grad_by_freq"):
        return None
    bags, rows = _read_bags(use.node, use.saved), ("bag", "feature")
    factors: list[Factor] = [
        (use.delta if bags.divisors is None else use.delta / bags.divisors, rows),
        (OneHot(bags.ids, use.shape[0]), ("bag", "feature" if bags.by_feature else "member", "id")),
    ]
    if (weights := use.saved("per_sample_weights")) is not None:
        factors.append((bags.weights(weights), ("bag", "member")))
    return [use.term(rows, ("id", "feature"), *factors)]


def _unfused_bag(node: Node, read: Reader) -> Unfused:
    bags = _read_bags(node, read)
    ids, absent = bags.ids.clamp_min(0).long(), bags.ids < 0

    def forward(table: Tensor, weights: Tensor | None) -> list[Tensor]:
        if bags.by_feature:
            return [table.gather(0, ids).masked_fill(absent, 0)]
        rows = look_up(ids, table).masked_fill(absent[:, :, None], 0)
        sums = (rows if weights is None else rows * bags.weights(weights)[:, :, None]).sum(1)
        return [sums if bags.divisors is None else sums / bags.divisors]

    table = read("weight")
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


def _indexing_layout(given: NodeInput, picked: Sequence[int]) -> list[int | None]:
    """For each axis of the output, the input's axis that it is, or None for an axis of the indices."""
    others = [axis for axis in range(len(given.shape)) if axis not in picked]
    start = picked[0] if picked[-1] - picked[0] == len(picked) - 1 else 0
    return [*others[:start], *[None] * (len(given.output_shape) - len(others)), *others[start:]]


def _unindexed_axis(given: NodeInput, axis: int) -> int | Unowned:
    found = _indexing_layout(given, _indexed_axes(given.node.setting("indices")))[axis]
    return UNKNOWN if found is None else found


def indexing(use: ParameterUse) -> list[Term]:
    saved = use.saved("indices")
    given = [index for index in saved if index is not None]
    columns = [
        ids for index in given for ids in (index.nonzero().unbind(1) if index.dtype in _MASKS else [index])
    ]
    picked, output = _indexed_axes(saved), axis_names(len(use.shape))
    layout = _indexing_layout(use, picked)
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


define("Embedding Index IndexSelect Gather", takes_table=True, curvature=piecewise_linear)
define("Embedding", rule=embedding, data_slot=-1)
define("EmbeddingBag", rule=embedding_bag, data_slot=-1, unfuse=_unfused_bag)
define("Index", axis_map=_unindexed_axis, rule=indexing, symbolic=True)
define("IndexSelect Gather", axis_map=off_the_axis, rule=selection, symbolic=True)
