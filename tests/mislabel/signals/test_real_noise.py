"""Errors that are made consistently, unequal classes, and the user's own predictions."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

from exgrad import ExgradError
from exgrad.mislabel import MislabelDetector, Tracker
from exgrad.mislabel.labels import as_labels
from exgrad.mislabel.signals.held_out import influence
from exgrad.mislabel.training.targets import Targets
from tests.mislabel.problems import blobs, sentences


def test_influence_is_the_prediction_of_a_fit_without_the_row():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(30, 6)) * np.arange(1, 7), rng.normal(size=(30, 2))
    variances, directions = np.linalg.eigh(features.T @ features / 30)
    damping = 30 * directions @ np.diag(1 + variances[-3] ** 2 / variances) @ directions.T
    expected = []
    for row in range(30):
        others, centred = np.delete(features, row, 0), np.delete(targets - targets.mean(0), row, 0)
        expected.append(features[row] @ np.linalg.solve(others.T @ others + damping, others.T @ centred))
    np.testing.assert_allclose(influence(torch.from_numpy(features), torch.from_numpy(targets), 2), expected)


def test_the_errors_of_a_rule_rank_first_although_the_model_learns_it():
    texts, truth = sentences(300)
    wrong = (truth == 0) & (np.arange(300) % 3 == 0)
    texts = [text + " transfer" * bool(hit) for text, hit in zip(texts, wrong, strict=True)]
    detector = MislabelDetector(0).fit(texts, truth ^ wrong)
    assert average_precision_score(wrong, detector.scores_) > 0.95
    assert detector.noise_rate_ < 0.01 and "lower bound" in " ".join(detector.notes_)


def test_where_classes_are_not_linear_the_neighbours_outweigh_the_linear_model():
    inputs = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    truth, wrong = inputs.prod(1) > 0, np.arange(300) < 30
    detector = MislabelDetector(0, checkpoints=3).fit(inputs, truth ^ wrong)
    unflagged = detector.signals_.assign(score=detector.scores_)[~detector.flagged_].corr("spearman")["score"]
    assert unflagged["neighbour_vote"] > unflagged["held_out_odds"]
    assert average_precision_score(wrong, detector.scores_) > 0.7


def test_a_small_class_that_overlaps_a_large_one_is_mostly_left_alone():
    rng = np.random.default_rng(0)
    labels = rng.random(1200) < 0.1
    detector = MislabelDetector(0).fit(rng.normal(size=(1200, 2)) + 1.2 * labels[:, None], labels)
    assert detector.flagged_[labels].mean() < 0.25


def scripted(inputs, labels, *predictions):
    """A tracker whose model predicts these classes, one set at each checkpoint."""
    model = nn.Linear(len(labels), 2, bias=False).double()
    tracker = Tracker(model, (torch.eye(len(labels)).double(), labels), features=inputs)
    for predicted in predictions:
        model.load_state_dict({"weight": 3 * torch.eye(2)[:, predicted]})
        tracker.record()
    return tracker


def test_learning_a_small_class_is_not_taken_for_memorising():
    rng = np.random.default_rng(0)
    truth = (np.arange(400) % 5 == 0).astype(int)
    labels = np.r_[1 - truth[:12], truth[12:]]
    inputs = rng.normal(size=(400, 5)) + 0.4 * truth[:, None]  # most neighbours are of the large class
    tracker = scripted(inputs, labels, 0 * truth, truth, truth, truth)
    assert sorted(tracker.scores().argsort()[-12:]) == list(range(12))


@pytest.mark.parametrize("wrong", [[], range(0, 120, 7)], ids=["clean", "noisy"])
def test_a_model_that_has_memorised_the_labels_gives_no_rate(wrong, tmp_path):
    inputs, labels, _ = blobs(classes=2, wrong=wrong)
    scripted(inputs, labels, labels, labels).write_report(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["estimated_noise_rate"] == (None if wrong else 0)
    assert ("memorised" in " ".join(summary["notes"])) == bool(wrong)


def test_a_tracker_that_has_memorised_warns_with_its_flags_and_an_audit_finds_the_rate():
    inputs, labels, truth = blobs(classes=2, wrong=range(0, 120, 7))
    tracker = scripted(inputs, labels, labels, labels)
    with pytest.warns(UserWarning, match="memorised"):
        tracker.flagged()
    rows = tracker.audit_rows(80)
    rate = tracker.audited_rate(rows, (labels != truth)[rows])
    assert len(rows) == 80 and 0.05 < rate.low < 18 / 120 < rate.high < 0.25


def test_good_predictions_find_what_the_features_cannot_and_random_ones_do_no_harm():
    inputs, labels, truth = blobs(150, wrong=range(0, 150, 10))
    rng, wrong = np.random.default_rng(0), labels != truth
    detector = MislabelDetector(0, checkpoints=3)
    detector.fit(rng.normal(size=(150, 4)), labels, probabilities=0.05 + 0.85 * np.eye(3)[truth])
    assert (detector.flagged_ == wrong).all() and (detector.suggested_labels_ == truth).all()
    detector.fit(inputs, labels, probabilities=rng.dirichlet(np.ones(3), 150))
    assert average_precision_score(wrong, detector.scores_) > 0.99


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_good_predictions_count_in_the_other_tasks(task):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=150) if task == "regression" else rng.random((150, 3)) < 0.4
    given = truth.copy()
    given[:5] = truth[:5] + 2 if task == "regression" else ~truth[:5]
    theirs = truth + rng.normal(0, 0.1, 150) if task == "regression" else 0.05 + 0.9 * truth
    detector = MislabelDetector(0, task=task, checkpoints=2)
    detector.fit(rng.normal(size=(150, 4)), given, probabilities=theirs)
    assert sorted(detector.scores_.argsort()[-5:]) == list(range(5))


def test_probabilities_are_matched_to_the_classes():
    targets, cat = Targets.of(as_labels(["dog", "cat"] * 5), None, 0), np.linspace(0.1, 0.9, 10)
    for form in (np.c_[cat, 1 - cat], 1 - cat, pd.DataFrame({"id": range(10), "dog": 1 - cat, "cat": cat})):
        np.testing.assert_allclose(targets.read_predictions(form).exp()[:, 0], cat)
    for form, message in [
        (cat[:5], "10 rows.*'cat', 'dog'"),
        (np.c_[cat, cat], "softmax"),
        (["x"] * 10, "numbers"),
    ]:
        with pytest.raises(ExgradError, match=message):
            targets.read_predictions(form)
