"""From the page to decisions.csv, and from there back to the page or to the corrected data."""

import os
import shlex

import numpy as np
import pandas as pd
import pytest

from exgrad.mislabel import MislabelDetector
from tests.mislabel.files.test_readers import workbook
from tests.mislabel.problems import blobs
from tests.mislabel.report.browsers import Keys
from tests.mislabel.report.conftest import NAMES

HEADER = "row,label,decision,new_label\n"


def paste(page, exgrad, monkeypatch):
    """Download the decisions, and run the command that the page shows."""
    lines = page.download()
    program, *arguments = shlex.split(page.one("#command").text, posix=os.name != "nt")
    monkeypatch.chdir(page.downloads)
    result = exgrad(*arguments)
    assert program == "exgrad" and result.exit_code == 0, result.output
    return lines


def test_decisions_correct_the_table(page, folder, points, exgrad, monkeypatch):
    page.click('[data-row="3"] [value=relabel]')
    page.click('[data-row="77"] [value=drop]')
    page.click('[data-row="40"] input')
    page.press(NAMES[2], Keys.ENTER)
    page.click(f'[data-row="{(kept := page.rows()[3])}"] [value=keep]')
    lines = {int(row): rest for row, *rest, _ in paste(page, exgrad, monkeypatch)}
    assert lines.pop(kept)[1] == "keep"
    assert lines == {
        3: [NAMES[0], "relabel", NAMES[3]],
        40: ["'" + NAMES[1], "relabel", "'" + NAMES[2]],
        77: ["'" + NAMES[2], "drop", ""],
    }
    expected = points.copy()
    expected.loc[[3, 40], "label"] = [NAMES[3], NAMES[2]]
    corrected = pd.read_csv(folder / "a&b.corrected.csv", dtype=str)
    assert corrected.to_csv(index=False) == expected.drop(77).to_csv(index=False)


def test_the_command_works_as_pasted(reader, exgrad, monkeypatch, tmp_path):
    inputs, labels, truth = blobs()
    table = pd.DataFrame(inputs.round(3), columns=list("abcd")).assign(**{"Tom's  kind": labels})
    (tmp_path / "my $data.xlsx").write_bytes(workbook({"old": table[:20], "May 2": table}))
    monkeypatch.chdir(tmp_path)
    exgrad(
        "mislabels",
        "my $data.xlsx",
        "--label",
        "Tom's  kind",
        "--sheet",
        "May 2",
        "--ignore",
        "d",
        "--out",
        "o",
    )
    reader.open(tmp_path / "o").press("aaa")
    assert "sheet row 5" in reader.text('[data-row="3"] h3')
    paste(reader, exgrad, monkeypatch)
    corrected = pd.read_excel(tmp_path / "o" / "my $data.corrected.xlsx", "May 2")
    assert corrected["Tom's  kind"].tolist() == truth.tolist()


def test_a_downloaded_file_loads_as_a_spreadsheet_saves_it(page, folder, tmp_path):
    page.press("akd")
    lines = page.download()
    table = pd.read_csv(page.downloads / "decisions.csv", dtype=str)[::-1]
    for separator, encoding in ((",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")):
        page.forget()
        table.to_csv(tmp_path / "saved.csv", sep=separator, encoding=encoding, index=False)
        assert "Loaded 3 decisions" in page.open(folder).load(tmp_path / "saved.csv")
        assert page.text("#saved") == "All downloaded" and page.download() == lines


def test_a_loaded_file_replaces_no_decision_unasked(page, tmp_path):
    (tmp_path / "four.csv").write_text(f"{HEADER}3,{NAMES[0]},relabel,plain\n7,plain,drop,\n")
    page.click('[data-row="3"] [value=keep]')
    page.view("decisions")
    assert "For 1 row you have decided otherwise" in page.load(tmp_path / "four.csv")
    assert page.texts(".outcome span") == ["Kept", "Dropped"]
    assert page.text("#saved") == "2 changes not downloaded"
    page.click("#replace")
    assert page.texts(".outcome span") == ["Relabelled as plain", "Dropped"]
    page.click("#undo")
    assert page.texts(".outcome span") == ["Kept", "Dropped"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "7,plain,keep,\n11,<img src=x>,keep,", "labelled “<img src=x>”"),
        (HEADER + "7,plain,relabel,<img src=x>", "as “<img src=x>”"),
        (HEADER + "7,plain,<img src=x>,", "decision “<img src=x>”"),
        (HEADER + "<img src=x>,plain,keep,", "row <img src=x> is"),
        (HEADER + "1,plain,keep,", "row 1 is"),
        (HEADER + "7,plain,keep,\n7,plain,drop,", "two different decisions"),
        ("row,label,score\n7,plain,1", "does not have the columns"),
    ],
)
def test_a_file_that_does_not_fit_loads_nothing_and_stays_text(text, message, page, tmp_path):
    (tmp_path / "a&amp;.csv").write_text(text)
    said = page.load(tmp_path / "a&amp;.csv")
    assert said.startswith("Nothing was loaded from a&amp;.csv.") and message in said
    assert page.decided() == 0 and not page.all("img")


@pytest.mark.parametrize("columns", [None, ["d", "a", "b"]])
def test_decisions_on_a_shuffled_split_in_python_find_their_rows(columns, reader, exgrad, tmp_path):
    inputs, labels, truth = blobs()
    table = pd.DataFrame(inputs, columns=list("abcd")).assign(
        name=[f"n{row}" for row in range(120)], label=labels
    )
    table.to_csv(tmp_path / "a.csv", index=False)
    split = np.random.default_rng(0).permutation(100)
    X = table.loc[split, columns] if columns else inputs[split]
    MislabelDetector(random_state=0, checkpoints=3).fit(X, labels[split]).write_report(
        tmp_path, max_suspects=3
    )
    reader.open(tmp_path).press("aaak")
    assert len(reader.download()) == 3
    decisions = reader.downloads / "decisions.csv"
    assert pd.read_csv(decisions).columns[4:].tolist() == ["input_fingerprint", "data"] + [
        "input_columns"
    ] * bool(columns)
    exgrad("mislabels", tmp_path / "a.csv", "--apply", decisions, "--out", tmp_path)
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "a.corrected.csv")["label"], truth)


def test_a_file_from_a_report_on_other_inputs_waits_for_a_click(page, tmp_path):
    (tmp_path / "a.csv").write_text(
        HEADER.replace("\n", ",input_fingerprint\n") + "7,plain,drop,,abcdefghijkl"
    )
    assert "only by chance" in page.load(tmp_path / "a.csv") and page.decided() == 0
    page.click("#loaded .import")
    assert page.decided() == 1
