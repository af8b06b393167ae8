"""The audit: a sample for a person to check, and the share of wrong labels that follows from it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exgrad.errors import ExgradError

AUDIT_SIZE = 200
# Where the strata end, as shares of the ranking, and how densely each is sampled. No stratum gets much
# less than in a uniform sample, since consistent errors lie far down the ranking.
_ENDS = np.array([0.05, 0.15, 0.3, 0.5, 0.75, 1.0])
_DENSITIES = np.array([1.2, 1.3, 1.2, 1.0, 0.9, 0.8])
_Z = 1.959964


class AuditSample(NamedTuple):
    examples: NDArray[Any]  # in random order
    strata: NDArray[Any]  # of these examples
    sizes: NDArray[Any]  # of the strata, in the whole data set


class AuditedRate(NamedTuple):
    """The share of wrong labels in the whole data set, and its 95% interval."""

    value: float
    low: float
    high: float


def draw_sample(ranking: NDArray[Any], size: int, seed: int) -> AuditSample:
    """For one seed, a larger sample holds every smaller one."""
    strata, rng = _strata(ranking), np.random.default_rng(seed)
    sizes, turns = np.bincount(strata), np.empty(len(strata))
    for stratum in np.flatnonzero(sizes):
        # Each stratum's rows queue up in random order, at even steps. The first of each goes at once.
        places = rng.permutation(sizes[stratum])
        turns[strata == stratum] = places / (sizes[stratum] * _DENSITIES[stratum])
    examples = rng.permutation(turns.argsort(kind="stable")[:size])
    return AuditSample(examples, strata[examples], sizes)


def audited_rate(ranking: NDArray[Any], rows: Any, wrong: Any) -> AuditedRate:
    if not len(rows):
        raise ExgradError("rows is empty. Pass the rows of audit_rows() that were checked.")
    strata = _strata(ranking)
    sizes = np.bincount(strata)
    checked, found = (np.bincount(strata[some], minlength=len(sizes)) for some in (rows, rows[wrong]))
    return stratified_rate(sizes, checked, found)


def stratified_rate(sizes: Any, checked: Any, wrong: Any) -> AuditedRate:
    """Wilson's interval at the effective sample size. A stratum without a checked row may hold anything."""
    everyone, seen = np.sum(sizes), np.asarray(checked) > 0
    sizes, checked, wrong = (np.asarray(counts)[seen] for counts in (sizes, checked, wrong))
    weights, cover = sizes / sizes.sum(), sizes.sum() / everyone
    value = weights @ (wrong / checked)
    smoothed = (wrong + 0.5) / (checked + 1)  # a stratum without a wrong label still has a variance
    variance = weights**2 @ ((1 - checked / sizes) * smoothed * (1 - smoothed) / checked)
    pull = _Z**2 * variance / (weights @ smoothed * (1 - weights @ smoothed))
    centre = (value + pull / 2) / (1 + pull)
    half = math.sqrt(max(0, pull * value * (1 - value)) + pull**2 / 4) / (1 + pull)
    low, high = cover * (centre - half), cover * (centre + half) + 1 - cover
    return AuditedRate(float(value), float(np.clip(low, 0, value)), float(np.clip(high, value, 1)))


def _strata(ranking: NDArray[Any]) -> NDArray[Any]:
    return np.searchsorted(_ENDS * len(ranking), np.argsort(ranking), side="right")
