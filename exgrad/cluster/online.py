"""Undersampling from what each training step already computes."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.checks import describe, require_count, require_state, working_dtype
from exgrad.cluster.clustering import FORMAT_VERSION
from exgrad.cluster.priorities import Observations, correction_behind, draw_epoch, probabilities
from exgrad.cluster.weighted import Draw, WeightedSampler
from exgrad.data import Group, Ranks
from exgrad.eager import eager
from exgrad.errors import ExgradError, warn

_COUNTERS = ("seed", "epoch", "position")
_LEAST_TO_NORMALISE = 16  # in a smaller batch, scaling the weights to a sum of 1 would bias them
_MOST_PENDING = 1024  # steps whose results wait on the device, so that no step has to wait for it


class _Epoch(NamedTuple):
    order: NDArray[np.int64]  # its rows
    probabilities: NDArray[np.float64]  # of all examples, like the weights
    weights: NDArray[np.float32]


class OnlineSampler(WeightedSampler):
    """Epochs that leave out most of the examples which the model has learned, with no pass of their own.

    The first epoch has every example, and each later one the share `keep`, without repeats. An example's chance follows
    the last gradient of its loss by the outputs, and is at least `min_rate · keep`. That gradient's direction gives the
    clusters, which all batches draw from evenly.

    The weights go as chance ** −`correction`. With 1, `weights @ losses` estimates the mean loss without bias. Below 1,
    training favours the hard examples and avoids labels that look wrong, which changes the model that it arrives at.

    With `group`, `batch_size` counts all ranks and each gets its part of every batch. The weights are multiplied by the
    number of ranks, since DistributedDataParallel averages over them.

    >>> model, data = torch.nn.Linear(3, 2), (torch.randn(100, 3), torch.randint(2, (100,)))
    >>> sampler = OnlineSampler(100, batch_size=10)
    >>> for (inputs, targets), rows, weights in sampler.loader(data):
    ...     outputs = model(inputs)
    ...     losses = torch.nn.functional.cross_entropy(outputs, targets, reduction="none")
    ...     sampler.observe(rows, losses, outputs)
    ...     (weights * losses).sum().backward()
    >>> len(sampler), sampler.total_steps(epochs=3)
    (4, 18)
    """

    def __init__(
        self,
        n_examples: int,
        batch_size: int,
        *,
        seed: int = 0,
        keep: float = 0.4,
        min_rate: float = 0.25,
        correction: float = 1.0,
        group: Group = None,
    ) -> None:
        ranks = Ranks(group)
        with ranks.together():
            size = require_count(n_examples, "n_examples")
            super().__init__(size, batch_size, seed, ranks)
            for name, share in {"keep": keep, "min_rate": min_rate, "correction": correction}.items():
                is_share = isinstance(share, Real) and 0 <= float(share) <= 1
                if not is_share or (share == 0 and name != "correction"):
                    lowest = "from 0 to" if name == "correction" else "above 0 and at most"
                    raise ExgradError(f"{name}={share!r} is not a share. Pass a number {lowest} 1.")
            self._require_alike(size, self._batch_size, seed, keep, min_rate, correction)
        kept = max(1, round(keep * size / self._batch_size)) * self._batch_size
        self._kept = kept if keep < 1 and kept < 0.99 * size else size
        self._min_rate, self._correction = float(min_rate), float(correction)
        unseen = np.full(size, np.nan)
        self._seen = Observations(unseen, unseen.copy(), np.zeros(size, np.int64), np.zeros(size, np.int64))
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []  # rows, (losses, norms) and clusters
        self._epochs = 0  # how many have begun
        self._epoch = _Epoch(np.empty(0, np.int64), np.ones(size), np.ones(size, np.float32))

    @property
    def probabilities(self) -> Tensor:
        """(N,): each example's chance to be in the epoch that began last."""
        return torch.tensor(self._epoch.probabilities)

    def __len__(self) -> int:
        """The batches of the epoch that is under way, or else of the next."""
        size = len(self._epoch.order)
        if self._position >= size:
            size = self._kept if self._epochs else self._size
        return math.ceil(size / self._batch_size)

    def total_steps(self, epochs: int) -> int:
        """The batches of the first `epochs` epochs, for a learning rate schedule."""
        later = (require_count(epochs, "epochs") - 1) * math.ceil(self._kept / self._batch_size)
        return math.ceil(self._size / self._batch_size) + later

    @eager
    def observe(self, rows: Any, losses: Tensor, outputs: Tensor) -> None:
        """Take a step's unweighted `losses`, and the `outputs` that they came from. Call it before `backward()`.

        With a group, all ranks call it equally often.
        """
        rows = self._checked_rows(rows)
        slopes = _slopes(losses, getattr(outputs, "logits", outputs), len(rows))
        norms = torch.linalg.vector_norm(slopes, dim=1, dtype=working_dtype(slopes.dtype))
        numbers = torch.stack([losses.detach().reshape(-1).float(), norms.float()])
        clusters = slopes.argmax(1).add_(slopes.argmin(1), alpha=slopes.shape[1])
        results = rows, numbers, clusters
        self._pending.append(results if self._ranks.size == 1 else self._of_all_ranks(*results))
        if len(self._pending) >= _MOST_PENDING:
            self._record()

    def state_dict(self) -> dict[str, Any]:
        """The observations and the place in the epoch, for `torch.save`; alike on all ranks."""
        self._record()
        arrays = self._seen._asdict() | self._epoch._asdict()
        return {
            "format_version": FORMAT_VERSION,
            "correction": self._correction,
            **dict(zip(_COUNTERS, (self._seed, self._epochs, self._position), strict=True)),
            **{name: torch.tensor(array) for name, array in arrays.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue where `state` was saved: the next iteration finishes the epoch that was under way.

        The constructor's arguments other than `seed` and `correction` are not saved.
        """

        def arrays(names: tuple[str, ...]) -> Iterator[NDArray[Any]]:
            return (torch.as_tensor(state[name]).cpu().numpy().copy() for name in names)

        with self._ranks.together():
            require_state(
                state, FORMAT_VERSION, _COUNTERS + Observations._fields + _Epoch._fields, "OnlineSampler"
            )
            seed, epochs, position = (require_count(state[name], name, least=0) for name in _COUNTERS)
            seen = Observations(*arrays(Observations._fields))
            epoch = _Epoch(*arrays(_Epoch._fields))
            order, by_example = epoch.order, (*seen, epoch.probabilities, epoch.weights)
            fits = order.ndim == 1 and position <= len(order) and ((order >= 0) & (order < self._size)).all()
            if not fits or any(array.shape != (self._size,) for array in by_example):
                raise ExgradError(
                    f"The state covers {seen.losses.size} examples and this sampler {self._size}, or its parts do "
                    "not fit together. Load an unchanged state of the same data."
                )
            self._require_alike(seed, epochs, position)
        self._seed, self._epochs, self._position = seed, epochs, position
        self._seen, self._epoch = seen, epoch
        self._pending, self._resuming = [], True
        if "correction" in state:
            self._correction = float(state["correction"])
        elif epoch.probabilities.min() < 0.999:
            self._correction = correction_behind(epoch.probabilities, epoch.weights)

    def _checked_rows(self, rows: Any) -> Tensor:
        array = rows.cpu().numpy() if isinstance(rows, Tensor) else np.asarray(rows)
        is_list = array.ndim == 1 and array.size and array.dtype.kind in "iu"
        if not is_list or array.min() < 0 or array.max() >= self._size:
            raise ExgradError(
                f"rows is not a list of places from 0 to {self._size - 1}. Call observe(rows, losses, outputs) with "
                "the rows that the loader gave."
            )
        return torch.from_numpy(array.astype(np.int64))

    def _of_all_ranks(self, rows: Tensor, numbers: Tensor, clusters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One all-reduce of integers, in which each rank fills its own places. Empty places get the row −1."""
        room = math.ceil(self._batch_size / self._ranks.size)
        if len(rows) > room:
            raise ExgradError(
                f"observe got {len(rows)} rows, but a rank's batch has {room}. Pass one at a time."
            )
        table = clusters.new_zeros(4, self._ranks.size, room)
        mine = table[:, self._ranks.rank, : len(rows)]
        mine[0] = (rows + 1).to(table.device, non_blocking=True)
        mine[1:3] = numbers.view(torch.int32)
        mine[3] = clusters
        self._ranks.sum_([table])
        table = table.flatten(1)
        return table[0] - 1, table[1:3].int().view(torch.float32), table[3]

    def _record(self) -> None:
        if not self._pending:
            return
        rows, numbers, clusters = (
            torch.cat(parts, -1).cpu().numpy() for parts in zip(*self._pending, strict=True)
        )
        new = Observations(numbers[0], numbers[1], clusters, np.full(len(rows), self._epochs))
        for known, values in zip(self._seen, new, strict=True):
            known[rows[rows >= 0]] = values[rows >= 0]
        self._pending = []

    def _draws(self) -> Iterator[Draw]:
        if not self._resuming or self._position >= len(self._epoch.order):
            self._record()
            self._epoch = self._ranks.from_first(self._next_epoch)
            self._epochs += 1
            self._position = 0
        self._resuming = False
        order, rank, ranks = self._epoch.order, self._ranks.rank, self._ranks.size
        for start in range(self._position, len(order), self._batch_size):
            stop = min(start + self._batch_size, len(order))
            rows = np.resize(order[start:stop], max(stop - start, ranks))  # every rank has to take every step
            weights = self._epoch.weights[rows]
            if self._correction == 1 and len(rows) < _LEAST_TO_NORMALISE:
                weights *= ranks * len(order) / (len(rows) * self._size)
            else:
                weights *= ranks / weights.sum()
            yield Draw(
                torch.from_numpy(rows[rank::ranks].copy()),
                torch.from_numpy(weights[rank::ranks].copy()),
                stop,
            )

    def _hand_out(self, draw: Draw) -> None:
        self._position = draw.place

    def _next_epoch(self) -> _Epoch:
        size, generator = self._size, np.random.default_rng([self._seed, self._epochs])
        if self._epochs == 0 or self._kept == size:
            return _Epoch(generator.permutation(size), np.ones(size), np.ones(size, np.float32))
        if self._position >= len(self._epoch.order) > self._batch_size:
            _warn_if_blind(self._seen.norms)
        least = self._min_rate * self._kept / size
        chances, trust = probabilities(self._seen, self._epochs + 1, self._kept, least, self._correction < 1)
        # A label that looks wrong is rare on purpose, which its weight must not undo.
        weights = np.minimum(1, chances / np.maximum(trust, chances)) ** -self._correction
        order = draw_epoch(self._seen, chances, self._kept // self._batch_size, self._batch_size, generator)
        return _Epoch(order, chances, weights.astype(np.float32))


def _slopes(losses: Any, outputs: Any, count: int) -> Tensor:
    """(count, entries): each loss's gradient by its own outputs."""
    if not isinstance(losses, Tensor) or losses.shape not in ((count,), (count, 1)):
        raise ExgradError(
            f"losses is {describe(losses)}, expected shape ({count},): one for each row. Pass reduction='none'."
        )
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != (count,):
        raise ExgradError(
            f"outputs is {describe(outputs)}, expected a tensor with {count} rows. Pass what the losses were computed "
            "from, such as the logits."
        )
    try:
        (slopes,) = torch.autograd.grad(losses, outputs, torch.ones_like(losses), retain_graph=True)
    except RuntimeError as error:
        raise ExgradError(
            "The losses cannot be differentiated by outputs: one of them is detached, backward() has freed the graph, "
            "or the loss got another tensor. Call observe(rows, losses, outputs) before backward(), with the logits."
        ) from error
    return slopes.reshape(count, -1)


def _warn_if_blind(norms: Any) -> None:
    known = norms[np.isfinite(norms)]
    if not len(known):
        cause = "it has observed no finite loss. Call sampler.observe(rows, losses, outputs) at every step."
    elif 0 < known.max() < 1.001 * known.min():
        cause = (
            "all gradients by the outputs are equally long, as with nll_loss on log-probabilities or an absolute "
            "error. Pass the logits as outputs, or observe a squared error."
        )
    else:
        return
    warn(f"OnlineSampler leaves out examples at random, since {cause}", UserWarning)
