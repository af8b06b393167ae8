"""Batches drawn cluster by cluster, with weights that keep the gradient unbiased."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from exgrad.checks import require_count
from exgrad.cluster.clustering import Clustering, check_clustering
from exgrad.cluster.loader import WeightedLoader
from exgrad.cluster.states import FORMAT_VERSION, check_state
from exgrad.cluster.strata import Strata
from exgrad.data import Group, Ranks
from exgrad.errors import ExgradError

_COUNTERS = ("seed", "step", "age", "position")


class StratifiedSampler(Sampler[list[int]]):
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
        self._ranks = Ranks(group)
        with self._ranks.together():
            check_clustering(clustering)
            self._size = len(clustering.labels)
            self._batch_size = min(require_count(batch_size, "batch_size"), self._size)
            if self._batch_size < self._ranks.size:
                raise ExgradError(
                    f"A batch of {self._batch_size} would leave some of the {self._ranks.size} ranks without "
                    "an example. batch_size counts all ranks together: pass a larger one."
                )
            self._min_rate = min_rate
            self._seed = require_count(seed, "seed", least=0)
            self._step = 0  # batches handed out in all; with the seed, it decides the next one
            self._position = 0  # batches handed out in this epoch
            self._resuming = False
            self._open_iterators = 0
            self._adopt(clustering, self._seed, self._step)
        self.age = 0

    @property
    def clustering(self) -> Clustering:
        return self._clustering

    @property
    def weights(self) -> Tensor:
        return self._weights

    @property
    def batch_size(self) -> int:
        """That of all ranks together, and at most the number of examples."""
        return self._batch_size

    def __len__(self) -> int:
        return math.ceil(self._size / self._batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        self._open_iterators += 1
        try:
            for step in self._begin_epoch():
                rows, _ = self._draw(step)
                self._hand_out(step)
                yield rows.tolist()
        finally:
            self._open_iterators -= 1

    def loader(self, dataset: Dataset[Any] | tuple[Any, Any], **options: Any) -> WeightedLoader:
        """An iterable of `(batch, rows, weights)`, one epoch each time. `options` go to the DataLoader.

        The weights are fixed when a batch is drawn, so those that workers have fetched ahead stay right
        across an `update`. `dataset` may also be a pair (inputs, targets).

        >>> sampler = StratifiedSampler(Clustering([0, 0, 0, 1]), batch_size=2)
        >>> (inputs, targets), rows, weights = next(iter(sampler.loader((torch.ones(4, 3), torch.zeros(4)))))
        >>> inputs.shape, sorted(weights.tolist())
        (torch.Size([2, 3]), [0.25, 0.75])
        """
        return WeightedLoader(self, dataset, options)

    def update(self, clustering: Clustering) -> None:
        """Draw from a new clustering of the same examples from now on. With a group, all ranks call this."""
        with self._ranks.together():
            self._adopt(clustering, self._seed, self._step)
        self.age = 0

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
            check_state(state, {"clustering", *_COUNTERS}, "StratifiedSampler")
            seed, step, age, position = (require_count(state[name], name, least=0) for name in _COUNTERS)
            if age > step:
                raise ExgradError(f"The state has age {age} after only {step} steps. Load an unchanged one.")
            self._adopt(Clustering.from_state_dict(state["clustering"]), seed, step)
        self._seed, self._step, self.age, self._position = seed, step, age, position
        self._resuming = True

    def _adopt(self, clustering: Clustering, seed: int, step: int) -> None:
        check_clustering(clustering)
        if len(clustering.labels) != self._size:
            raise ExgradError(
                f"The clustering covers {len(clustering.labels)} examples, but this sampler draws from "
                f"{self._size}: it belongs to other data. Cluster the same data, or build a new sampler."
            )
        if self._open_iterators:
            raise ExgradError(
                "The sampler is in mid-epoch as a plain batch_sampler, so batches fetched ahead would be "
                "given the new weights. Iterate over sampler.loader(dataset), or do this between epochs."
            )
        strata = Strata(clustering, self._batch_size, self._min_rate)
        if self._ranks.size > 1:
            digest = hashlib.sha256(strata.order.tobytes() + strata.starts.tobytes()).digest()
            if len(set(self._ranks.gather_objects((digest, seed, step)))) > 1:
                raise ExgradError(
                    "The ranks differ in clustering, batch_size, seed or step, so their parts would not make "
                    "up one batch. Pass the same on every rank, and give cluster_gradients the group too."
                )
        self._clustering, self._strata, self._weights = clustering, strata, strata.weights * self._ranks.size

    def _begin_epoch(self) -> range:
        """The steps of this epoch."""
        if not self._resuming or self._position >= len(self):
            self._position = 0
        self._resuming = False
        return range(self._step, self._step + len(self) - self._position)

    def _draw(self, step: int) -> tuple[Tensor, Tensor]:
        """This rank's rows of a batch, and their weights."""
        # A sweep through the strata starts afresh with each clustering, and after an epoch's worth of steps.
        turn = (step - (self._step - self.age)) % len(self)
        sweep, generator = (
            np.random.default_rng([self._seed, *key]) for key in ((1, step - turn), (2, step))
        )
        rows = generator.permutation(self._strata.draw(sweep, turn))
        # The ranks draw lots for the longer parts, so that each rank's own sum is unbiased too.
        part = (self._ranks.rank + int(generator.integers(self._ranks.size))) % self._ranks.size
        mine = torch.from_numpy(rows[part :: self._ranks.size].copy())
        return mine, self._weights[mine]

    def _hand_out(self, step: int) -> None:
        self._step, self._position, self.age = step + 1, self._position + 1, self.age + 1
