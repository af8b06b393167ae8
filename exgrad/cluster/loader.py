"""A DataLoader whose batches come with the weights that they were drawn with."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_convert

from exgrad.data.batch import as_arrays, count_rows, take_rows
from exgrad.errors import ExgradError

_DECIDED_BY_THE_SAMPLER = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "in_order")


class WeightedSampler(Protocol):
    """What the loader needs of a sampler, which draws a batch ahead of the step that hands it out."""

    _size: int  # the number of examples

    def __len__(self) -> int: ...

    def _begin_epoch(self) -> range: ...

    def _draw(self, step: int) -> tuple[Tensor, Tensor]: ...

    def _hand_out(self, step: int) -> None: ...


class WeightedLoader:
    """Yields `(batch, rows, weights)`. Only batches that reach the caller advance the sampler's state."""

    def __init__(self, sampler: WeightedSampler, dataset: Any, options: Mapping[str, Any]) -> None:
        if clashes := [name for name in _DECIDED_BY_THE_SAMPLER if name in options]:
            raise ExgradError(f"The sampler decides what each batch holds, so leave out {clashes}.")
        is_pair = isinstance(dataset, tuple) and len(dataset) == 2
        if is_pair and "collate_fn" in options:
            raise ExgradError("A pair is sliced, not collated. Leave out collate_fn, or pass a Dataset.")
        if is_pair or (type(dataset) is TensorDataset and "collate_fn" not in options):
            dataset = _Sliced(as_arrays(*dataset) if is_pair else list(dataset.tensors))
            options = {**options, "collate_fn": default_convert}
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise ExgradError(
                f"A {type(dataset).__name__} cannot be read by row, which drawing from clusters needs. "
                "Pass a map-style Dataset (for a DataLoader, its .dataset), or a pair (inputs, targets)."
            )
        if len(dataset) != sampler._size:
            raise ExgradError(
                f"The dataset has {len(dataset)} examples, but the sampler covers {sampler._size}. "
                "Pass the data that it was made for, and all of it on every rank."
            )
        self._sampler = sampler
        self._draws = _Draws(sampler)
        self._loader = DataLoader(dataset, batch_sampler=self._draws, **options)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[tuple[Any, Tensor, Tensor]]:
        self._draws.steps = self._sampler._begin_epoch()
        pending = self._draws.pending = deque()
        for batch in self._loader:
            step, rows, weights = pending.popleft()
            self._sampler._hand_out(step)
            yield batch, rows, weights


class _Draws:
    """The loader's batch sampler. It runs in the main process, and batches come back in its order."""

    def __init__(self, sampler: WeightedSampler) -> None:
        self.sampler = sampler
        self.steps = range(0)
        self.pending: deque[tuple[int, Tensor, Tensor]] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        pending = self.pending
        for step in self.steps:
            rows, weights = self.sampler._draw(step)
            pending.append((step, rows, weights))
            yield rows.tolist()


class _Sliced(Dataset[Any]):
    """Tensors in memory: one indexing per batch, instead of one per example and a collation."""

    def __init__(self, tensors: Any) -> None:
        self.tensors, self.size = tensors, count_rows(tensors)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, row: int) -> Any:
        return take_rows(self.tensors, row)

    def __getitems__(self, rows: list[int]) -> Any:
        return take_rows(self.tensors, np.asarray(rows))
