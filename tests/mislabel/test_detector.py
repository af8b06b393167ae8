import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from exgrad import ExgradError
from exgrad.mislabel import MislabelDetector, Tracker
from exgrad.mislabel.features.examples import Pictures, Table, as_examples
from tests.mislabel.problems import WRONG, blobs, sentences, stripes


def fit(inputs, labels, **options):
    return MislabelDetector(0, checkpoints=3, **options).fit(inputs, labels)


def test_flags_on_noisy_digits_have_precision_and_recall():
    inputs, truth = load_digits(return_X_y=True)
    rng, labels = np.random.default_rng(5), truth.copy()
    wrong = rng.choice(len(truth), 180, replace=False)
    labels[wrong] = (truth[wrong] + rng.integers(1, 10, 180)) % 10
    detector = MislabelDetector(0).fit(inputs, labels)
    found = detector.flagged_[wrong].sum()
    assert found / detector.flagged_.sum() >= 0.85 and found / 180 >= 0.85
    assert (detector.suggested_labels_[wrong] == truth[wrong]).mean() > 0.9
    assert 0.8 < detector.held_out_accuracy_ < 0.95  # against labels of which a tenth are wrong


def test_clean_digits_get_few_flags():
    assert MislabelDetector(0).fit(*load_digits(return_X_y=True)).flagged_.mean() < 0.02


def test_a_seed_fixes_the_result_and_global_generators_are_left_alone():
    inputs, labels, _ = blobs()
    original, torch_state, numpy_state = inputs.copy(), torch.get_rng_state(), np.random.get_state()[1].copy()
    first = fit(inputs, labels)
    assert torch.equal(torch.get_rng_state(), torch_state) and (np.random.get_state()[1] == numpy_state).all()
    np.testing.assert_array_equal(inputs, original)
    with torch.inference_mode():
        np.testing.assert_array_equal(clone(first).fit(inputs, labels).scores_, first.scores_)
    assert not np.allclose(clone(first).set_params(random_state=1).fit(inputs, labels).scores_, first.scores_)


def test_it_is_a_scikit_learn_estimator(tmp_path):
    inputs, labels, truth = blobs()
    names = np.array(["007", "NA", "None"])
    with pytest.raises(NotFittedError):
        MislabelDetector().write_report(tmp_path)
    pipeline = make_pipeline(StandardScaler(), MislabelDetector(0, checkpoints=3)).fit(inputs, names[labels])
    detector = pickle.loads(pickle.dumps(pipeline[-1]))
    assert detector.n_features_in_ == 4
    np.testing.assert_array_equal(detector.suggested_labels_, names[truth])
    assert detector.write_report(tmp_path).exists()


def test_it_passes_scikit_learns_checks(monkeypatch):
    monkeypatch.setattr("exgrad.mislabel.training.pilot.MAX_EPOCHS", 1)  # they fit a hundred times
    results = check_estimator(MislabelDetector(checkpoints=2), on_fail=None, on_skip=None)
    assert {
        result["check_name"]: result["exception"] for result in results if result["status"] == "failed"
    } == {}


def mixed_table():
    rng, truth = np.random.default_rng(0), np.arange(120) % 3
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(120) < 0.1, np.nan, np.exp(3 * truth + rng.normal(0, 0.5, 120))),
            "colour": pd.Categorical(
                np.array([["red", "pink"], ["blue", "teal"], ["lime", None]])[truth, rng.integers(0, 2, 120)]
            ),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, 120), "D"),
            "ok": pd.array(rng.choice([True, False, None], 120), "boolean"),
            "vector": list(rng.normal(size=(120, 2))),
            "empty": None,
            "constant": 1.5,
        }
    )
    return table.set_axis(rng.permutation(120) + 500), truth


