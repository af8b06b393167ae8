"""Each annotator's habits: the chance of each vote, were each class the true one.

This is Dawid and Skene's confusion matrix, shrunk in two steps so that few votes suffice. An annotator's matrix
is drawn towards their style, and their style towards that of all annotators. A style is a mixture of three
ways to vote: knowing the class, erring as the others do, and naming favourite classes whatever the item.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import softmax

from exgrad.mislabel.votes import Votes

_STYLE_PRIOR = np.array([2.0, 1.5, 1.0])  # imagined votes of each of the three ways
_STRENGTHS = (2.0, 10.0, 100.0)  # how many votes on a class an annotator's style may be worth


def sums(groups: NDArray[Any], values: NDArray[Any], size: int = 0) -> NDArray[Any]:
    """The sum of the rows of `values` in each group."""
    rows = np.arange(len(groups))
    shape = max(size, groups.max() + 1), len(groups)
    return np.asarray(sparse.csr_array((np.ones(len(rows)), (groups, rows)), shape) @ values)


class Habits:
    def __init__(self, votes: Votes) -> None:
        self._votes, self._weights = votes, votes.weights[:, None]
        self._classes = int(votes.labels.max()) + 1
        # Only the columns of a matrix that its annotator has used are ever formed.
        self._columns, _ = pd.factorize(votes.annotators * self._classes + votes.labels)
        self._ways = np.tile(_STYLE_PRIOR / _STYLE_PRIOR.sum(), (len(votes.items), 1))
        self._strength_shares = np.full(len(_STRENGTHS), 1 / len(_STRENGTHS))
        self.chances = np.ones((len(votes.items), self._classes))  # of each vote, by true class

    def update(self, beliefs: NDArray[Any]) -> None:
        """One step of EM from `beliefs` `(item, class)`. No vote counts towards its own chance."""
        votes = self._votes
        truth = beliefs[votes.items]
        without_vote = truth / self.chances**self._weights
        without_vote /= without_vote.sum(1, keepdims=True)
        mass = truth * self._weights
        style = self._style(mass, without_vote)
        alike, seen = _others(self._columns, mass), _others(votes.annotators, mass)
        options = [(alike + strength * style) / (seen + strength) for strength in _STRENGTHS]
        fits = np.column_stack([np.log((option * without_vote).sum(1)) for option in options])
        shares = softmax(sums(votes.annotators, fits * self._weights) + np.log(self._strength_shares), axis=1)
        self._strength_shares = (shares.sum(0) + 1) / (len(shares) + len(_STRENGTHS))
        self.chances = np.einsum("svk,vs->vk", options, shares[votes.annotators])

    def _style(self, mass: NDArray[Any], without_vote: NDArray[Any]) -> NDArray[Any]:
        votes, classes = self._votes, self._classes
        knows = votes.labels[:, None] == np.arange(classes)
        pooled = (_others(votes.labels, mass) + knows + 1 / classes) / (mass.sum(0) - mass + 2)
        ways = self._ways * self._weights
        guesses = _others(votes.annotators, ways)
        favourite = (_others(self._columns, ways[:, 2:]) + 2 / classes) / (guesses[:, 2:] + 2)
        mixture = (guesses + _STYLE_PRIOR) / (guesses + _STYLE_PRIOR).sum(1, keepdims=True)
        parts = [mixture[:, [way]] * chance for way, chance in enumerate((knows, pooled, favourite))]
        self._ways = np.column_stack([(part * without_vote).sum(1) for part in parts])
        self._ways /= self._ways.sum(1, keepdims=True)
        return np.asarray(sum(parts))


def _others(groups: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """For each row, the sum of the other rows of its group."""
    return np.asarray((sums(groups, values)[groups] - values).clip(0))
