"""Regression on labels that are not a bell curve. The network is replaced by a guess, as it takes the longest."""

import numpy as np
import pytest
import torch

from exgrad.mislabel import MislabelDetector
from exgrad.mislabel.labels import as_labels
from exgrad.mislabel.signals import held_out
from exgrad.mislabel.signals.values import Grain, judge_values
from exgrad.mislabel.training.shapes import Shape, choose_shape
from exgrad.mislabel.training.targets import Targets

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(400, 3))
SIGNAL = INPUTS @ [0.8, -0.5, 0.3]
PRICES = np.exp(8 + SIGNAL + 0.2 * RNG.normal(size=400)).round()
CLEAN = {
    "counts": RNG.poisson(np.exp(SIGNAL - 0.5)),
    "mostly zero": PRICES * (RNG.random(400) < 0.3),
    "heavy tails": 3 * SIGNAL + RNG.standard_cauchy(400),
}


def judged(labels, monkeypatch):
    monkeypatch.setattr(held_out, "_boosted_values", lambda x, y, _, seed: held_out.forest_values(x, y, seed))
    features = torch.from_numpy(INPUTS).float()
    targets = Targets.of(as_labels(labels, "regression"), features, 0)
    values = targets.values[:, 0].double().numpy()
    guess = held_out.values(features, values.clip(-3, 3), None, 0)[0].mean(1)
    return judge_values(features, np.column_stack([values, guess]), targets.grain, 0)


@pytest.mark.parametrize("kind", CLEAN)
def test_clean_labels_of_any_shape_are_hardly_flagged(kind, monkeypatch):
    assert judged(CLEAN[kind], monkeypatch).wrong < 0.02 * 400


def test_rare_counts_are_no_strays_although_the_network_always_says_zero():
    counts = np.random.default_rng(5).permutation(np.repeat([0, 1, 2, 3], [276, 100, 20, 4]))
    steps = Shape(0, 1).steps(counts)
    columns = np.column_stack([np.log1p(counts), np.zeros(400)])
    assert judge_values(torch.from_numpy(INPUTS).float(), columns, Grain(steps, counts < 0), 0).wrong < 8


def test_among_zeros_both_slips_and_misplaced_zeros_are_found(monkeypatch):
    labels = PRICES * (INPUTS[:, 0] > 0)
    rows = np.argsort(-INPUTS[:, 0])[20:60:10]
    labels[rows] *= [10, 0.1, 0.1, 0]
    found = judged(labels, monkeypatch)
    assert set(rows) <= set(np.argsort(-found.scores)[: found.wrong]) and found.wrong < 8


def test_many_slips_among_few_amounts_are_all_found(monkeypatch):
    labels = PRICES * (INPUTS[:, 0] > 0.4)
    rows = np.flatnonzero(labels)[::12]
    labels[rows] *= np.resize([10, 0.1], len(rows))
    found = judged(labels, monkeypatch)
    assert set(rows) <= set(np.argsort(-found.scores)[: found.wrong]) and found.wrong <= len(rows) + 2


@pytest.mark.parametrize("spread", [0.3, 0.5, 1])
def test_slips_cannot_choose_a_scale_that_hides_them(spread):
    labels = (1000 * PRICES**spread).round()
    labels[:16] *= np.resize([10, 0.1], 16)
    shape = choose_shape(labels, torch.from_numpy(INPUTS).float(), 0)
    assert np.corrcoef(shape.bend(labels), np.log(labels))[0, 1] > 0.99999


def test_slipped_decimal_points_are_found_at_any_price():
    labels, slipped = PRICES.copy(), np.argsort(PRICES)[10::38]
    labels[slipped] *= np.resize([10, 0.1], len(slipped))
    detector = MislabelDetector(0, task="regression", checkpoints=2).fit(INPUTS, labels)
    assert set(np.flatnonzero(detector.flagged_)) == set(slipped)
    assert np.abs(np.log(detector.suggested_labels_[slipped] / PRICES[slipped])).max() < 0.8


@pytest.mark.parametrize("shape", [Shape(), Shape(0.5, 3), Shape(0, 0.01)])
def test_a_shape_can_be_undone(shape):
    np.testing.assert_allclose(shape.unbend(shape.bend(CLEAN["heavy tails"])), CLEAN["heavy tails"])
