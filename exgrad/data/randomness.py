"""Keeping the global random state out of a measurement."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")


@contextmanager
def preserved_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Restore the generators of Python, NumPy, torch and `device` on leaving."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    if device is None or device.type == "cpu":
        torch_state = torch.random.fork_rng(devices=[])
    else:
        torch_state = torch.random.fork_rng(devices=[device], device_type=device.type)
    try:
        with torch_state:
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def repeatably(items: Iterable[T], seed: int) -> Iterator[T]:
    """Iterate with the global generators seeded during each fetch, so that random transforms repeat."""
    seeds = random.Random(seed)
    iterator = None
    while True:
        with preserved_random_state():
            seed_globally(seeds.getrandbits(32))
            try:
                iterator = iter(items) if iterator is None else iterator
                item = next(iterator)
            except StopIteration:
                return
        yield item
