"""What the two samplers share: a loader whose batches come with the weights that they were drawn with."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_convert

from exgrad.checks import require_count
from exgrad.cluster.clustering import require_same_examples
from exgrad.data import Ranks
from exgrad.data.batch import as_arrays, count_rows, take_rows
from exgrad.errors import ExgradError

_DECIDED_BY_THE_SAMPLER = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "in_order")


class Draw(NamedTuple):
    """This rank's part of a batch."""

    rows: Tensor
    weights: Tensor
    place: int  # in the sampler's sequence, once the batch has been handed out


class WeightedSampler(Sized, ABC):
    """A loader's workers fetch ahead, so a batch is drawn some steps before it is handed out."""

    def __init__(self, size: int, batch_size: int, seed: int, ranks: Ranks) -> None:
        self._size, self._ranks = size, ranks
        self._batch_size = min(require_count(batch_size, "batch_size"), size)
        self._seed = require_count(seed, "seed", least=0)
        self._position = 0  # in this epoch
        self._resuming = False  # whether the next iteration finishes this epoch
        if self._batch_size < ranks.size:
            raise ExgradError(
                f"A batch of {self._batch_size} would leave some of the {ranks.size} ranks without "
                "an example. batch_size counts all ranks together: pass a larger one."
            )

    @property
    def batch_size(self) -> int:
        """That of all ranks together, and at most the number of examples."""
        return self._batch_size

    def loader(self, dataset: Dataset[Any] | tuple[Any, Any], **options: Any) -> "WeightedLoader":
        """An iterable of `(batch, rows, weights)`, one epoch each time. `options` go to the DataLoader.

        The weights are fixed when a batch is drawn, so those that workers have fetched ahead stay right
        across an `update`. `dataset` may also be a pair (inputs, targets).

        >>> from exgrad.cluster import Clustering, StratifiedSampler
        >>> sampler = StratifiedSampler(Clustering([0, 0, 0, 1]), batch_size=2)
        >>> (inputs, targets), rows, weights = next(iter(sampler.loader((np.ones((4, 3)), np.zeros(4)))))
        >>> inputs.shape, sorted(weights.tolist())
        (torch.Size([2, 3]), [0.25, 0.75])
        """
        return WeightedLoader(self, dataset, options)

    @abstractmethod
    def _draws(self) -> Iterator[Draw]:
        """Begin or resume an epoch, and draw its batches."""

    @abstractmethod
    def _hand_out(self, draw: Draw) -> None:
        """Advance the state, as a batch reaches the caller."""

    def _require_alike(self, *values: Hashable) -> None:
        if not self._ranks.agree(*values):
            raise ExgradError(
                "The ranks differ in the sampler's arguments or state, so their parts would not make up one batch. "
                "Pass the same on every rank, and give the group to cluster_gradients too."
            )


class WeightedLoader:
    """Yields `(batch, rows, weights)`. Only batches that reach the caller advance the sampler's state."""

    def __init__(self, sampler: WeightedSampler, dataset: Any, options: Mapping[str, Any]) -> None:
        if clashes := [name for name in _DECIDED_BY_THE_SAMPLER if name in options]:
            raise ExgradError(f"The sampler decides what each batch holds, so leave out {clashes}.")
        is_pair = isinstance(dataset, tuple) and len(dataset) == 2
        if is_pair and "collate_fn" in options:
            raise ExgradError("A pair is sliced, not collated. Leave out collate_fn, or pass a Dataset.")
        if is_pair or (type(dataset) is TensorDataset and "collate_fn" not in options):
            tensors = as_arrays(*dataset) if is_pair else list(dataset.tensors)
            dataset = range(count_rows(tensors))
            options = {**options, "collate_fn": partial(_sliced, tensors)}
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise ExgradError(
                f"A {type(dataset).__name__} cannot be read by row, which drawing from clusters needs. "
                "Pass a map-style Dataset (for a DataLoader, its .dataset), or a pair (inputs, targets)."
            )
        require_same_examples("The sampler, on every rank,", sampler._size, len(dataset))
        self._sampler, self._ahead = sampler, _BatchSampler()
        self._loader = DataLoader(dataset, batch_sampler=self._ahead, **options)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[tuple[Any, Tensor, Tensor]]:
        self._ahead.draws, draws = tee(self._sampler._draws())
        batches = iter(self._loader)
        self._ahead.draws = ()  # it has taken them, and a generator cannot be pickled
        for batch, draw in zip(batches, draws, strict=True):
            self._sampler._hand_out(draw)
            yield batch, draw.rows, draw.weights


class _BatchSampler:
    """It runs in the main process, and batches come back in its order."""

    draws: Iterable[Draw] = ()

    def __iter__(self) -> Iterator[list[int]]:
        return (draw.rows.tolist() for draw in self.draws)


def _sliced(tensors: Any, rows: list[int]) -> Any:
    """One indexing for a batch, instead of one for each example and a collation."""
    return default_convert(take_rows(tensors, np.asarray(rows)))
