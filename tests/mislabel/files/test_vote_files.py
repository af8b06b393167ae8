"""Files with a row per vote or a column per annotator: reading them, noticing them, and correcting them."""

import json

import numpy as np
import pandas as pd
import pytest

from exgrad import ExgradError
from exgrad.mislabel.corrections.apply import write_corrected_copy
from exgrad.mislabel.files import LabelledData
from exgrad.mislabel.files.data_file import ReadOptions
from tests.mislabel.files.test_exports import TEXTS, annotation, tasks
from tests.mislabel.files.test_readers import csv, json_lines, read, workbook

NAMES = ["ann", "bo", "cy"]
VOTES = np.array([[0, 0, 1], [1, np.nan, 0], [0, 1, np.nan], [1, 1, 1]] * 3)


def wide(votes):
    table = pd.DataFrame(votes, columns=NAMES).astype({"ann": int})
    return table.assign(text=TEXTS)[["ann", "text", "bo", "cy"]]


def long(votes):
    table = (
        wide(votes).reset_index(names="task").melt(["task", "text"], var_name="worker", value_name="label")
    )
    table = table.dropna().astype({"label": int})
    return table.assign(id=range(len(table)), lead_time=np.arange(len(table)) / 7)


def studio(votes):
    own = [zip(NAMES, row, strict=True) for row in votes]
    return tasks([[annotation({"choices": [f"{v:.0f}"]}, who) for who, v in row if v == v] for row in own])


BY_COLUMN = {"label": "ann, bo,cy"}
FORMS = {
    "wide.csv": (lambda votes: csv(wide(votes)), BY_COLUMN),
    "from-r.csv": (lambda votes: csv(wide(votes), na_rep="NA", sep=";"), BY_COLUMN),
    "wide.jsonl": (lambda votes: json_lines(wide(votes)), BY_COLUMN),
    "wide.parquet": (lambda votes: wide(votes).to_parquet(), BY_COLUMN),
    "wide.xlsx": (lambda votes: workbook({"votes": wide(votes)}), BY_COLUMN),
    "long.csv": (lambda votes: csv(long(votes)), {"annotator": "worker"}),
    "items.csv": (
        lambda votes: csv(long(votes).rename(columns={"lead_time": "x"})),
        {"annotator": "Worker", "item": "task"},
    ),
    "studio.json": (studio, {}),
}


def as_matrix(data):
    votes = data.labels.votes
    matrix = np.full((len(data.rows), 3), np.nan)
    matrix[votes.items, votes.annotators] = data.labels.classes[votes.labels]
    return pd.DataFrame(matrix, columns=votes.names)[NAMES].to_numpy()


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_votes_and_a_decision_sets_all_votes_of_its_item(name, tmp_path):
    write, options = FORMS[name]
    data = read(tmp_path, name, write(VOTES), **options)
    np.testing.assert_array_equal(as_matrix(data), VOTES)
    data.examples.features(None, 0)
    assert set(data.examples.feature_columns) == {None} and data.examples.texts == TEXTS
    assert data.unlabelled_rows == []

    made = [
        f"0,0,relabel,1,{data.fingerprints[0]}",
        f"1,0,keep,,{data.fingerprints[1]}",
        f"2,0,drop,,{data.fingerprints[2]}",
    ]
    decisions, copy = tmp_path / "decisions.csv", tmp_path / f"copy-{name}"
    decisions.write_text("\n".join(["row,label,decision,new_label,fingerprint", *made]))
    write_corrected_copy(tmp_path / name, ReadOptions(**options), decisions, copy)
    expected = np.vstack([[1, 1, 1], [0, np.nan, 0], VOTES[3:]])
    np.testing.assert_array_equal(as_matrix(LabelledData(copy, ReadOptions(**options))), expected)

    read(tmp_path, name, write(np.vstack([[0, 1, 1], VOTES[1:]])), **options)
    with pytest.raises(ExgradError, match="have changed"):
        write_corrected_copy(tmp_path / name, ReadOptions(**options), decisions, copy)


def test_a_text_may_be_the_item_and_one_hot_classes_are_no_annotators(tmp_path):
    content = csv(long(VOTES)[["text", "worker", "label"]])
    assert len(read(tmp_path, "a.csv", content, annotator="worker", item="text").rows) == 12
    with pytest.raises(ExgradError, match="a column per class"):
        read(
            tmp_path,
            "a.csv",
            csv(wide(np.tile(np.eye(3), (4, 1))).astype({"bo": int, "cy": int})),
            **BY_COLUMN,
        )


def test_one_column_may_have_a_comma_in_its_name(tmp_path):
    table = wide(VOTES).assign(**{"ann,bo": [0, 1] * 6})
    assert read(tmp_path, "a.csv", csv(table), label="ann,bo").labels.votes is None


@pytest.mark.parametrize(
    ("table", "label", "hint"),
    [
        (long(VOTES), None, "--annotator 'worker'"),
        (
            long(VOTES)[["worker", "text", "label"]].rename(columns={"worker": "wer"}),
            None,
            "--annotator 'wer'",
        ),
        (wide(VOTES[:, [0, 0, 0]]).set_axis(["r1", "text", "r2", "r3"], axis=1), "r1", "--label 'r1,r2,r3'"),
        (long(VOTES).drop_duplicates("task"), None, None),
    ],
)
def test_a_file_that_looks_like_votes_gets_a_note(table, label, hint, tmp_path):
    notes = [note for note in read(tmp_path, "a.csv", csv(table), label=label).notes if "annotators" in note]
    assert len(notes) == bool(hint) and all(hint in note for note in notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"annotator": "rater"}, "no column 'rater'.*'worker'.*--annotator"),
        ({"item": "task"}, "--annotator COLUMN"),
        ({"annotator": "worker", "task": "regression"}, "only if they are classes"),
        ({"annotator": "worker", "item": "task", "ignore": ("text",)}, "no column is left"),
        ({"label": "label,nobody"}, "no column 'nobody'.*--label"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(ExgradError, match=message):
        read(tmp_path, "a.csv", csv(long(VOTES)), **options)


def test_the_command_writes_the_consensus_and_the_annotators(exgrad, tmp_path):
    (tmp_path / "a.csv").write_text(csv(long(np.arange(12)[:, None] % 2 * [1, 1, 0])))
    result = exgrad("mislabels", tmp_path / "a.csv", "--annotator", "worker", "--out", tmp_path)
    assert "They disagree on 6 items" in result.stdout
    assert pd.read_csv(tmp_path / "scores.csv").sort_values("row")["label"].tolist() == [0, 1] * 6
    annotators = json.loads((tmp_path / "summary.json").read_text())["annotators"]
    assert [(one["annotator"], one["agreement"]) for one in annotators] == [
        ("ann", 1),
        ("bo", 1),
        ("cy", 0.5),
    ]
