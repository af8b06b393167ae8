"""What a store holds of each example, and how that is computed."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from exgrad.data import Batch
from exgrad.data.batch import leaves
from exgrad.data.sources import as_bytes, fingerprint
from exgrad.store.origin import Origin
from exgrad.store.sketches import Parameters, sketches_and_norms

Records: TypeAlias = dict[str, NDArray[Any]]  # by column, each with one row per example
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
        vectors = {"norms": real, "losses": real, "classes": whole, "digests": whole}
        return {
            "sketches": ((self.size, self.sketch_dim), real),
            **{name: ((self.size,), dtype) for name, dtype in vectors.items()},
        }


def measure(batch: Batch, losses: Tensor, parameters: Parameters | None, about: Description) -> Records:
    """Without `parameters`, only the columns that need no gradients."""
    found = {"losses": losses}
    if parameters is not None:
        dim = about.sketch_dim
        sketches, found["norms"] = sketches_and_norms(losses, parameters, dim, about.seed, "kronecker")
        found["sketches"] = F.pad(sketches, (0, dim - sketches.shape[1]))
    if not len(batch.rows):  # it only kept this rank in step with the others
        return {}
    dtype = getattr(torch, about.dtype)
    records = {name: values.detach().cpu().to(dtype).numpy() for name, values in found.items()}
    return records | {"classes": classes_of(batch).numpy(), "digests": digests_of(batch)}


def rounding_of(results: Iterable[Any]) -> float:
    """The relative error of one operation of those that gave these tensors. A GPU may multiply float32 in TF32."""
    tensors = [one for one in results if isinstance(one, Tensor) and one.is_floating_point()]
    device = tensors[0].device.type
    dtypes = {tensor.dtype for tensor in tensors}
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    is_tf32 = torch.float32 in dtypes and device == "cuda"
    return max(2**-10 if is_tf32 else 0, *(torch.finfo(dtype).eps for dtype in dtypes))


def losses_differ(new: Tensor, stored: Tensor, rounding: float) -> Tensor:
    """For each example. A small loss is the square of a small error, or the logarithm of nearly 1."""
    sizes = stored.double().abs()
    allowed = max(1e-3, 8 * rounding) * (sizes + (sizes * sizes.mean()).sqrt()) + 8 * rounding * sizes.mean()
    return ~((new.double() - stored.double()).abs() <= allowed + min(8 * rounding, 1e-6))


def gradients_differ(new: Tensor, stored: Tensor, rounding: float) -> bool:
    """Rounding moves them by more than it does losses, since it can switch a ReLU."""
    allowed = max(0.02, 3 * rounding**0.5) * stored.double().norm()
    return not (new.double() - stored.double()).norm() <= allowed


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
    count, arrays, shared = len(batch.rows), [], []
    for leaf in leaves((batch.inputs, batch.targets)):
        if not isinstance(leaf, Tensor) or leaf.is_nested or leaf.shape[:1] != (count,):
            shared.append(leaf)
        elif leaf.numel():
            arrays.append(as_bytes(leaf))
    return hash_rows(arrays, count, zlib.crc32(fingerprint(shared)))


def hash_rows(arrays: list[NDArray[Any]], count: int, start: int) -> NDArray[np.int64]:
    """A CRC-32 for each row, which runs through that row of all the arrays."""
    hashes = [start] * count
    for array in arrays:
        rows: Any = np.ascontiguousarray(array).reshape(count, -1)
        hashes = list(map(zlib.crc32, rows, hashes))
    return np.array(hashes, dtype=np.int64)
