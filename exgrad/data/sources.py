"""Each kind of `data` as chunks that can be read again and again, always the same."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset
from torch.utils.data import sampler as samplers

from exgrad.data.batch import Pair, as_arrays, count_rows, leaves, map_leaves, split_collated, take_rows
from exgrad.data.randomness import repeatably
from exgrad.data.workers import fetch, loader_like
from exgrad.errors import ExgradError

Data: TypeAlias = DataLoader[Any] | Dataset[Any] | tuple[Any, Any] | Mapping[str, Any]

DEFAULT_CHUNK_SIZE = 256
_RANDOM_SAMPLERS = samplers.RandomSampler | samplers.SubsetRandomSampler | samplers.WeightedRandomSampler


class Source(NamedTuple):
    """One process's data. `read(chunks)` yields inputs and targets for some of `chunks`, in their order."""

    chunks: list[Tensor]  # of row numbers
    read: Callable[[Sequence[Tensor]], Iterable[Pair]]
    shuffles: bool = False
    # Behind a DistributedSampler, row numbers are the data set's own, and other ranks hold the rest.
    sampler: DistributedSampler[Any] | None = None
    any_rows: bool = False  # whether `read` also takes other choices of rows than `chunks`


def fingerprint(nests: Iterable[Any]) -> bytes:
    """A hash of the values in `nests`."""
    digest = hashlib.sha256()
    for leaf in chain.from_iterable(map(leaves, nests)):
        if isinstance(leaf, PackedSequence):
            leaf = leaf.data
        if isinstance(leaf, Tensor):
            leaf = as_bytes(leaf)
        digest.update(leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode())
    return digest.digest()


def as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()


def open_source(data: Any, chunk_size: int | None, seed: int) -> Source:
    if isinstance(data, Mapping):
        data = split_collated(data)
    if isinstance(data, tuple | list) and len(data) == 2 and not _are_alike(*data):
        return _from_pair(data[0], data[1], chunk_size or DEFAULT_CHUNK_SIZE)
    if isinstance(data.dataset if isinstance(data, DataLoader) else data, Iterator):
        raise ExgradError(
            f"data is a one-shot iterator ({type(data).__name__}), but it has to be read more than once. "
            "Pass the DataLoader or Dataset that it came from, or a pair (inputs, targets)."
        )
    if not isinstance(data, DataLoader):
        if not _is_dataset(data):
            raise ExgradError(
                f"data is a {type(data).__name__}, which does not say what the examples are. Pass a "
                "DataLoader, a Dataset, a pair (inputs, targets) or one batch as a dict. A list of examples goes in a "
                "DataLoader, and a list of batches in a DataLoader with batch_size=None."
            )
        data = DataLoader(data, batch_size=chunk_size or DEFAULT_CHUNK_SIZE)
    plain = type(data).__iter__ is DataLoader.__iter__
    if plain and data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset):
        return _from_indices(data, chunk_size, seed)
    if plain and data.drop_last:
        data = loader_like(data, batch_size=data.batch_size)
    return _from_batches(data, chunk_size, seed)


def _are_alike(first: Any, second: Any) -> bool:
    """Two labelled batches or examples, which are no pair of inputs and targets."""
    return all(isinstance(item, Mapping) and "labels" in item for item in (first, second))


def _is_dataset(data: Any) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return isinstance(data, Dataset) or (
        indexable and not isinstance(data, Tensor | np.ndarray | Mapping | str | tuple | list)
    )


def _cut(rows: Tensor, size: int) -> list[Tensor]:
    return list(rows.split(size)) if len(rows) else []


def _from_pair(inputs: Any, targets: Any, chunk_size: int) -> Source:
    pair = as_arrays(inputs, targets)
    chunks = _cut(torch.arange(count_rows(pair)), chunk_size)
    return Source(chunks, lambda wanted: (_copy_of_rows(pair, rows) for rows in wanted), any_rows=True)


def _copy_of_rows(pair: Pair, rows: Tensor) -> Any:
    """Not a view, since a model may change its inputs in place."""
    taken = take_rows(pair, rows.numpy())
    return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, taken)