KINDS = {
    "table": mixed_table,
    "texts": sentences,
    "text without spaces": lambda: ([text.replace(" ", "") for text in sentences()[0]], sentences()[1]),
    "pictures": stripes,
    "colour pictures": lambda: (
        torch.from_numpy(stripes()[0])[:, None].repeat(1, 3, 1, 1) / 255,
        stripes()[1],
    ),
    "sparse": lambda: (sparse.csr_array(blobs()[0]), blobs()[2]),
    "huge numbers": lambda: (blobs()[0] * 1e200, blobs()[2]),
    "wide": lambda: (np.tile(blobs()[0], 140)[:, :555], blobs()[2]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_works_without_set_up(kind):
    inputs, truth = KINDS[kind]()
    labels = truth.copy()
    labels[[3, 40]] = (labels[[3, 40]] + 1) % (truth.max() + 1)
    detector = fit(inputs, labels)
    assert sorted(detector.scores_.argsort()[-2:]) == [3, 40]
    assert np.isfinite(detector.signals_.to_numpy()).all()


def test_identifiers_and_copies_of_the_label_are_left_out_with_a_note():
    inputs, labels, _ = blobs()
    rng, table = np.random.default_rng(0), pd.DataFrame(inputs).assign(paid=np.arange(120) ** 2 % 1009)
    extras = {
        "n": np.arange(120) + 1,
        "userId": rng.permutation(10**5)[:120],
        "file": [f"img_{n}.png" for n in rng.permutation(120)],
        "name": np.array(["a", "b", "c"])[labels],
    }
    examples = as_examples(table.assign(**extras), labels)
    assert examples.notes == [
        "Left out as identifiers: 'n', 'userId', 'file'.",
        "Left out as copies of the label: 'name'.",
    ]
    assert torch.equal(examples.features(None, 0), as_examples(table, labels).features(None, 0))


def test_flat_rows_are_pictures_only_if_they_look_like_it():
    pixels, labels = load_digits(return_X_y=True)
    noise = np.random.default_rng(0).normal(size=pixels.shape)
    assert isinstance(as_examples(pd.DataFrame(pixels), labels), Pictures)
    assert isinstance(as_examples(noise, labels), Table)
    assert isinstance(as_examples(noise.cumsum(1), labels), Table)


def test_features_that_say_nothing_come_with_a_warning():
    rng = np.random.default_rng(0)
    detector = fit(rng.normal(size=(200, 3)), rng.integers(0, 3, 200))
    assert "does not clearly beat" in detector.notes_[0] and not detector.flagged_.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, y * 0), "only one class"),
        (lambda x, y: (x, x[:, 0]), "continuous"),
        (lambda x, y: (x, np.arange(120)), "continuous"),
        (lambda x, y: (x, [f"name {n}" for n in range(120)]), "too few rows per class"),
        (lambda x, y: (x, np.where(y == 1, np.nan, y)), "no label in row 1"),
        (lambda x, y: (x, np.eye(3)[y]), "one label per row"),
        (lambda x, y: (x[:5], y[:5]), "Only 5 rows"),
        (lambda x, y: (x[:50], y), "50 rows but y has 120"),
        (lambda x, y: (x * 0, y), "All rows look the same"),
        (lambda x, y: (pd.DataFrame({"id": range(120)}), y), "No column is left.*identifiers"),
        (lambda x, y: ([[0.0] * (1 + n % 2) for n in range(120)], y), "different shapes"),
        (lambda x, y: (np.full((120, 9, 9), np.nan), y), "NaN"),
        (lambda x, y: (x, np.arange(300_000) % 1000), "size limit"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ExgradError, match=message):
        fit(*change(*blobs()[:2]))


def test_an_interrupted_fit_continues_to_the_same_result(tmp_path, monkeypatch):
    inputs, labels, _ = blobs()
    expected = MislabelDetector(0, checkpoints=5).fit(inputs, labels)
    detector, record, calls = clone(expected).set_params(state_file=tmp_path / "run.npz"), Tracker.record, []

    def interrupted(self, lr):
        calls.append(lr)
        if len(calls) == 4:
            raise KeyboardInterrupt
        record(self, lr)

    monkeypatch.setattr(Tracker, "record", interrupted)
    with pytest.raises(KeyboardInterrupt):
        detector.fit(inputs, labels)
    detector.fit(inputs, labels)
    assert len(calls) == 4 + 2
    pd.testing.assert_frame_equal(detector.signals_, expected.signals_, check_exact=True)
    assert np.flatnonzero(detector.flagged_).tolist() == WRONG

    detector.fit(inputs[::-1], labels[::-1])  # the saved run is of other data
    assert len(calls) == 6 + 5
