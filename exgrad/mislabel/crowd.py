"""What follows from the beliefs about each item: the consensus, the doubt in it, and each annotator's accuracy."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from exgrad.mislabel.findings import Findings, some
from exgrad.mislabel.labels import Labels
from exgrad.mislabel.votes import Votes

_RUN_WEIGHT = 0.5  # of the tracked run's score, beside the log-odds against the consensus
_ENOUGH_VOTES = 20
_NEAR_CHANCE = 0.15  # Cohen's kappa


def consensus_labels(labels: Labels, beliefs: NDArray[Any]) -> tuple[Labels, NDArray[Any]]:
    """For the tracked run, which needs a row of each class: with the classes that won an item, and their places."""
    best = beliefs.argmax(1)
    if (
        best == best[0]
    ).all():  # it also needs two classes, so the most doubtful item stands for the runner-up
        doubtful = beliefs.max(1).argmin()
        best[doubtful] = np.argsort(-beliefs[doubtful], kind="stable")[1]
    winners, values = np.unique(best, return_inverse=True)
    return Labels(values, labels.classes[winners], labels.notes), winners


def add_votes(findings: Findings, labels: Labels, beliefs: NDArray[Any]) -> None:
    """Turn the findings of a run on the consensus into findings on the votes."""
    votes = labels.votes
    assert votes is not None
    tally = votes.tally()
    consensus, runner_up = np.argsort(-beliefs, axis=1, kind="stable")[:, :2].T
    items = np.arange(len(beliefs))
    doubt = np.sort(beliefs, axis=1)[:, :-1].sum(1)
    findings.classes, findings.labels = labels.names, consensus
    findings.scores = np.log(doubt + 1e-12) - np.log1p(-doubt) + _RUN_WEIGHT * stats.zscore(findings.scores)
    findings.noise_rate = float(doubt.mean())
    findings.flagged = findings.ranking.argsort() < round(doubt.sum())
    findings.suggested = np.where(findings.flagged, runner_up, consensus)
    agreement = tally[items, consensus] / tally.sum(1)
    signals = {"doubt": doubt, "votes": np.bincount(votes.items), "agreement": agreement}
    findings.signals = findings.signals.assign(**signals)
    findings.votes, findings.annotators = votes, _annotators(votes, beliefs)
    findings.notes = [
        f"Each label is the consensus on an item, from {len(votes.items):,} votes by {len(votes.names):,} annotators. "
        f"They disagree on {np.sum(np.count_nonzero(tally, axis=1) > 1):,} items, and on "
        f"{np.sum(tally[items, consensus] < tally.max(1)):,} the consensus is not the commonest vote."
    ]
    table = findings.annotators
    if guessing := table.index[(table["labels"] >= _ENOUGH_VOTES) & (table["kappa"] < _NEAR_CHANCE)].tolist():
        findings.notes.append(f"These annotators hardly do better than by chance: {some(guessing)}.")


def _annotators(votes: Votes, beliefs: NDArray[Any]) -> pd.DataFrame:
    """The accuracy is the mean chance that a vote is right, drawn towards everyone's by two imagined votes."""
    right = beliefs[votes.items, votes.labels]
    each = {
        "labels": 1,
        "right": right,
        "agreement": beliefs.argmax(1)[votes.items] == votes.labels,
        "by chance": beliefs.mean(0)[votes.labels],
    }
    sums = pd.DataFrame(each).groupby(votes.annotators).sum().reindex(range(len(votes.names)))
    count = sums["labels"]
    hits = sums["right"] + 2 * right.mean()
    table = {
        "labels": count.fillna(0).astype(int),
        "accuracy": hits / (count + 2),
        "low": stats.beta.ppf(0.025, hits, count + 2 - hits + 1),
        "high": stats.beta.ppf(0.975, hits + 1, count + 2 - hits + 1e-9),
        "agreement": sums["agreement"] / count,
        "kappa": (sums["right"] - sums["by chance"]) / (count - sums["by chance"]),
    }
    return pd.DataFrame(table).set_axis(votes.names).rename_axis("annotator")