def _from_indices(loader: DataLoader[Any], chunk_size: int | None, seed: int) -> Source:
    """Ask the sampler once which examples it means, then fetch them by index: no shuffling, none dropped."""
    batch_sampler: Any = loader.batch_sampler
    sampler = getattr(batch_sampler, "sampler", None)
    distributed = sampler if isinstance(sampler, DistributedSampler) else None
    evenly_cut = type(batch_sampler) is BatchSampler
    if distributed is not None and evenly_cut and type(distributed).__iter__ is DistributedSampler.__iter__:
        # Any split will do, and this one has no padding and drops nothing.
        total = len(loader.dataset)  # type: ignore[arg-type]
        batches, shuffles = [list(range(distributed.rank, total, distributed.num_replicas))], False
    else:
        batches, again = _draw_twice(batch_sampler, loader.dataset, seed)
        shuffles = distributed is None and (batches != again or isinstance(sampler, _RANDOM_SAMPLERS))
    keys = [key for batch in batches for key in batch]
    if shuffles and evenly_cut:
        keys.sort()

    # Rows are the data set's indices where the loader covers it, or else count what the loader yields.
    numbered = all(isinstance(key, int) for key in keys)
    by_index = distributed is not None or (numbered and sorted(keys) == list(range(len(keys))))
    rows = torch.tensor(keys, dtype=torch.int64) if by_index else torch.arange(len(keys))
    if evenly_cut:
        chunks = _cut(rows, chunk_size or batch_sampler.batch_size)
    else:  # its batches may be the only ones that collate, so they are split but never merged
        whole = rows.split([len(batch) for batch in batches])
        chunks = [chunk for batch in whole for chunk in _cut(batch, chunk_size or len(batch))]

    def read(wanted: Sequence[Tensor]) -> Iterator[Pair]:
        indices = [chunk.tolist() if by_index else [keys[row] for row in chunk.tolist()] for chunk in wanted]
        return map(split_collated, fetch(loader, indices, seed))

    return Source(chunks, read, shuffles, distributed, any_rows=evenly_cut)


def _draw_twice(batch_sampler: Any, dataset: Any, seed: int) -> list[list[list[Any]]]:
    """Two epochs from a copy, so that the user's sampler and its generator stay where they were."""
    try:
        batch_sampler = copy.deepcopy(batch_sampler, {id(dataset): dataset})
    except TypeError:  # it holds something that cannot be copied, such as an open file
        batch_sampler = copy.copy(batch_sampler)
    if getattr(batch_sampler, "drop_last", False):
        batch_sampler.drop_last = False

    def epoch() -> list[list[Any]]:
        return [[key.item() if hasattr(key, "item") else key for key in batch] for batch in batch_sampler]

    return list(repeatably((epoch() for _ in range(2)), seed))


def _from_batches(loader: DataLoader[Any], chunk_size: int | None, seed: int) -> Source:
    """A loader that gives no indices: number its examples as they come, which takes a pass of its own."""
    if loader.drop_last or isinstance(loader.sampler, DistributedSampler):
        raise ExgradError(
            f"This {type(loader).__name__} drops or pads rows and does not say which, because it makes its "
            "own batches. Pass its dataset, or a plain DataLoader with a batch_size."
        )

    def pieces(seed: int) -> Iterator[Pair]:
        for pair in map(split_collated, repeatably(loader, seed)):
            count = count_rows(pair)
            for chunk in _cut(torch.arange(count), chunk_size or count):
                yield _copy_of_rows(pair, chunk)

    sizes = [count_rows(pair) for pair in pieces(seed)]
    chunks = list(torch.arange(sum(sizes)).split(sizes))

    def read(wanted: Sequence[Tensor]) -> Iterator[Pair]:
        starts = {int(chunk[0]) for chunk in wanted}
        position = 0
        for pair in pieces(seed):
            if position in starts:
                yield pair
            position += count_rows(pair)
        if position != sum(sizes):
            raise ExgradError(
                f"The data gave {sum(sizes)} examples on one pass and {position} on the next, so it is a "
                "one-shot or changing stream. Pass data that can be read more than once."
            )

    # Another seed may transform the inputs differently, but only shuffling changes the targets.
    first, again, reseeded = (list(islice(pieces(seed + shift), 1)) for shift in (0, 0, 1))
    shuffles = (
        isinstance(loader.sampler, _RANDOM_SAMPLERS)
        or fingerprint(first) != fingerprint(again)
        or fingerprint(pair[1] for pair in first) != fingerprint(pair[1] for pair in reseeded)
    )
    return Source(chunks, read, shuffles)
