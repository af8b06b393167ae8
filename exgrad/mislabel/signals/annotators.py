"""Each annotator's habits: the chance of each vote, were each class the true one.

This is Dawid and Skene's confusion matrix, shrunk in two steps so that few votes suffice. An annotator's matrix
is drawn towards their style, and their style towards that of all annotators. A style is a mixture of three
ways to vote: knowing the class, erring as the others do, and naming favourite classes whatever the item.

Some items are *hard*, and on those any annotator often guesses. Otherwise a rare class would come to stand for them.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from exgrad.mislabel.votes import Votes

_STYLE_PRIOR = np.array([6.0, 3.0, 1.0])  # imagined votes of each of the three ways
_STRENGTH = 8.0  # how many votes on a class an annotator's style is worth
_GUESSES = 0.6  # among the votes on a hard item


class Habits:
    def __init__(self, votes: Votes) -> None:
        self._votes, self._weights = votes, votes.weights[:, None]
        self._classes = int(votes.labels.max()) + 1
        # Only the columns of a matrix that its annotator has used are ever formed.
        self._columns, _ = pd.factorize(votes.annotators * self._classes + votes.labels)
        self._ways = np.tile(_STYLE_PRIOR / _STYLE_PRIOR.sum(), (len(votes.items), 1))
        self._chances = np.ones((len(votes.items), self._classes))  # of each vote, by true class
        self._hard_share = 0.25  # of the items
        self._meant = np.ones_like(self._chances)  # the chance that a vote is no such guess

    def update(self, beliefs: NDArray[Any]) -> NDArray[Any]:
        """One step of EM from `beliefs` `(item, class)`, to the log-likelihood of each item's votes by true class.

        No vote counts towards its own chance.
        """
        truth = beliefs[self._votes.items]
        mass = truth * self._weights * self._meant
        without_vote = truth / self._chances**self._weights
        style = self._style(mass, without_vote / without_vote.sum(1, keepdims=True))
        alike, seen = _others(self._columns, mass), _others(self._votes.annotators, mass)
        return self._with_hard_items((alike + _STRENGTH * style) / (seen + _STRENGTH), beliefs)

    def _with_hard_items(self, on_easy: NDArray[Any], beliefs: NDArray[Any]) -> NDArray[Any]:
        """From each vote's chance on an easy item, the log-likelihood of each item's votes, be it easy or hard."""
        items, guess = self._votes.items, _GUESSES / self._classes
        on_hard = (1 - _GUESSES) * on_easy + guess
        easy = np.log1p(-self._hard_share) + _sums(items, self._weights * np.log(on_easy))
        hard = np.log(self._hard_share) + _sums(items, self._weights * np.log(on_hard))
        evidence = np.logaddexp(easy, hard)
        is_hard = np.exp(hard - evidence)
        self._hard_share = np.clip((is_hard * beliefs).sum(1).mean(), 0.01, 0.5)
        self._meant = 1 - is_hard[items] * guess / on_hard
        self._chances = (1 - self._hard_share) * on_easy + self._hard_share * on_hard
        return np.asarray(evidence)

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


def _sums(groups: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """The sum of the rows of `values` in each group."""
    return np.asarray(sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups))))) @ values)


def _others(groups: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """For each row, the sum of the other rows of its group."""
    return np.asarray((_sums(groups, values)[groups] - values).clip(0))
