"""Learning from a review which labels are wrong. The report's `learning.js` fits the same model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from exgrad.mislabel.findings import Findings

# The prior's standard deviation, in log-odds, for each kind of feature.
_SIGNAL, _CLASS, _NEIGHBOURHOOD = 0.4, 0.5, 2.0
_EVEN_ODDS = special.ndtri(0.9)  # before any verdict, a tenth of the rows is more likely wrong than right


def odds_model(findings: Findings, wanted: Any = slice(None)) -> tuple[NDArray[Any], sparse.csr_array]:
    """A `wanted` label is wrong with log-odds `prior + features @ weights`, where the weights are standard normal."""
    size, labels, suggested = len(findings.rows), findings.labels, findings.suggested
    prior = special.ndtri(1 - (np.argsort(findings.ranking)[wanted] + 0.5) / size) - _EVEN_ODDS
    signals = special.ndtri((findings.signals.rank().fillna(size / 2).to_numpy() - 0.5) / size)
    signals = signals[wanted] - signals[findings.ranking[: size // 5 + 1]].mean(0)
    if findings.task == "regression":  # what matters is in which direction the model disagrees
        labels, suggested = labels > suggested, suggested > np.median(labels)
    given, other = (np.unique(v, axis=0, return_inverse=True)[1].ravel() for v in (labels, suggested))
    # Similar rows with the same label tend to be wrong together.
    around = np.column_stack([np.arange(size), findings.neighbours])[wanted]
    alike = given[around] == given[wanted, None]
    owners, ones = alike.nonzero()[0], np.ones(len(prior))
    blocks = [
        np.column_stack([ones, _SIGNAL * prior, _SIGNAL * signals]),
        *(sparse.coo_array((_CLASS * ones, (np.arange(len(ones)), c[wanted]))) for c in (given, other)),
        sparse.coo_array((_NEIGHBOURHOOD / np.sqrt(alike.sum(1))[owners], (owners, around[alike]))),
    ]
    return prior, sparse.csr_array(sparse.hstack(blocks))


def rerank(findings: Findings, rows: NDArray[Any], wrong: NDArray[Any]) -> NDArray[Any]:
    """All other rows, by their odds under the weights that the verdicts on `rows` make likeliest."""
    prior, features = odds_model(findings)
    features = features[:, np.unique(features[rows].indices)]
    known = features[rows]

    def surprise(weights: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        odds = prior[rows] + known @ weights
        value = np.logaddexp(0, odds).sum() - odds @ wrong + weights @ weights / 2
        return value, known.T @ (special.expit(odds) - wrong) + weights

    weights = np.zeros(known.shape[1])
    if len(rows):
        weights = optimize.minimize(surprise, weights, jac=True, method="L-BFGS-B", tol=1e-12).x
    ranking = np.argsort(-prior - features @ weights, kind="stable")
    return ranking[~np.isin(ranking, rows)]
