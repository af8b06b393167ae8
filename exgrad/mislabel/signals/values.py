"""How surprising each value of a regression is, and how many are too surprising to be right."""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from scipy.optimize import nnls
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from exgrad.mislabel.signals import held_out
from exgrad.mislabel.signals.verdicts import robust_scale

_FAR = 5.0  # standard deviations: the errors of right labels have heavy tails too
_LEAST_FAR = 4.0  # stray errors inflate the deviation, so among many the limit falls to this
_TAIL = 0.015  # the share of rows that may be flagged although the others' errors lead up to theirs
_CLEAR = 7.0  # the gain in log-likelihood from stray errors that a heavy tail alone seldom gives
_OUT_OF_PLACE = 2.5  # in logarithms: how much the features speak against being in the spike, or outside it


class Grain(NamedTuple):
    """What is not continuous about the labels."""

    steps: NDArray[Any]  # the gap between a label and the next that it could have been
    spike: NDArray[Any]  # the rows that share a value which is a case of its own


class Surprise(NamedTuple):
    predicted: NDArray[Any]
    residuals: NDArray[Any]  # in units of the usual error
    scores: NDArray[Any]
    wrong: int


def judge_values(features: Tensor, columns: NDArray[Any], grain: Grain, seed: int) -> Surprise:
    """`columns` has the labels, the network's predictions and perhaps the user's. A spike is judged apart."""
    labels, network = columns.T[:2]
    allowed = max(1, int(_TAIL * len(labels)))
    if not grain.spike.any():
        return _judge(features, columns, grain.steps, allowed, seed)
    rest = ~grain.spike
    part, others = features[torch.from_numpy(rest)], columns[rest]
    # The network answers with the spike wherever that is the likeliest, which says nothing of the other values.
    others[:, 1] = _first_guess(part, labels[rest], seed)
    found = _judge(part, others, grain.steps[rest], allowed, seed)

    opinions, _ = held_out.values(features, 1.0 * rest, None, seed)
    odds = np.column_stack([opinions, logit(opinions.clip(0.02, 0.98))])
    chances = LogisticRegression().fit(odds, rest).predict_proba(odds)[:, 1]
    misplaced = np.log(np.where(rest, rest.mean() / chances, grain.spike.mean() / (1 - chances))).clip(0)
    predicted = np.where(chances < 0.5, labels[grain.spike][0], network)
    residuals, scores = np.zeros(len(rest)), 2 * misplaced
    predicted[rest] = np.where(misplaced[rest] > _OUT_OF_PLACE, predicted[rest], found.predicted)
    residuals[rest] = found.residuals
    scores[rest] += found.scores
    further = int(np.sum((misplaced > _OUT_OF_PLACE) & (residuals < _LEAST_FAR)))
    return Surprise(predicted, residuals, scores, found.wrong + further)


def _first_guess(features: Tensor, labels: NDArray[Any], seed: int) -> NDArray[Any]:
    """By held-out models, fitted again and again with the labels that lie far off drawn in."""
    guess = np.full(len(labels), np.median(labels))
    for _ in range(3):
        limit = 2 * robust_scale(labels - guess)
        tamed = guess + (labels - guess).clip(-limit, limit)
        opinions = held_out.values(features, tamed, None, seed)[0] - tamed.mean()
        guess = tamed.mean() + opinions @ nnls(opinions, tamed - tamed.mean())[0]
    return guess


def _judge(features: Tensor, columns: NDArray[Any], steps: NDArray[Any], allowed: int, seed: int) -> Surprise:
    labels, network = columns.T[:2]
    # The labels that the network finds far off hardly count in the other models.
    scale = np.hypot(robust_scale(labels - network), steps / 3)
    weights = (1 + ((labels - network) / (3 * scale)) ** 2) ** -2
    tamed = network + (labels - network).clip(-2.5 * scale, 2.5 * scale)
    opinions, telling = held_out.values(features, tamed, weights, seed)
    opinions = np.column_stack([opinions, columns[:, 2:]])
    shares = nnls(opinions * np.sqrt(weights)[:, None], tamed * np.sqrt(weights))[0]
    # The network has seen the labels, so no fit can weigh it. It gets half of what the user's model leaves.
    own = (1 - min(shares[2:].sum(), 1)) / 2
    predicted = own * network + (1 - own) * opinions @ shares

    # Errors are larger on some rows than on others. Capped and under a root, wrong labels count for little.
    errors = np.abs(labels - predicted)
    cap = 6 * (np.median(errors) or errors.mean() or 1)
    roots = np.sqrt(errors.clip(cap / 1000, cap))
    roots = held_out.forest_values(np.column_stack([telling, predicted]), roots, seed)
    usual = np.hypot(1.48 * roots**2, steps / 3)  # the standard deviation, if the errors are normal
    residuals = errors / usual
    scores = 3 * np.log1p(residuals**2 / 4) + np.log(usual / np.median(usual))  # −log of Student's t density
    # Before rounding, a label may have been half a step nearer. Rare counts would otherwise look like strays.
    least = (errors - steps / 2).clip(0) / usual
    strays = _stray_share(least)
    far = int((least > max(_FAR / (1 + 2 * strays), _LEAST_FAR)).sum())
    return Surprise(predicted, residuals, scores, min(far, max(math.ceil(strays * len(labels)), allowed)))


def _stray_share(residuals: NDArray[Any]) -> float:
    """At most how many errors lie beyond what a tail of Student's t explains, however heavy: 0 if not clearly any."""
    sizes = np.sort(residuals)[:: -(len(residuals) // 5000 + 1)]
    # A stray error is as likely in each order of magnitude, from some size on.
    strays = [(sizes > low) / (sizes.clip(low) * np.log(max(sizes[0] / low, 2))) for low in (3, _FAR)]
    shares = np.array([0, *np.geomspace(0.005, 0.3, 12)])[:, None]
    fits = np.full(len(shares), -np.inf)
    for degrees, scale in product((1, 1.3, 1.6, 2, 2.5, 3, 4, 6, 12), np.geomspace(0.5, 1.2, 10)):
        right = (1 - shares) * 2 * stats.t.pdf(sizes, degrees, scale=scale) + 1e-300
        fits = np.max([fits, *(np.log(right + shares * stray).sum(1) for stray in strays)], axis=0)
    return 1.5 * float(shares[fits.argmax(), 0]) if fits.max() > fits[0] + _CLEAR else 0.0
