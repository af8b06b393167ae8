"""Batches and subsets drawn cluster by cluster, with weights that keep the gradient unbiased."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from exgrad.checks import require_count, require_state
from exgrad.cluster.clustering import FORMAT_VERSION, Clustering, check_clustering, require_same_examples
from exgrad.cluster.strata import Strata
from exgrad.cluster.weighted import Draw, WeightedSampler
from exgrad.data import Group, Ranks
from exgrad.data.sources import fingerprint
from exgrad.errors import ExgradError

_COUNTERS = ("seed", "step", "age", "position")


class StratifiedSampler(WeightedSampler, Sampler[list[int]]):
    """A `batch_sampler` that gives cluster k draws in proportion to n_k √v_k.

    `.weights` has one entry per example, and `(weights[rows] * losses).sum()` is unbiased for the data set's
    mean loss. A batch repeats no row, and an epoch has ⌈N / batch_size⌉ batches.

    A cluster with b draws is cut into b runs along its principal axis, and one example comes from each run,
    more likely one with a larger gradient. If the batch has no room for every cluster, similar ones share a
    draw. Successive batches go through each run without repeats, as far as the probabilities allow.

    Every example is drawn at least `min_rate` times as often as under uniform sampling (rounding takes at
    most half of that), so one that has become hard since the clustering is not starved.

    With `group`, `batch_size` counts all ranks and each gets its part of every batch. The weights are
    multiplied by the number of ranks, since DistributedDataParallel averages over them.

    `.age` counts the batches handed out since the last `update`.

    >>> sampler = StratifiedSampler(Clustering([0] * 60 + [1] * 20, variances=[1.0, 81.0]), batch_size=8)
    >>> rows = next(iter(sampler))
    >>> sampler.clustering.labels[rows].bincount(), round(float(sampler.weights[rows].sum()), 6)
    (tensor([2, 6]), 1.0)
    """

    def __init__(
        self,
        clustering: Clustering,
        batch_size: int,
        *,
        seed: int = 0,
        min_rate: float = 0.25,
        group: Group = None,
    ) -> None:
        ranks = Ranks(group)
        with ranks.together():
            check_clustering(clustering)
            super().__init__(len(clustering.labels), batch_size, seed, ranks)
            self._min_rate = min_rate
            self._step = 0  # batches handed out in all; with the seed, it decides the next one
            self._open_iterators = 0
            self._adopt(clustering, self._seed, self._step)

    @property
    def clustering(self) -> Clustering:
        """The one that it draws from now."""
        return self._clustering

    @property
    def weights(self) -> Tensor:
        """(N,): each example's weight in a batch, under that clustering."""
        return self._weights

    def __len__(self) -> int:
        return math.ceil(self._size / self._batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        self._open_iterators += 1
        try:
            for draw in self._draws():
                self._hand_out(draw)
                yield draw.rows.tolist()
        finally:
            self._open_iterators -= 1

    def update(self, clustering: Clustering) -> None:
        """Draw from a new clustering of the same examples from now on. With a group, all ranks call this."""
        with self._ranks.together():
            self._adopt(clustering, self._seed, self._step)

    def state_dict(self) -> dict[str, Any]:
        """The clustering and the place in the sequence of batches, for `torch.save`; alike on all ranks."""
        counters = self._seed, self._step, self.age, self._position
        return {
            "format_version": FORMAT_VERSION,
            "clustering": self._clustering.state_dict(),
            **dict(zip(_COUNTERS, counters, strict=True)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue where `state` was saved: the next iteration finishes the epoch that was under way.

        The arguments `batch_size`, `min_rate` and `group` are not saved.
        """
        with self._ranks.together():
            require_state(state, FORMAT_VERSION, {"clustering", *_COUNTERS}, "StratifiedSampler")
            seed, step, age, position = (require_count(state[name], name, least=0) for name in _COUNTERS)
            if age > step:
                raise ExgradError(f"The state has age {age} after only {step} steps. Load an unchanged one.")
            self._adopt(Clustering.from_state_dict(state["clustering"]), seed, step)
        self._seed, self._step, self.age, self._position = seed, step, age, position
        self._resuming = True

    def _adopt(self, clustering: Clustering, seed: int, step: int) -> None:
        check_clustering(clustering)
        require_same_examples("The clustering", len(clustering.labels), self._size)
        if self._open_iterators:
            raise ExgradError(
                "The sampler is in mid-epoch as a plain batch_sampler, so batches fetched ahead would be "
                "given the new weights. Iterate over sampler.loader(dataset), or do this between epochs."
            )
        strata = Strata(clustering, self._batch_size, self._min_rate)
        self._require_alike(fingerprint([strata.order, strata.starts]), seed, step)
        self._clustering, self._strata = clustering, strata
        self._weights = strata.weights * self._ranks.size
        self.age = 0

    def _draws(self) -> Iterator[Draw]:
        if not self._resuming or self._position >= len(self):
            self._position = 0
        self._resuming = False
        for step in range(self._step, self._step + len(self) - self._position):
            # A sweep through the strata starts afresh with each clustering, and after an epoch's worth of steps.
            turn = (step - (self._step - self.age)) % len(self)
            sweep = np.random.default_rng([self._seed, 1, step - turn])
            generator = np.random.default_rng([self._seed, 2, step])
            rows = generator.permutation(self._strata.draw(sweep, turn))
            # The ranks draw lots for the longer parts, so that each rank's own sum is unbiased too.
            part = (self._ranks.rank + int(generator.integers(self._ranks.size))) % self._ranks.size
            mine = torch.from_numpy(rows[part :: self._ranks.size].copy())
            yield Draw(mine, self._weights[mine], step + 1)

    def _hand_out(self, draw: Draw) -> None:
        self._step = draw.place
        self._position += 1
        self.age += 1


def undersample(
    clustering: Clustering, size: int, *, seed: int = 0, min_rate: float = 0.25
) -> tuple[Tensor, Tensor]:
    """`(rows, weights)` of `size` distinct examples, in data set order.

    `(weights * losses[rows]).sum()` is unbiased for the mean loss. The subset is drawn like one batch of a
    `StratifiedSampler`, so cluster k gets rows in proportion to n_k √v_k, and `min_rate` means the same.

    >>> clustering = Clustering([0] * 90 + [1] * 10, variances=[0.01, 16.0])
    >>> rows, weights = undersample(clustering, 11)
    >>> clustering.labels[rows].bincount(), round(float(weights.sum()), 6)
    (tensor([3, 8]), 1.0)
    """
    check_clustering(clustering)
    strata = Strata(clustering, require_subset_size(size, len(clustering.labels)), min_rate)
    rows = torch.from_numpy(np.sort(strata.draw(np.random.default_rng(require_count(seed, "seed", least=0)))))
    return rows, strata.weights[rows]


def require_subset_size(size: int, available: int) -> int:
    why = f": a subset repeats no row, so it has at least 1 and no more than the {available} examples"
    return require_count(size, "size", most=available, why=why)
