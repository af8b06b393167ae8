"""Simulated annotators of many kinds. Each crowd is a matrix `(item, annotator)` of classes, with -1 for no vote."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression


class Crowd(NamedTuple):
    annotators: int = 40
    votes: float = 3  # per item, on average; each has at least one
    accuracy: float = 0.72  # of those who try, on average
    spread: float = 0.7  # of their skill
    shared: float = 0.7  # the weight of the confusions between classes that all share
    own: float = 0.4  # of each annotator's own confusions and favourite classes
    misleading: float = 0.5  # of what misleads everyone about an item, for no visible reason
    visible: float = 0.5  # of what misleads everyone about an item, and shows in its features
    spammers: float = 0.1  # half of them always name one class
    unequal: float = 1.2  # of the annotators' amounts of work


CROWDS = {
    "platform": Crowd(),
    "independent": Crowd(shared=0, own=0, misleading=0, visible=0, spammers=0, accuracy=0.65),
    "habits": Crowd(annotators=15, own=1.2, accuracy=0.65),
    "spam": Crowd(votes=5, spammers=0.4),
    "hard items": Crowd(votes=5, misleading=1.2, visible=1.0),
    "three experts": Crowd(annotators=3, accuracy=0.85, spread=0.3, spammers=0, unequal=0),
    "passers-by": Crowd(annotators=600, unequal=0.7),
    "single votes": Crowd(annotators=12, votes=1.2, accuracy=0.8),
}


def simulate(crowd, features, truth, seed):
    """An annotator names the class that seems likeliest to them, under Gumbel noise."""
    rng = np.random.default_rng(seed)
    size, classes = len(truth), truth.max() + 1
    counts = (1 + rng.poisson(crowd.votes - 1, size)).clip(max=crowd.annotators)
    counts[:] = counts if crowd.votes < crowd.annotators else crowd.annotators
    eagerness = crowd.unequal * rng.normal(size=crowd.annotators) + rng.gumbel(size=(size, crowd.annotators))
    items, annotators = np.nonzero((-eagerness).argsort(1).argsort(1) < counts[:, None])

    seen = np.concatenate([rng.choice(np.flatnonzero(truth == label), 10) for label in range(classes)])
    looks = LogisticRegression(C=0.05).fit(features[seen], truth[seen]).predict_log_proba(features)
    looks -= looks.mean(1, keepdims=True)
    own = rng.normal(size=(crowd.annotators, classes, classes)) + rng.normal(
        size=(crowd.annotators, 1, classes)
    )
    seems = (
        2
        * crowd.shared
        * rng.normal(size=(classes, classes))[truth[items]]
        * (1 - np.eye(classes))[truth[items]]
        + 1.5 * crowd.own * own[annotators, truth[items]]
        + 2 * crowd.misleading * rng.normal(size=(size, classes))[items]
        + 2 * crowd.visible * (looks / looks.std())[items]
    )
    right = np.eye(classes)[truth[items]]
    skill = crowd.spread * 1.5 * rng.normal(size=crowd.annotators)[annotators, None]
    levels = np.linspace(-3, 10, 66)
    accuracies = [
        (softmax(seems + (level + skill) * right, axis=1) * right).sum(1).mean() for level in levels
    ]
    level = np.interp(crowd.accuracy, accuracies, levels)
    labels = (seems + (level + skill) * right + rng.gumbel(size=seems.shape)).argmax(1)

    kind = rng.random(crowd.annotators)[annotators]
    labels = np.where(kind < crowd.spammers, rng.integers(classes, size=len(items)), labels)
    labels = np.where(kind < crowd.spammers / 2, annotators % classes, labels)
    votes = np.full((size, crowd.annotators), -1)
    votes[items, annotators] = labels
    return votes[:, (votes >= 0).any(0)]
