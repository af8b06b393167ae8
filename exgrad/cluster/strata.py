"""How a batch is drawn: the examples are cut into as many strata as it has places, and one comes from each.

Example i is drawn from its stratum with probability p_i and has the weight 1 / (N p_i). So the weighted sum
is unbiased whatever the cuts and probabilities are; they only decide its variance.
"""

import heapq
import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray

from exgrad.cluster.clustering import Clustering
from exgrad.errors import ExgradError

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

_GOLDEN_SECTION = (5**0.5 - 1) / 2


class Strata:
    """Stratum s holds the rows `order[starts[s]:starts[s + 1]]`. `probabilities` and `labels` go by row."""

    def __init__(self, clustering: Clustering, count: int, min_rate: float) -> None:
        if not isinstance(min_rate, Real) or not 0 < min_rate <= 1:
            raise ExgradError(
                f"min_rate={min_rate!r} cannot be used: it is the least that an example is drawn, as a share "
                "of its rate under uniform sampling. Pass a number above 0 and at most 1."
            )
        self.order: Integers = clustering._order.numpy()
        total = len(self.order)
        in_order = clustering.labels[clustering._order].unique_consecutive()
        sizes = clustering.sizes[in_order].numpy()
        variances = clustering.variances[in_order].double().numpy()
        least_rate = min_rate * count / total
        least_draws = np.ceil(least_rate * sizes * (1 - 1e-12)).astype(np.int64)
        norms = None if clustering._norms is None else clustering._norms.double().numpy()[self.order]
        self.starts: Integers
        if least_draws.sum() <= count:
            self.starts = _cut_each_cluster(sizes, variances, least_draws, count)
            importance = np.ones(total) if norms is None else norms
        else:
            # A cluster that shares a stratum varies by its distance from the others too, which norms reflect.
            spreads = np.repeat(np.sqrt(variances), sizes) if norms is None else norms
            importance = bounded_rates(spreads, least_rate, count)
            self.starts = _cut_across_clusters(importance, count)

        strata = np.repeat(np.arange(count), np.diff(self.starts))
        probabilities = _within_strata(importance, strata, least_rate)
        self._cumulative: Floats = probabilities.cumsum()  # stratum s covers (s, s + 1]
        self._strides: Floats = _strides(np.diff(self.starts))
        self.labels: Integers = np.empty(total, dtype=np.int64)
        self.probabilities: Floats = np.empty(total)
        self.labels[self.order], self.probabilities[self.order] = strata, probabilities
        weights = torch.from_numpy(1 / (total * self.probabilities))
        self.weights: torch.Tensor = weights.to(clustering.variances.dtype)

    def draw(self, generator: np.random.Generator, turn: int = 0) -> Integers:
        """One row from each stratum, with the stated probabilities whatever `turn` is.

        Generators in the same state and turns 0, 1, ... go through each stratum evenly, as an epoch goes
        through a shuffled data set. Independent draws would converge more slowly than such an epoch.
        """
        count = len(self._strides)
        shares = (generator.random(count) + turn * self._strides) % 1
        places = self._cumulative.searchsorted(np.arange(count) + shares)
        rows: Integers = self.order[places.clip(self.starts[:-1], self.starts[1:] - 1)]
        return rows


def _strides(sizes: Integers) -> Floats:
    """Steps around each stratum that visit all its places before repeating one, and jump far each time."""
    steps = np.rint(sizes * _GOLDEN_SECTION).astype(np.int64)
    while (shares_a_factor := np.gcd(steps, sizes) > 1).any():
        steps += shares_a_factor
    strides: Floats = steps / sizes
    return strides


def _cut_each_cluster(sizes: Integers, variances: Floats, least_draws: Integers, count: int) -> Integers:
    """Give each cluster a whole number of draws, and cut it into that many even runs."""
    draws = apportion(count, (sizes * np.sqrt(variances)).tolist(), least_draws.tolist(), sizes.tolist())
    starts = [
        first + np.arange(runs) * size // runs
        for first, size, runs in zip(sizes.cumsum() - sizes, sizes, draws, strict=True)
    ]
    return np.concatenate([*starts, [sizes.sum()]])


def apportion(total: int, costs: Sequence[float], least: Sequence[int], most: Sequence[int]) -> list[int]:
    """The integers least ≤ b ≤ most that add up to `total` and minimise Σ costs² / b.

    Without rounding and bounds, b is proportional to `costs`. The objective is convex, so greed is optimal.

    >>> apportion(10, [6.0, 3.0, 0.0], least=[1, 1, 1], most=[9, 9, 9])
    [6, 3, 1]
    """
    counts = list(least)

    def claim(k: int) -> tuple[float, float, int]:
        divisor = math.sqrt(counts[k] * (counts[k] + 1))
        return -costs[k] / divisor, -most[k] / divisor, k  # ties, as at zero cost, go by size

    claims = [claim(k) for k in range(len(counts)) if counts[k] < most[k]]
    heapq.heapify(claims)
    for _ in range(total - sum(counts)):
        k = heapq.heappop(claims)[-1]
        counts[k] += 1
        if counts[k] < most[k]:
            heapq.heappush(claims, claim(k))
    return counts


def _within_strata(importance: Floats, strata: Integers, least_rate: float) -> Floats:
    """Probabilities that follow `importance`, with the least ones raised to `least_rate` at the others' cost.

    For one draw from a stratum, p_i proportional to |g_i| gives the least variance.
    """
    sizes = np.bincount(strata)[strata]
    importance = importance / (importance.max() or 1) + 1e-100
    floor = np.minimum(least_rate, 1 / sizes)
    excess = (importance / np.bincount(strata, importance)[strata] - floor).clip(min=1e-100)
    probabilities: Floats = floor + (1 - sizes * floor) * excess / np.bincount(strata, excess)[strata]
    return probabilities


def bounded_rates(
    spreads: Floats, least_rate: float, count: float, halvings: int = 60, most: Floats | float = 1
) -> Floats:
    """Draws per example: proportional to `spreads` between `least_rate` and `most`, and `count` in all."""
    spreads = spreads / (spreads.max() or 1) + 1e-12
    low, high = least_rate / 2, 1 / spreads.min()
    for _ in range(halvings):
        scale = np.sqrt(low * high)
        rates: Floats = (scale * spreads).clip(least_rate, most)
        low, high = (scale, high) if rates.sum() < count else (low, scale)
    return rates


def _cut_across_clusters(rates: Floats, count: int) -> Integers:
    """Cut into runs whose rates add up to about 1, and to at most 2."""
    cuts = np.arange(count + 1)
    starts = (rates.cumsum() - rates / 2).searchsorted(cuts)
    starts[-1] = len(rates)
    # No rate exceeds 1, so only rounding could leave a run empty.
    nonempty: Integers = np.maximum.accumulate(starts - cuts).clip(max=len(rates) - count) + cuts
    return nonempty
