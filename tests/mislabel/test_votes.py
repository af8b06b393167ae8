"""Several annotators' votes, on simulated annotators whose accuracy is known."""

import numpy as np
import pandas as pd
import pytest
import torch

from exgrad import ExgradError
from exgrad.mislabel import MislabelDetector
from exgrad.mislabel.labels import as_vote_table
from exgrad.mislabel.signals.consensus import class_beliefs
from exgrad.mislabel.signals.neighbours import nearest_neighbours
from exgrad.mislabel.votes import Votes
from tests.mislabel.problems import blobs

TRUTH = np.arange(300) % 3


def annotator(rng, accuracy, share=1.0):
    labels = np.where(rng.random(300) < accuracy, TRUTH, (TRUTH + rng.integers(1, 3, 300)) % 3)
    return np.where(rng.random(300) < share, labels, np.nan)


def beliefs(votes):
    """With features that say nothing."""
    features = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    return class_beliefs(votes, features, nearest_neighbours(features, 15, 0), None, 0)


def test_a_mixed_crowd_is_told_apart():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(300, 4)) + 2.5 * np.eye(3, 4)[TRUTH]
    votes = pd.DataFrame(
        {
            "careful": annotator(rng, 0.9, 0.5),
            "hasty": annotator(rng, 0.65),
            "random": annotator(rng, 1 / 3, 0.7),
            "stuck": np.where(rng.random(300) < 0.7, 0, np.nan),
            "brief": np.where(np.arange(300) < 3, TRUTH, np.nan),
            "absent": np.nan,
        }
    )
    detector = MislabelDetector(0, checkpoints=2).fit_votes(inputs, votes)
    wrong, table = detector.consensus_ != TRUTH, detector.annotators_
    assert wrong.mean() < 0.1 and np.mean(votes.mode(axis=1)[0] != TRUTH) > 0.3
    assert wrong[np.argsort(-detector.scores_)[:60]].sum() > 0.6 * wrong.sum()
    assert detector.noise_rate_ == pytest.approx(wrong.mean(), abs=0.04)
    assert table["labels"].tolist() == votes.count().tolist() and table.index.tolist() == list(votes)
    actual = votes.eq(TRUTH, axis=0).sum() / votes.count()
    np.testing.assert_allclose(table["accuracy"][:4], actual[:4], atol=0.06)
    assert table.loc["brief", "low"] < 0.5 < table.loc["brief", "accuracy"] < 0.9
    assert np.isnan(table.loc["absent", "accuracy"])
    assert any("by chance: 'random', 'stuck'." in note for note in detector.notes_)


def test_habits_count_without_help_from_the_features():
    rng = np.random.default_rng(0)
    columns = [*(annotator(rng, 0.7) for _ in range(3)), (annotator(rng, 0.98) + 1) % 3]
    assert np.mean(beliefs(as_vote_table(np.column_stack(columns)).votes).argmax(1) == TRUTH) > 0.94


def test_a_single_vote_stands_against_features_that_say_nothing():
    votes = Votes(np.arange(300), np.arange(300) % 7, TRUTH, pd.RangeIndex(7))
    assert np.mean(beliefs(votes).argmax(1) == TRUTH) > 0.99


def test_weak_features_do_not_overrule_the_single_votes_of_good_annotators():
    rng = np.random.default_rng(0)
    features = torch.from_numpy(rng.normal(size=(300, 6)) + 0.9 * np.eye(3, 6)[TRUTH]).float()
    votes = Votes(
        np.arange(300), rng.integers(60, size=300), annotator(rng, 0.95).astype(int), pd.RangeIndex(60)
    )
    found = class_beliefs(votes, features, nearest_neighbours(features, 15, 0), None, 0)
    assert np.mean(found.argmax(1) == TRUTH) >= np.mean(votes.labels == TRUTH) - 0.01


def test_a_consensus_of_one_class_still_ranks_the_items():
    votes = np.zeros((40, 5), int)
    votes[[3, 17], [0, 1]] = 1
    detector = MislabelDetector(0, checkpoints=2).fit_votes(
        np.random.default_rng(0).normal(size=(40, 3)), votes
    )
    assert not detector.consensus_.any() and detector.classes_.tolist() == [0, 1]
    assert set(np.argsort(-detector.scores_)[:2]) == {3, 17}


def test_repeating_a_vote_gives_no_more_say():
    votes = Votes(np.zeros(4, int), np.array([0, 0, 0, 1]), np.array([0, 0, 0, 1]), pd.RangeIndex(2))
    np.testing.assert_allclose(votes.tally(), [[1, 1]])


def test_a_class_that_never_wins_stays_a_class_and_a_later_fit_forgets_the_votes():
    inputs, _, truth = blobs(30, wrong=[])
    names = np.array(["b", "c", "d"], object)[truth]
    votes = [[name, name, name, "a" if row == 4 else None] for row, name in enumerate(names)]
    detector = MislabelDetector(0, checkpoints=2).fit_votes(inputs, votes, probabilities=np.eye(4)[truth + 1])
    assert detector.classes_.tolist() == [*"abcd"] and (detector.consensus_ == names).all()
    assert not hasattr(detector.fit(inputs, names), "consensus_")


@pytest.mark.parametrize(
    ("votes", "task", "message"),
    [
        ([[0, 1]] * 11 + [[None, None]], "classification", "Row 11 of votes has no vote"),
        ([[0, 1]] * 11, "classification", "X has 12 rows"),
        (np.zeros((12, 2, 2)), "classification", "no table"),
        ([[0, 1]] * 12, "regression", "only if they are classes"),
    ],
)
def test_bad_votes_are_named(votes, task, message):
    with pytest.raises(ExgradError, match=message):
        MislabelDetector(task=task).fit_votes(np.eye(12), votes)


def test_a_rare_class_does_not_come_to_stand_for_the_hard_items():
    rng = np.random.default_rng(0)
    truth = rng.choice(3, 600, p=[0.96, 0.03, 0.01])
    accuracy = np.where(rng.random(600) < 0.25, 0.6, 0.98)[:, None]
    strays = (truth[:, None] + rng.integers(1, 3, (600, 9))) % 3
    votes = np.where(rng.random((600, 9)) < accuracy, truth[:, None], strays)
    majority = (votes[..., None] == np.arange(3)).sum(1).argmax(1)
    consensus = MislabelDetector().fit_votes(rng.normal(size=(600, 2)), votes).consensus_
    assert np.mean(consensus == truth) >= np.mean(majority == truth)
