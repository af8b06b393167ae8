"""Values, sets of labels, texts, pictures, duplicates, the audit, and a long page."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from exgrad.mislabel import MislabelDetector, Tracker
from exgrad.mislabel.spot_check import stratified_rate
from tests.mislabel.problems import blobs, sentences, stripes
from tests.mislabel.report.browsers import Keys
from tests.mislabel.report.test_decisions_file import paste


def test_a_value_is_accepted_or_typed(reader, report, exgrad, monkeypatch):
    inputs = np.random.default_rng(0).normal(size=(200, 2)).round(3)
    truth = (50 + 10 * inputs[:, 0] - 5 * inputs[:, 1]).round(1)
    table = pd.DataFrame(inputs, columns=["x", "y"]).assign(label=truth)
    table.loc[[3, 40], "label"] += 100
    page = reader.open(folder := report(table, "--task", "regression"))
    first, second = page.rows()[:2]
    page.press("a", "r", "many", Keys.ENTER)
    assert {first, second} == {3, 40} and page.decided() == 1 and page.current() == second
    page.press(Keys.ESCAPE, "r", "-12,75", Keys.ENTER)
    paste(page, exgrad, monkeypatch)
    corrected = pd.read_csv(folder / "train.corrected.csv")["label"]
    assert corrected[second] == -12.75 and corrected[first] == round(corrected[first], 1)
    assert corrected[first] == pytest.approx(truth[first], abs=5)
    assert corrected.drop([3, 40]).tolist() == table["label"].drop([3, 40]).tolist()

    saved = pd.read_csv(page.downloads / "decisions.csv")
    saved.assign(label=saved["label"] * (1 + 1e-9)).to_csv(folder / "rounded.csv", sep=";", decimal=",")
    assert page.load(folder / "rounded.csv").strip() == "Loaded 2 decisions from rounded.csv."
    arguments = ["--task", "regression", "--apply", folder / "rounded.csv", "--out", folder]
    assert "Changed 2 labels" in exgrad("mislabels", folder / "train.csv", *arguments).stdout


def test_a_set_of_labels_is_accepted_or_ticked(reader, report, exgrad, monkeypatch):
    rng, names = np.random.default_rng(0), np.array(["cat", "dog", "owl"])
    truth = rng.random((200, 3)) < 0.5
    truth[3], given = True, truth.copy()
    given[3] = [True, False, True]
    table = pd.DataFrame((6 * truth + rng.normal(size=truth.shape)).round(3), columns=list("xyz"))
    table["label"] = ["|".join(names[row][::-1]) for row in given]
    page = reader.open(folder := report(table, "--task", "multilabel"))
    assert page.rows()[0] == 3 and page.text("#confusions span") == "dog is missing"
    page.press("a")
    other = next(row for row in page.rows() if given[row].tolist() == [True, False, False])
    page.click(f'[data-row="{other}"] .boxes input')
    assert page.text(f'[data-row="{other}"] .outcome span') == "Relabelled as (none)"
    paste(page, exgrad, monkeypatch)
    table.loc[[3, other], "label"] = ["cat|dog|owl", ""]
    assert (folder / "train.corrected.csv").read_text() == table.to_csv(index=False)
    page.click("#confusions button")
    assert page.rows() == [3]


def test_long_menus_are_whole_when_they_are_used(reader, tmp_path):
    torch.manual_seed(0)
    inputs, names = torch.randn(60, 4), [f"class {number}" for number in range(60)]
    for task, targets in (("classification", torch.arange(60)), ("multilabel", torch.eye(60))):
        tracker = Tracker(nn.Linear(4, 60), (inputs, targets), task=task, class_names=names)
        tracker.record()
        tracker.write_report(tmp_path)
        reader.open(tmp_path).view("audit")
        given = reader.text(".suspect .given")
        assert len(reader.texts(".current option")) == 1
        reader.run("arguments[0].focus()", reader.one(".current select"))
        reader.press(Keys.END, Keys.ENTER)
        expected = "class 59" if task == "classification" else ", ".join(sorted([given, "class 59"]))
        assert reader.text(".outcome span") == f"Relabelled as {expected}"
        reader.forget()


@pytest.mark.parametrize("task", ["tokens", "loss", "regression"])
def test_targets_that_cannot_be_edited_are_kept_or_dropped(task, reader, tmp_path):
    torch.manual_seed(0)
    if task == "tokens":
        model, data, loss = nn.Embedding(9, 9), tuple(torch.randint(9, (2, 30, 5))), None
    else:
        model, data = nn.Linear(3, 3), tuple(torch.randn(2, 30, 3))
        loss = lambda outputs, targets: (outputs - targets).square().sum(1)  # noqa: E731
    tracker = Tracker(model, data, task=task, loss=loss)
    tracker.record()
    tracker.write_report(tmp_path)
    reader.open(tmp_path).press("rakd")
    lines = reader.download()
    assert sorted(line[2] for line in lines) == ["drop", "keep"] and not reader.all("[value=relabel]")
    reader.forget()
    assert "Loaded 2 decisions" in reader.open(tmp_path).load(reader.downloads / "decisions.csv")


def test_the_words_against_a_label_are_marked(reader, report):
    texts, labels = sentences()
    texts[4], labels[4] = "The Coach and the new team, a big GOAL", 1
    page = reader.open(report(pd.DataFrame({"text": texts, "label": labels})))
    marked = set(page.texts('[data-row="4"] .example mark'))
    assert marked and marked <= {"Coach", "team", "GOAL"}
    assert page.text('[data-row="4"] .example .text') == texts[4]


def test_a_picture_moves_to_its_class(reader, exgrad, monkeypatch, tmp_path):
    pictures, labels = stripes()
    labels[4] = 1
    for number, (pixels, label) in enumerate(zip(pictures, labels, strict=True)):
        (tmp_path / "data" / "ab"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "data" / "ab"[label] / f"{number}.png")
    exgrad("mislabels", tmp_path / "data", "--out", tmp_path)
    page = reader.open(tmp_path)
    assert page.text(".suspect .example .text") == "b/4.png"
    assert (
        page.run(
            "return [...document.querySelector('.suspect').querySelectorAll('img')].map(i => i.naturalWidth)"
        )
        == [12] * 6
    )
    page.press("a")
    paste(page, exgrad, monkeypatch)
    assert [file.parent.name for file in (tmp_path / "data.corrected").rglob("4.png")] == ["a"]


def test_conflicting_duplicates_are_decided_together(reader, report, exgrad, monkeypatch):
    inputs, labels, _ = blobs(wrong=[])
    table = pd.DataFrame(inputs.round(3), columns=list("abcd")).assign(label=labels)
    table = pd.concat([table, table.iloc[[0, 0, 1]].assign(label=[0, 1, 2])], ignore_index=True)
    page = reader.open(folder := report(table))
    assert {121, 122} <= set(page.rows()) and not {0, 1, 120} & set(page.rows())
    page.view("duplicates")
    assert sorted(page.rows()) == [121, 122] and page.texts('[data-row="121"] .row-number')[0] == "121"
    page.click('[data-row="121"] [value=relabel]')
    page.click('[data-row="122"] .separate')
    page.click('[data-row="122"] [value=drop]')
    assert [line[:4] for line in paste(page, exgrad, monkeypatch)] == [
        ["0", "0", "keep", "0"],
        ["120", "0", "keep", "0"],
        ["121", "1", "relabel", "0"],
        ["122", "2", "drop", ""],
    ]
    assert pd.read_csv(folder / "train.corrected.csv")["label"].tolist() == [*labels, 0, 0]


def test_the_audit_is_blind_and_agrees_with_python(reader, tmp_path):
    inputs, labels, truth = blobs(400, wrong=list(range(0, 400, 7)))
    detector = MislabelDetector(random_state=0).fit(inputs, labels)
    detector.write_report(tmp_path)
    page = reader.open(tmp_path)
    page.press("a" * 20)  # suspects are no fair sample, so these count only once their turn comes
    page.click("#start-audit")
    rows = np.array(detector.audit_rows())
    assert page.rows() == rows[:50].tolist()
    assert not page.all(".suspect :is(.suggested, mark, figure, .neighbours)") and "score" not in page.text(
        "#cards"
    )
    assert set(page.texts('[data-state=""] option:checked')) == {"New label…"}
    page.run("arguments[0].focus()", page.one(".suspect"))
    page.press(*map(str, truth[rows[:60]]))
    done = int(page.text("#audit-progress").split()[0])
    expected = detector.audited_rate(rows[:done], (labels != truth)[rows[:done]])
    assert 60 <= done < 66
    assert page.text("#audit-rate") == "{:.1%} wrong (95% interval {:.1%} to {:.1%})".format(*expected)


def test_the_pages_interval_is_pythons(page):
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 40, (200, 5))
    checked = rng.integers([1, 0, 0, 0, 0], sizes + 1)
    checked[:5] = sizes[:5]
    cases = np.stack([sizes, checked, rng.binomial(checked, rng.choice([0, 0.2, 1], (200, 1)))], 1)
    found = page.run("return arguments[0].map(counts => stratifiedRate(...counts))", cases.tolist())
    for rate, counts in zip(found, cases, strict=True):
        assert rate == pytest.approx(stratified_rate(*counts)._asdict(), abs=1e-12)


def test_a_long_page_draws_only_fifty_cards(reader, report):
    inputs, labels, _ = blobs(5000)
    table = pd.DataFrame(inputs.round(3), columns=list("abcd")).assign(label=labels)
    page = reader.open(report(table, "--max-suspects", 5000))
    page.choose("#sort", "By row")
    page.click("#next-page")
    assert page.text("#status") == "5,000 shown, 0 decided" and page.rows() == list(range(50, 100))
