"""Undersampling from what each training step already computes."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from exgrad.checks import describe, require_count, working_dtype
from exgrad.cluster.loader import WeightedLoader
from exgrad.cluster.priorities import Observations, correction_behind, draw_epoch, probabilities
from exgrad.cluster.states import FORMAT_VERSION, check_state
from exgrad.data import Group, Ranks
from exgrad.eager import eager
from exgrad.errors import ExgradError, warn

_COUNTERS = ("seed", "epoch", "position")
_PER_EXAMPLE = (*Observations._fields, "probabilities", "weights")
_LEAST_TO_NORMALISE = 16  # in a smaller batch, scaling the weights to a sum of 1 would bias them
_MOST_PENDING = 1024  # steps whose results wait on the device, so that no step has to wait for it


class OnlineSampler:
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
        self._ranks = Ranks(group)
        with self._ranks.together():
            size = self._size = require_count(n_examples, "n_examples")
            self._batch_size = min(require_count(batch_size, "batch_size"), size)
            self._seed = require_count(seed, "seed", least=0)
            for name, share in {"keep": keep, "min_rate": min_rate, "correction": correction}.items():
                if not (
                    isinstance(share, Real) and 0 <= float(share) <= 1 and (share or name == "correction")
                ):
                    lowest = "from 0 to" if name == "correction" else "above 0 and at most"
                    raise ExgradError(f"{name}={share!r} is not a share. Pass a number {lowest} 1.")
            if self._batch_size < self._ranks.size:
                raise ExgradError(
                    f"A batch of {self._batch_size} would leave some of the {self._ranks.size} ranks without "
                    "an example. batch_size counts all ranks together: pass a larger one."
                )
            self._require_alike(size, self._batch_size, seed, keep, min_rate, correction)
        kept = max(1, round(keep * size / self._batch_size)) * self._batch_size
        self._kept = kept if keep < 1 and kept < 0.99 * size else size
        self._min_rate, self._correction = float(min_rate), float(correction)
        unseen = np.full(size, np.nan)
        self._seen = Observations(unseen, unseen.copy(), np.zeros(size, np.int64), np.zeros(size, np.int64))
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []  # rows, (losses, norms) and clusters
        self._epoch = 0  # how many have begun
        self._order = np.empty(0, np.int64)  # this epoch's rows
        self._position = 0  # how many of them were handed out
        self._probabilities, self._weights = np.ones(size), np.ones(size, np.float32)
        self._resuming = False

    @property
    def batch_size(self) -> int:
        """That of all ranks together, and at most the number of examples."""
        return self._batch_size

    @property
    def probabilities(self) -> Tensor:
        """(N,): each example's chance to be in the epoch that began last."""
        return torch.tensor(self._probabilities)

    def __len__(self) -> int:
        """The batches of the epoch that is under way, or else of the next."""
        if self._position < len(self._order):
            return math.ceil(len(self._order) / self._batch_size)
        return math.ceil((self._kept if self._epoch else self._size) / self._batch_size)

    def total_steps(self, epochs: int) -> int:
        """The batches of the first `epochs` epochs, for a learning rate schedule."""
        later = (require_count(epochs, "epochs") - 1) * math.ceil(self._kept / self._batch_size)
        return math.ceil(self._size / self._batch_size) + later

    def loader(self, dataset: Dataset[Any] | tuple[Any, Any], **options: Any) -> WeightedLoader:
        """An iterable of `(batch, rows, weights)`, one epoch each time. `options` go to the DataLoader.

        `dataset` may also be a pair (inputs, targets).
        """
        return WeightedLoader(self, dataset, options)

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
        arrays = zip(_PER_EXAMPLE, (*self._seen, self._probabilities, self._weights), strict=True)
        return {
            "format_version": FORMAT_VERSION,
            "correction": self._correction,
            **dict(zip(_COUNTERS, (self._seed, self._epoch, self._position), strict=True)),
            **{name: torch.tensor(array) for name, array in (*arrays, ("order", self._order))},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue where `state` was saved: the next iteration finishes the epoch that was under way.

        The constructor's arguments other than `seed` and `correction` are not saved.
        """
        with self._ranks.together():
            check_state(state, {*_COUNTERS, *_PER_EXAMPLE, "order"}, "OnlineSampler")
            seed, epoch, position = (require_count(state[name], name, least=0) for name in _COUNTERS)
            *arrays, order = (
                torch.as_tensor(state[name]).cpu().numpy().copy() for name in (*_PER_EXAMPLE, "order")
            )
            fits = order.ndim == 1 and position <= len(order) and ((order >= 0) & (order < self._size)).all()
            if not fits or any(array.shape != (self._size,) for array in arrays):
                raise ExgradError(
                    f"The state covers {arrays[0].size} examples and this sampler {self._size}, or its parts do not "
                    "fit together. Load an unchanged state of the same data."
                )
            self._require_alike(seed, epoch, position)
        self._seed, self._epoch, self._position, self._order = seed, epoch, position, order
        self._seen, self._probabilities, self._weights = Observations(*arrays[:-2]), arrays[-2], arrays[-1]
        self._pending, self._resuming = [], True
        if "correction" in state:
            self._correction = float(state["correction"])
        elif self._probabilities.min() < 0.999:
            self._correction = correction_behind(*arrays[-2:])

    def _require_alike(self, *settings: object) -> None:
        if len(set(self._ranks.gather_objects(settings))) > 1:
            raise ExgradError(
                "The ranks differ in the sampler's arguments or state, so their parts would not make up one batch. "
                "Pass the same on every rank."
            )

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
        mine[0], mine[1:3], mine[3] = (
            (rows + 1).to(table.device, non_blocking=True),
            numbers.view(torch.int32),
            clusters,
        )
        self._ranks.sum_([table])
        table = table.flatten(1)
        return table[0] - 1, table[1:3].int().view(torch.float32), table[3]

    def _record(self) -> None:
        if self._pending:
            rows, (losses, norms), clusters = (
                torch.cat(parts, -1).cpu().numpy() for parts in zip(*self._pending, strict=True)
            )
            filled = rows >= 0
            for known, values in zip(
                self._seen, (losses, norms, clusters, np.full(len(rows), self._epoch)), strict=True
            ):
                known[rows[filled]] = values[filled]
            self._pending = []

    def _begin_epoch(self) -> range:
        """The places in `_order` at which this epoch's remaining batches start."""
        if not self._resuming or self._position >= len(self._order):
            self._record()
            # One rank decides, since rounding may differ between machines.
            plan = self._ranks.gather_objects(self._plan() if self._ranks.rank == 0 else None)[0]
            assert plan is not None
            self._order, self._probabilities, self._weights = plan
            self._epoch, self._position = self._epoch + 1, 0
        self._resuming = False
        return range(self._position, len(self._order), self._batch_size)

    def _plan(self) -> tuple[Any, Any, Any]:
        """The next epoch's rows, and all examples' chances and weights."""
        size, generator = self._size, np.random.default_rng([self._seed, self._epoch])
        if self._epoch == 0 or self._kept == size:
            return generator.permutation(size), np.ones(size), np.ones(size, np.float32)
        if self._position >= len(self._order) > self._batch_size:
            _warn_if_blind(self._seen.norms)
        least = self._min_rate * self._kept / size
        chances, trust = probabilities(self._seen, self._epoch + 1, self._kept, least, self._correction < 1)
        # A label that looks wrong is rare on purpose, which its weight must not undo.
        weights = np.minimum(1, chances / np.maximum(trust, chances)) ** -self._correction
        order = draw_epoch(self._seen, chances, self._kept // self._batch_size, self._batch_size, generator)
        return order, chances, weights.astype(np.float32)

    def _draw(self, step: int) -> tuple[Tensor, Tensor]:
        """This rank's rows of a batch, and their weights."""
        rank, ranks = self._ranks.rank, self._ranks.size
        rows = self._order[step : step + self._batch_size]
        rows = np.resize(rows, ranks) if len(rows) < ranks else rows  # every rank has to take every step
        weights = self._weights[rows]
        if self._correction == 1 and len(rows) < _LEAST_TO_NORMALISE:
            weights *= ranks * len(self._order) / (len(rows) * self._size)
        else:
            weights *= ranks / weights.sum()
        return torch.from_numpy(rows[rank::ranks].copy()), torch.from_numpy(weights[rank::ranks].copy())

    def _hand_out(self, step: int) -> None:
        self._position = min(step + self._batch_size, len(self._order))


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
