"""Loaders that fetch chosen batches in the way of the user's loader, whose own state stays untouched."""

import random
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from exgrad.data.randomness import repeatably, seed_globally

# For each loader with persistent workers, our copies that no pass is using. Their workers end with it.
_idle: WeakKeyDictionary[DataLoader[Any], list[DataLoader[Any]]] = WeakKeyDictionary()


def loader_like(loader: DataLoader[Any], **batching: Any) -> DataLoader[Any]:
    return DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        **batching,
    )


def fetch(loader: DataLoader[Any], batches: list[list[Any]], seed: int) -> Iterator[Any]:
    """The collated examples at each list of indices, with random transforms that depend on `seed` alone."""
    if not loader.persistent_workers:
        yield from repeatably(loader_like(loader, batch_sampler=batches), seed)
        return
    idle, seeds = _idle.setdefault(loader, []), random.Random(seed)
    ours: Any = idle.pop() if idle else loader_like(loader, batch_sampler=[])
    ours.batch_sampler[:] = [_SeededIndices(indices, seeds.getrandbits(32)) for indices in batches]
    try:
        yield from repeatably(ours, seed)
    except GeneratorExit:
        idle.append(ours)
        raise
    idle.append(ours)  # but not after an error, which may have ended a worker


class _SeededIndices:
    """torch seeds a worker only when it starts. These indices seed it as it unpickles them, just before the fetch."""

    def __init__(self, indices: list[Any], seed: int) -> None:
        self.indices, self.seed = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.indices, self.seed)


def _arrive(indices: list[Any], seed: int) -> list[Any]:
    seed_globally(seed)
    return indices
