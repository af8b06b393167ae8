"""The chance of each class for each item, from its votes and from models that have not seen them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp, softmax
from torch import Tensor

from exgrad.mislabel.signals.annotators import Habits
from exgrad.mislabel.signals.held_out import influence
from exgrad.mislabel.votes import Votes

_ROUNDS = 3
_STEPS = 6  # of EM in each round
_CORRELATION = 0.1  # of two annotators' errors: an item that misleads one tends to mislead the next
_TRUSTED = 0.5  # the share of the classes' variance that features must explain to count in full
_LANDMARKS = 1000
_KERNEL_ENTRIES = 100_000_000
_FIT_ROWS = 5_000
_PENALTY = 3.0  # on the weights of the opinions


def class_beliefs(
    votes: Votes, features: Tensor, neighbours: Tensor, predictions: Tensor | None, seed: int
) -> NDArray[Any]:
    """`(item, class)`. `predictions` are the user's own held-out logits."""
    tally, habits = votes.tally(), Habits(votes)
    worth = 1 / (1 + _CORRELATION * (tally.sum(1, keepdims=True) - 1))
    beliefs = tally / tally.sum(1, keepdims=True)
    prior = np.log(beliefs.mean(0))
    kernel = _kernel_features(features, seed)
    theirs = [] if predictions is None else [predictions.numpy()]
    for rounds_left in range(_ROUNDS, -1, -1):
        for _ in range(_STEPS):
            evidence = habits.update(beliefs)
            beliefs = softmax(prior + evidence, axis=1)
        if rounds_left:
            # The models learn from the votes alone, or an item's own votes would come back to it through others.
            targets = softmax(np.log(beliefs.mean(0) + 1e-9) + worth * evidence, axis=1)
            prior = _tempered(
                _blended([*_opinions(targets, features, kernel, neighbours), *theirs], evidence)
            )
    return np.asarray(softmax(prior + worth * evidence, axis=1))


def _kernel_features(features: Tensor, seed: int) -> Tensor:
    """Nyström's features of a Gaussian kernel, on which a linear model can follow curved classes."""
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(seed))
    landmarks = order[: min(_LANDMARKS, _KERNEL_ENTRIES // len(features) + 10)]
    squares = torch.cdist(features, features[landmarks]).square_()
    kernel = squares.div_(-squares.mean() / 2).exp_()
    values, vectors = torch.linalg.eigh(kernel[landmarks].double())
    mapped: Tensor = kernel @ (vectors / values.clamp_min(1e-3).sqrt()).float()
    return mapped.sub_(mapped.mean(0))


def _opinions(
    targets: NDArray[Any], features: Tensor, kernel: Tensor, neighbours: Tensor
) -> list[NDArray[Any]]:
    """Scores `(item, class)` of several models, none of which has seen the item that it judges."""
    soft, size = torch.from_numpy(targets).float(), len(targets)
    inputs = [0.3 * features, 2 * features, (size / 3) ** 0.5 * kernel, (size * 3) ** 0.5 * kernel]
    opinions = [influence(rows, soft, rows.shape[1]).numpy() for rows in inputs]
    shares = torch.nn.functional.embedding_bag(neighbours, soft, mode="mean").numpy()
    return [*opinions, np.log(shares + 0.3 / targets.shape[1])]


def _blended(opinions: list[NDArray[Any]], evidence: NDArray[Any]) -> NDArray[Any]:
    """The log-chances, by the weights of the opinions and of the classes that make the votes most likely."""
    stacked = np.stack([(each - each.mean(0)) / (each.std(0).mean() + 1e-9) for each in opinions], axis=2)
    step = -(-len(evidence) // _FIT_ROWS)
    some, seen, count = stacked[::step], evidence[::step], len(opinions)

    def objective(weights: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        prior = log_softmax(some @ weights[:count] + weights[count:], axis=1)
        surprise = np.exp(prior) - softmax(prior + seen, axis=1)
        slope = np.concatenate([np.tensordot(surprise, some, 2), surprise.sum(0)])
        fit = logsumexp(prior + seen, axis=1).sum()
        return _PENALTY * weights @ weights / 2 - fit, slope + _PENALTY * weights

    bounds = [(0, None)] * count + [(None, None)] * evidence.shape[1]
    weights = minimize(objective, np.zeros(len(bounds)), jac=True, bounds=bounds, options={"maxiter": 50}).x
    return np.asarray(log_softmax(stacked @ weights[:count] + weights[count:], axis=1))


def _tempered(prior: NDArray[Any]) -> NDArray[Any]:
    """Drawn towards the classes' shares. Features that explain little may show only what misleads annotators."""
    chances = np.exp(prior)
    shares = chances.mean(0)
    trust = min(1, chances.var(0).sum() / (1 - shares @ shares) / _TRUSTED)
    return np.asarray(trust * prior + (1 - trust) * np.log(shares))
