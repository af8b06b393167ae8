"""What each column of a table is taken for: text, a category, bookkeeping, or the label in disguise."""

import numpy as np
import pandas as pd
import pytest

from exgrad.mislabel.features.bookkeeping import bookkeeping
from exgrad.mislabel.features.columns import text_columns
from exgrad.mislabel.features.examples import as_examples
from exgrad.mislabel.labels import as_labels

RNG = np.random.default_rng(0)
A, B, C = RNG.uniform(1, 9, (3, 300)).round(2)
CLASS = RNG.integers(3, size=300)
PHRASES = [f"{verb} {noun}" for verb in ("pay", "track", "reset", "cancel", "find") for noun in "uvwxyz"]


@pytest.mark.parametrize(
    ("name", "values", "is_text"),
    [
        ("request", PHRASES, True),
        ("text", PHRASES[:6], True),
        ("query", [f"注文{number}" for number in range(30)], True),
        ("country", [f"Land{number}" + " Republic" * (number < 5) for number in range(30)], False),
        ("opinion", ["I agree with this", "I do not agree with this", "I am not sure"], False),
    ],
)
def test_texts_are_text_however_often_they_repeat(name, values, is_text):
    table = pd.DataFrame({name: np.resize(values, 300), "x": A})
    assert text_columns(table) == [name] * is_text


@pytest.mark.parametrize(
    ("own", "others"),
    [
        (["annotator", "annotation_id", "created_at", "updated_at", "lead_time", "id"], ["text", "price"]),
        (["HITId", "WorkerId", "SubmitTime", "WorkTimeInSeconds", "LifetimeApprovalRate"], ["Input.text"]),
        (["_input_hash", "_annotator_id", "_timestamp", "answer", "meta.score"], ["text"]),
        (["rater", "timestamp", "task_id"], ["answer", "delivery_time"]),
        ([], ["lead_time", "hotel", "duration", "user", "date"]),
    ],
)
def test_a_tools_columns_are_known_by_their_company(own, others):
    assert bookkeeping([*own, *others]) == own


def test_the_rest_of_a_one_hot_group_is_left_out():
    table = pd.DataFrame({"x": A, "is_b": CLASS == 1, "is_c": 1 * (CLASS == 2), "big": B > 5})
    assert as_examples(table, 1 * (CLASS == 0)).notes == ["Left out as copies of the label: 'is_b', 'is_c'."]


@pytest.mark.parametrize(
    ("first", "second", "label", "task", "leaks"),
    [
        (A, B, A + 2 * B, "regression", True),
        (A, B, (A * B).round(2), "regression", True),
        (CLASS, np.where(B > 5, "x", "y"), (CLASS + (B > 5)) % 2, "classification", True),
        (CLASS == 1, CLASS == 2, 1 * (CLASS == 0), "classification", True),
        (A, B, A + 2 * B + RNG.normal(0, 0.3, 300), "regression", False),
        (A, B, 1 * (A + B > 10), "classification", False),
    ],
)
def test_columns_that_give_the_label_away_together_are_named(first, second, label, task, leaks):
    label = np.concatenate([label[label != label[0]][:3], label[3:]])  # a few are wrong
    notes = as_examples(pd.DataFrame({"a": first, "c": C, "b": second}), as_labels(label, task)).notes
    assert ["--ignore 'a,b'" in note for note in notes] == [True] * leaks
