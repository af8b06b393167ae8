"""Operations that send entries to positions that indices or masks name: scattering, sorting and packing.

Experts, message passing and packed sequences are made of these, and of the lookups. The owners follow the indices.
"""

from __future__ import annotations

from math import prod

import numpy as np

from exgrad.graph.nodes import Reader
from exgrad.ops.along_axis import off_the_axis
from exgrad.ops.base import UNKNOWN, NodeInput, Table, Unowned, define, piecewise_linear
from exgrad.ops.elementwise import broadcast_axis
from exgrad.ops.lookups import advanced_positions, owners_of_selected
from exgrad.ops.tables import NOBODY, gathered_from, only_along, reshaped, scattered_to, summed_to, to_host


def _owners_of_scattered(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    """The first input stays in place, and the second goes where the index says."""
    if given.slot == 0:
        return table
    dim, index = given.node.setting("dim") % max(1, table.ndim), read("index")
    if len(given.shape) != table.ndim or (index.ndim > 1 and index.shape != given.shape):
        return UNKNOWN
    if index.ndim <= 1 and index.numel() != given.shape[dim]:
        return UNKNOWN
    return scattered_to(table, only_along(dim, to_host(index)[0], table.ndim), given.shape)


def _owners_of_assigned(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    """``output[indices] = values``."""
    if given.slot == 0:
        return table
    positions, shape = advanced_positions(read("indices"), given.output_shape)
    if len(given.shape) > len(shape) or 0 in shape:
        return UNKNOWN
    return summed_to(scattered_to(table, positions, shape), given.shape)


def _owners_of_masked_source(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    """The source's first entries go, in order, to where the mask is true."""
    if given.slot == 0:
        return summed_to(table, given.shape)
    (mask,), shape, size = to_host(read("mask")), given.output_shape, prod(given.shape)
    varying = np.broadcast_shapes(mask.shape, table.shape)
    rank = max([axis + 1 for axis, length in enumerate(varying) if length > 1], default=0)
    # Whole rows move together, if the source has such.
    rank = len(shape) if size % prod(shape[rank:]) else rank
    rows, width = shape[:rank] + (1,) * (len(shape) - rank), prod(shape[rank:])
    used = np.broadcast_to(table, rows)[np.broadcast_to(mask, rows)]
    owners = np.pad(used, (0, size // width - len(used)), constant_values=NOBODY)
    return reshaped(owners[:, None], (len(owners), width), given.shape)


def _owners_of_padded(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    """A packed sequence has, step by step, a row for each example that has not ended."""
    (sizes,) = to_host(read("result1"))
    steps = np.repeat(np.arange(len(sizes)), sizes)
    examples = np.arange(len(steps)) - (sizes.cumsum() - sizes)[steps]
    pair = (examples, steps) if given.node.setting("batch_first") else (steps, examples)
    rows = [positions.reshape(-1, *[1] * (table.ndim - 1)) for positions in pair]
    return gathered_from(table, [*rows, *range(1, table.ndim)], given.shape)


_LINEAR_SCATTERS = "Scatter ScatterAdd IndexAdd IndexCopy "
define(_LINEAR_SCATTERS + "ScatterReduce IndexReduce", axis_map=off_the_axis, owner_map=_owners_of_scattered)
define("IndexPut IndexPutImpl UnsafeIndexPut", owner_map=_owners_of_assigned, curvature=piecewise_linear)
define("MaskedScatter", owner_map=_owners_of_masked_source)
define("IndexFill", axis_map=broadcast_axis, elementwise=True)
define("Sort Topk", axis_map=off_the_axis, owner_map=owners_of_selected)
define("PackPaddedSequence", owner_map=_owners_of_padded)
define(_LINEAR_SCATTERS + "MaskedScatter MaskedSelect IndexFill Take Put", curvature=piecewise_linear)
define("Sort Topk PackPaddedSequence", curvature=piecewise_linear)
