"""What a store holds of each example, and how that is computed."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import exgrad
from exgrad.data import Batch
from exgrad.data.batch import leaves
from exgrad.data.sources import fingerprint
from exgrad.store.origin import Origin

Columns: TypeAlias = dict[str, NDArray[Any]]  # each with one row per example
NO_CLASS = -1


class Description(NamedTuple):
    """All that decides a store's numbers, besides the data and the loss."""

    size: int
    sketch_dim: int
    seed: int
    dtype: str
    entries: int  # of the parameters
    origin: Origin

    def columns(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and type of each."""
        real, whole = np.dtype(self.dtype).newbyteorder("<"), np.dtype("<i8")
        vectors = {"norms": real, "losses": real, "classes": whole}
        return {
            "sketches": ((self.size, self.sketch_dim), real),
            **{name: ((self.size,), dtype) for name, dtype in vectors.items()},
        }


def sketch(gradients: exgrad.Gradients, about: Description) -> Tensor:
    """The store's map. Gradients that fit are kept whole, and padded with zeros."""
    if (spare := about.sketch_dim - about.entries) < 0:
        return gradients.sketch(about.sketch_dim, seed=about.seed, kind="kronecker")
    flat = gradients.flat()
    return F.pad(flat.to(torch.promote_types(flat.dtype, torch.float32)), (0, spare))


def measure(batch: Batch, losses: Tensor, parameters: Mapping[str, Tensor], about: Description) -> Columns:
    gradients = exgrad.gradients(losses, parameters)
    found = {
        "sketches": sketch(gradients, about),
        "norms": gradients.norms(),
        "losses": losses,
    }
    dtype = getattr(torch, about.dtype)
    columns = {name: values.detach().cpu().to(dtype).numpy() for name, values in found.items()}
    return columns | {"classes": classes_of(batch).numpy()}


def classes_of(batch: Batch) -> Tensor:
    """Each example's class, if the targets are classes, marks of 0 and 1, or rows of probabilities."""
    targets, count = batch.targets, len(batch.rows)
    none = torch.full((count,), NO_CLASS)
    if not isinstance(targets, Tensor) or targets.shape[:1] != (count,) or targets.ndim > 2:
        return none
    targets = targets.detach().cpu().reshape(count, -1)
    if targets.shape[1] == 1:
        known = (targets == 0) | (targets == 1) if targets.is_floating_point() else targets >= 0
        return torch.where(known[:, 0], targets[:, 0].long(), none)
    if not targets.is_floating_point():
        return none
    return torch.where((targets >= 0).all(1) & ((targets.sum(1) - 1).abs() < 0.02), targets.argmax(1), none)


def digests_of(batch: Batch) -> NDArray[np.int64]:
    """A hash of each example's inputs and targets, as this batch pads them."""
    count, found = len(batch.rows), list(leaves((batch.inputs, batch.targets)))
    by_row = [
        isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) and not leaf.is_nested for leaf in found
    ]
    shared = fingerprint(leaf for leaf, has_rows in zip(found, by_row, strict=True) if not has_rows)
    arrays = [
        leaf.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().reshape(count, -1)
        for leaf, has_rows in zip(found, by_row, strict=True)
        if has_rows and leaf.numel()
    ]
    return hash_rows(arrays, count, zlib.crc32(shared))


def hash_rows(arrays: list[NDArray[Any]], count: int, start: int) -> NDArray[np.int64]:
    """A CRC-32 for each row, which runs through that row of all the arrays."""
    hashes = [start] * count
    for array in arrays:
        rows: Any = np.ascontiguousarray(array).reshape(count, -1)
        hashes = list(map(zlib.crc32, rows, hashes))
    return np.array(hashes, dtype=np.int64)
