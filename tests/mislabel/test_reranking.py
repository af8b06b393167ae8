"""`next_rows`: what a few verdicts teach the ranking."""

import numpy as np
import pytest
import torch
from torch import nn

from exgrad.errors import ExgradError
from exgrad.mislabel import Tracker
from exgrad.mislabel.reranking import odds_model
from tests.mislabel import problems


@pytest.fixture(scope="module")
def lopsided():
    return problems.lopsided()


def test_without_a_verdict_the_scores_decide(lopsided):
    detector, _ = lopsided
    ranking = np.argsort(-detector.scores_, kind="stable")
    assert detector.next_rows([], []).tolist() == ranking[:20].tolist()
    assert detector.next_rows([], [], size=10**6).tolist() == ranking.tolist()


def test_verdicts_find_errors_that_go_in_one_direction(lopsided):
    detector, wrong = lopsided
    audit, rows = detector.audit_rows(), []
    while len(rows) < 120:
        rows += detector.next_rows(rows, wrong[rows], size=10).tolist()
    assert len(set(rows)) == 120
    assert wrong[rows].mean() > wrong[np.argsort(-detector.scores_)[:120]].mean() + 0.05
    assert detector.audit_rows().tolist() == audit.tolist()
    assert detector.next_rows(np.arange(600), wrong).tolist() == []


def test_the_order_is_that_of_the_posterior_mode(lopsided):
    detector, wrong = lopsided
    prior, features = odds_model(detector._findings)
    rows, features = np.arange(0, 600, 9), features.toarray()
    known, weights = features[rows], np.zeros(features.shape[1])
    for _ in range(20):  # Newton's method, on dense matrices
        chance = 1 / (1 + np.exp(-prior[rows] - known @ weights))
        hessian = known.T * (chance * (1 - chance)) @ known + np.eye(len(weights))
        weights -= np.linalg.solve(hessian, known.T @ (chance - wrong[rows]) + weights)
    expected = [row for row in np.argsort(-prior - features @ weights) if row not in rows]
    assert detector.next_rows(rows, wrong[rows]).tolist() == expected[:20]


@pytest.mark.parametrize(
    ("rows", "wrong", "size", "message"),
    [
        ([600], [True], 1, "from 0 to 599"),
        ([True, False], [1, 0], 1, "from 0 to 599"),
        ([1, 1], [1, 0], 1, "twice"),
        ([1, 2], [True], 1, "for each of the 2 rows"),
        ([1], [0.5], 1, "True or False"),
        ([1], [True], 0, "size"),
    ],
)
def test_verdicts_that_make_no_sense_are_refused(rows, wrong, size, message, lopsided):
    with pytest.raises(ExgradError, match=message):
        lopsided[0].next_rows(rows, wrong, size)


@pytest.mark.parametrize("task", ["regression", "multilabel", "tokens", "loss"])
def test_a_tracker_learns_in_every_task(task):
    torch.manual_seed(0)
    model, data = nn.Linear(3, 3), (torch.randn(40, 3), torch.randint(2, (40, 3)).float())
    if task == "tokens":
        model, data = nn.Embedding(9, 9), tuple(torch.randint(9, (2, 40, 5)))
    loss = (lambda outputs, targets: (outputs - targets).square().sum(1)) if task == "loss" else None
    tracker = Tracker(model, data, task=task, loss=loss)
    tracker.record()
    first = tracker.next_rows([], [], 10)
    assert first.tolist() == np.argsort(-tracker.scores(), kind="stable")[:10].tolist()
    after = [tracker.next_rows(first, np.arange(10) % 2 == odd, 30).tolist() for odd in (0, 1)]
    assert after[0] != after[1] and sorted([*first, *after[0]]) == list(range(40))
