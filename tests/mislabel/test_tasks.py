"""Regression, label sets, tokens and any loss."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from exgrad import ExgradError
from exgrad.mislabel import MislabelDetector, Tracker
from exgrad.mislabel.label_sets import join_labels, split_labels
from exgrad.mislabel.labels import as_labels
from tests.mislabel.problems import WRONG, blobs

INPUTS = torch.from_numpy(np.random.default_rng(0).normal(size=(150, 3)))
VALUES = 2 * INPUTS[:, 0] - INPUTS[:, 1] + torch.from_numpy(np.random.default_rng(1).normal(0, 0.1, 150))
SPOILED = VALUES.index_add(0, torch.tensor(WRONG), torch.tensor([3.0, -4, 5]).double())


def label_sets():
    inputs, _, truth = blobs(150)
    marks = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 1]], bool)[truth]
    given = marks.copy()
    given[WRONG, [1, 2, 0]] ^= True
    return inputs, given, marks


def followed(model, inputs, targets, objective, checkpoints=4, **options):
    tracker, optimizer = (
        Tracker(model, (inputs, targets), **options),
        torch.optim.Adam(model.parameters(), 0.1),
    )
    for _ in range(checkpoints):
        for _ in range(40):
            optimizer.zero_grad()
            objective(model(inputs), targets).backward()
            optimizer.step()
        tracker.record()
    return tracker


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_tracked_regression_flags_the_far_values_and_suggests_near_ones(tmp_path):
    model = nn.Linear(3, 1).double()
    tracker = followed(model, INPUTS, SPOILED, lambda out, y: F.l1_loss(out[:, 0], y), task="regression")
    assert np.flatnonzero(tracker.flagged()).tolist() == WRONG
    np.testing.assert_allclose(tracker.suggested_labels(), VALUES, atol=0.4)
    tracker.write_report(tmp_path)
    scores = pd.read_csv(tmp_path / "scores.csv").set_index("row").sort_index()
    np.testing.assert_allclose(scores["label"], SPOILED, rtol=1e-12)


def test_a_regressions_gradients_are_those_of_the_squared_error():
    model, targets = nn.Linear(3, 2).double(), torch.stack([SPOILED, VALUES], 1)
    tracker = Tracker(model, (INPUTS, targets), task="regression")
    tracker.record()
    residuals = (model(INPUTS) - targets).detach()
    expected = residuals.norm(dim=1) * (INPUTS.square().sum(1) + 1).sqrt()
    np.testing.assert_allclose(tracker.signals()["gradient_norm"], expected)
    assert tracker.suggested_labels().shape == (150, 2)


def test_tracked_label_sets_are_mended():
    inputs, given, marks = map(torch.from_numpy, label_sets())
    objective = F.binary_cross_entropy_with_logits
    tracker = followed(nn.Linear(4, 3).double(), inputs / 4, given.double(), objective, task="multilabel")
    assert np.flatnonzero(tracker.flagged()).tolist() == WRONG
    np.testing.assert_array_equal(tracker.suggested_labels(), marks)


def test_any_loss_needs_no_labels(tmp_path):
    class Autoencoder(nn.Sequential):
        def forward(self, inputs):
            return {"errors": super().forward(inputs) - inputs}

    inputs = INPUTS[:, :1] * torch.ones(3) + 0.05 * INPUTS
    inputs[WRONG, 1] += 2
    model = Autoencoder(nn.Linear(3, 1), nn.Linear(1, 3)).double()

    def loss(outputs, _):
        return outputs["errors"].square().sum(1)

    tracker = followed(model, inputs, inputs, lambda *both: loss(*both).sqrt().mean(), task="loss", loss=loss)
    assert sorted(tracker.scores().argsort()[-3:]) == WRONG and tracker.flagged()[WRONG].all()
    assert "aum" not in tracker.signals() and np.isfinite(tracker.signals().to_numpy()).all()
    assert tracker.write_report(tmp_path).exists()
    with pytest.raises(ExgradError, match="no labels to suggest"):
        tracker.suggested_labels()


def next_token(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)


@pytest.mark.parametrize("shifted", [False, True], ids=["tagging", "language model"])
def test_the_wrong_token_is_found_in_batches_of_any_length(shifted, tmp_path):
    sequences = [(row + torch.arange(4 + row // 20)) % 7 + 1 for row in range(90)]
    pairs = [(tokens, tokens.clone()) for tokens in sequences]
    for row in WRONG:
        pairs[row][1][2] = 0
    pairs[5][1][:] = -100

    def collate(batch):
        tokens, labels = zip(*batch, strict=True)
        pad = nn.utils.rnn.pad_sequence
        return pad(list(tokens), True), pad(list(labels), True, -100)

    model = nn.Embedding(8, 8, padding_idx=0).double()  # each token's row is its logits
    predicted = torch.arange(8) % 7 + 1 if shifted else torch.arange(8)
    model.weight.data = 5 * torch.eye(8)[predicted].double() + 0.1 * torch.rand(8, 8)
    options = {"task": "tokens", "loss": next_token if shifted else None}
    first = Tracker(model, DataLoader(pairs, 20, collate_fn=collate), **options)
    first.record()
    tracker = Tracker(model, DataLoader(pairs, 20, collate_fn=collate), **options)
    tracker.load_state_dict(first.state_dict())
    tracker.record()
    assert np.flatnonzero(tracker.flagged()).tolist() == WRONG
    assert tracker.signals()["position"][WRONG].tolist() == [2 - shifted] * 3
    assert tracker.suggested_labels()[WRONG].tolist() == [sequences[row][2] for row in WRONG]
    tracker.write_report(tmp_path)
    assert pd.read_csv(tmp_path / "scores.csv")["label"][:3].tolist() == [0, 0, 0]
    with pytest.raises(ExgradError, match="task=tokens"):
        Tracker(model, DataLoader(pairs, 20, collate_fn=collate)).load_state_dict(tracker.state_dict())


@pytest.mark.parametrize(
    ("task", "targets", "message"),
    [
        ("ranking", VALUES, "unknown.*'regression'"),
        ("regression", VALUES, "one target per output"),
        ("multilabel", INPUTS, "not all 0 or 1"),
        ("tokens", VALUES, r"\(N, positions, classes\)"),
    ],
)
def test_targets_that_do_not_fit_the_task_are_named(task, targets, message):
    with pytest.raises(ExgradError, match=message):
        Tracker(nn.Linear(3, 3).double(), (INPUTS, targets), task=task).record()


def test_the_detector_judges_values_in_their_own_units(tmp_path):
    prices = (1e6 + 1000 * SPOILED.numpy()).round()
    detector = MislabelDetector(0, task="regression", checkpoints=3).fit(INPUTS, prices)
    assert sorted(detector.scores_.argsort()[-3:]) == WRONG and detector.flagged_[WRONG].all()
    assert detector.flagged_.sum() <= 5 and detector.held_out_r2_ > 0.7
    np.testing.assert_allclose(detector.suggested_labels_[WRONG], 1e6 + 1000 * VALUES[WRONG], atol=700)
    assert (detector.suggested_labels_ % 1 == 0).all()
    detector.write_report(tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["task"] == "regression"


def test_an_error_among_small_values_outranks_the_scatter_of_large_ones():
    rng = np.random.default_rng(0)
    size = rng.uniform(0, 3, 600)
    prices = np.exp(size + rng.normal(0, 0.1, 600))
    wrong = np.flatnonzero(size < 0.5)[:5]
    prices[wrong] += 2
    detector = MislabelDetector(0, task="regression", checkpoints=3).fit(size[:, None], prices)
    assert set(detector.scores_.argsort()[-5:]) == set(wrong)


def test_the_detector_mends_label_sets():
    inputs, given, marks = label_sets()
    detector = MislabelDetector(0, task="multilabel", checkpoints=3).fit(inputs, given)
    assert sorted(detector.scores_.argsort()[-3:]) == WRONG and detector.flagged_.any()
    assert set(np.flatnonzero(detector.flagged_)) <= set(WRONG)
    np.testing.assert_array_equal(detector.suggested_labels_, marks)


def test_label_sets_come_in_many_forms():
    _, marks, _ = label_sets()
    lists = [[name for name, there in zip("abc", row, strict=True) if there] for row in marks]
    frame = pd.DataFrame(marks.astype(int), columns=list("abc"))
    for form in (lists, list(map(set, lists)), pd.Series(lists), [" | ".join(row) for row in lists], frame):
        labels = as_labels(form, "multilabel")
        assert labels.names == list("abc") and (labels.values == marks).all()


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        *(
            (cell, ["cat", "dog"])
            for cell in ("cat;dog", "cat | dog", "cat, dog,", "[cat, dog]", "['cat' 'dog']")
        ),
        ('["a, b", "it\'s \\u00e9"]', ["a, b", "it's é"]),
        ("[1 20]", ["1", "20"]),
        ("[]", []),
        ("(other)", ["(other)"]),
    ],
)
def test_a_cell_lists_its_labels(cell, names):
    assert split_labels(cell) == names == split_labels(join_labels(names))
