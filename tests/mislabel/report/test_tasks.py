"""Values, sets of labels, texts, pictures, duplicates, the audit, and a long page."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from exgrad.mislabel import MislabelDetector, Tracker
from exgrad.mislabel.files.cells import TextColumn
from exgrad.mislabel.files.number_style import NumberStyle
from exgrad.mislabel.spot_check import stratified_rate
from tests.mislabel.problems import blobs, lopsided, sentences, stripes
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
    for ending in (Keys.ESCAPE, Keys.ENTER):
        page.click(f'[data-row="{other}"] .boxes input')
        assert page.decided() == 1
        page.press(ending)
    assert page.text(f'[data-row="{other}"] .outcome span') == "Relabelled as (none)"
    paste(page, exgrad, monkeypatch)
    table.loc[[3, other], "label"] = ["cat|dog|owl", ""]
    assert (folder / "train.corrected.csv").read_text() == table.to_csv(index=False)
    page.click("#confusions button")
    assert page.rows() == [3]


TYPED = {
    "$312,000": {"483,200": "483200", "$1,200.5": "1200.5", "-$5": "-5", "483,20": None, "1.234": "1.234"},
    "1.312.000,50 €": {"483.200": "483200", "1 200,5 €": "1200.5", "483,200": "483.2", "4.5": None},
    "31.2%": {
        "12.5%": "12.5",
        "12,5": "12.5",
        "1,234": None,
        "1e2": "100",
        "$5": None,
        "": None,
        "1.2.3": None,
    },
    "(1'200.00)": {"(3)": "-3", "1'500": "1500", "0x10": None, "1e999": None},
}


def test_numbers_are_read_and_shown_as_the_column_spells_them(reader, folder):
    reader.open(folder)
    for cell, typed in TYPED.items():
        style = NumberStyle.of([cell], TextColumn(pd.Series([cell]), []).numbers(None, None), None)
        reader.run(
            "Object.assign(numberStyle, arguments[0]); Object.assign(labelKind, LABEL_KINDS.number)",
            style._asdict(),
        )
        assert reader.run("return arguments[0].map(typedNumber)", list(typed)) == list(typed.values())
        numbers = ["0", "-7.25", "1234567.891", "0.05"]
        shown = reader.run("return arguments[0].map(spelledNumber)", numbers)
        assert shown == [style.spell(float(number), "") for number in numbers]
        assert reader.run("return arguments[0].map(typedNumber)", shown) == numbers


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_one_of_2000_classes_is_picked_by_its_exact_name(task, reader, tmp_path):
    torch.manual_seed(0)
    targets = torch.arange(20) if task == "classification" else torch.eye(20, 2000)
    model = nn.Linear(4, 2000)
    nn.init.constant_(model.bias, -9)
    tracker = Tracker(model, (torch.randn(20, 4), targets), task=task)
    tracker.record()
    tracker.write_report(tmp_path)
    reader.open(tmp_path).view("audit")
    given = reader.text(".suspect .given")
    reader.click(".current .picker input")
    reader.press("1330x", Keys.ENTER)
    assert reader.decided() == 0
    reader.press(Keys.BACKSPACE, Keys.BACKSPACE)
    assert reader.texts(".current [role=option]")[:3] == ["133", "1330", "1331"]
    reader.press(Keys.ENTER, Keys.ENTER)
    expected = "133" if task == "classification" else ", ".join(sorted([given, "133"]))
    assert reader.text(".outcome span") == f"Relabelled as {expected}" and reader.decided() == 1


@pytest.mark.parametrize("with_words", [True, False])
def test_a_token_is_marked_among_its_tags_and_decisions_apply_and_lapse(with_words, reader, exgrad, tmp_path):
    ids, names = torch.randint(9, (30, 50), generator=torch.manual_seed(0)), np.array(["O", "B-PER", "I-PER"])
    words = [[f"w{number}" for number in row] for row in ids.tolist()]
    model = nn.Embedding.from_pretrained(5 * torch.eye(3).repeat(3, 1), freeze=False)

    def open_report(tags):
        tracker = Tracker(model, (ids, tags), task="tokens", class_names=names)
        tracker.record()
        tracker.write_report(tmp_path, examples=words if with_words else None)
        return reader.open(tmp_path)

    tags = ids % 3
    tags[7, 44] = (tags[7, 44] + 1) % 3
    page = open_report(tags)
    assert page.current() == 7 and page.texts(".current .tokens small") == names[tags[7]].tolist()
    assert page.texts(".current .tokens mark:nth-child(45) b") == ["w" * with_words + str(int(ids[7, 44]))]
    page.press("dk")
    page.download()
    table = pd.DataFrame({"tokens": words, "label": names[tags].tolist()})
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    result = exgrad(
        "mislabels", tmp_path / "a.jsonl", "--apply", page.downloads / "decisions.csv", "--out", tmp_path
    )
    assert result.exit_code == 0, result.output
    assert (tmp_path / "a.corrected.jsonl").read_text() == table.drop(7).to_json(orient="records", lines=True)

    page.view("audit")
    assert len(page.texts(".current .tokens small")) == 50 and not page.all("mark")
    assert open_report(ids % 3).decided() == 1


@pytest.mark.parametrize("task", ["loss", "regression"])
def test_targets_that_cannot_be_edited_are_kept_or_dropped(task, reader, tmp_path):
    torch.manual_seed(0)
    model, data = nn.Linear(3, 3), tuple(torch.randn(2, 30, 3))
    loss = lambda outputs, targets: (outputs - targets).square().sum(1)  # noqa: E731
    tracker = Tracker(model, data, task=task, loss=loss)
    tracker.record()
    tracker.write_report(tmp_path)
    reader.open(tmp_path).press("rakd")
    assert (
        np.float32(reader.text(".current .given").split(";")).tolist() == data[1][reader.current()].tolist()
    )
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
    pictures = pictures.repeat(33, 1).repeat(33, 2)
    labels[4] = 1
    for number, (pixels, label) in enumerate(zip(pictures, labels, strict=True)):
        (tmp_path / "data" / "ab"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "data" / "ab"[label] / f"{number}.png")
    exgrad("mislabels", tmp_path / "data", "--out", tmp_path)
    page = reader.open(tmp_path)
    assert page.text(".suspect .example .text") == "b/4.png"
    assert len(page.all(".current img")) == 6
    page.press("e", "d")
    enlarged = page.one("#enlarged img")
    assert (
        enlarged.get_property("naturalWidth") == 384 and enlarged.rect["width"] > 600 and page.decided() == 0
    )
    page.press("e")
    page.press("a")
    paste(page, exgrad, monkeypatch)
    assert [file.parent.name for file in (tmp_path / "data.corrected").rglob("4.png")] == ["a"]


def test_a_row_is_decided_alone_and_its_duplicates_on_request(reader, report, exgrad, monkeypatch):
    inputs, labels, _ = blobs(wrong=[])
    table = pd.DataFrame(inputs.round(3), columns=list("abcd")).assign(split="train", label=labels)
    copies = table.iloc[[0, 0, 0, 1]].assign(label=[0, 1, 2, 1], split=["train"] * 3 + ["test"])
    table = pd.concat([table, copies], ignore_index=True)
    table.insert(0, "id", [f"{row:04}" for row in range(124)])
    page = reader.open(folder := report(table))
    page.view("duplicates")
    assert sorted(page.rows()) == [0, 1, 120, 121, 122, 123] and "id 0121" in page.text(
        '[data-row="121"] .fields'
    )
    page.click('[data-row="120"] [value=drop]')
    page.click('[data-row="121"] [value=relabel]')
    assert page.decided() == 2
    assert page.text('[data-row="121"] .for-group').endswith("2 undecided duplicates, which relabels 1 row")
    page.click('[data-row="121"] .for-group')
    page.browser.refresh()
    assert page.texts('[data-row="120"] .outcome span') == ["Dropped"]
    paste(page, exgrad, monkeypatch)
    assert pd.read_csv(folder / "train.corrected.csv")["label"].tolist() == [*labels, 0, 0, 1]


def test_the_audit_is_blind_and_agrees_with_python(reader, tmp_path):
    inputs, labels, truth = blobs(400, wrong=list(range(0, 400, 7)))
    detector = MislabelDetector(random_state=0).fit(inputs, labels)
    detector.write_report(tmp_path)
    page = reader.open(tmp_path)
    page.press("a" * 5)
    assert page.text("#audit-progress").startswith("0 of 200")
    page.click("#start-audit")
    rows = np.array(detector.audit_rows())
    assert page.rows() == rows[:50].tolist()
    assert not page.all(".suspect :is(.suggested, mark, figure, .neighbours)") and "score" not in page.text(
        "#cards"
    )
    page.press(*map(str, truth[rows[:20]]))
    done = int(page.text("#audit-progress").split()[0])
    expected = detector.audited_rate(rows[:done], (labels != truth)[rows[:done]])
    assert done == 20
    assert page.text("#audit-rate") == "{:.1%} wrong (95% interval {:.1%} to {:.1%})".format(*expected)
    page.download()
    page.forget()
    page.open(tmp_path).load(page.downloads / "decisions.csv")
    assert page.text("#audit-progress").startswith("20 of 200")


def test_the_pages_interval_is_pythons(page):
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 40, (200, 5))
    checked = rng.integers([1, 0, 0, 0, 0], sizes + 1)
    checked[:5] = sizes[:5]
    cases = np.stack([sizes, checked, rng.binomial(checked, rng.choice([0, 0.2, 1], (200, 1)))], 1)
    found = page.run("return arguments[0].map(counts => stratifiedRate(...counts))", cases.tolist())
    for rate, counts in zip(found, cases, strict=True):
        assert rate == pytest.approx(stratified_rate(*counts)._asdict(), abs=1e-12)


def test_the_page_learns_as_next_rows_does_and_reaches_past_its_first_rows(reader, tmp_path):
    detector, wrong = lopsided()
    detector.write_report(tmp_path, max_suspects=30)
    page, read = reader.open(tmp_path), []
    first, audit = page.run("return [report.suspects, report.audit.examples]")
    for _ in range(15):
        read.append(page.current())
        page.press("d" if wrong[read[-1]] else "k")
    pool = page.run("return [...report.suspects, ...report.reserve]")
    expected = [row for row in detector.next_rows(read, wrong[read], 600) if row in pool]
    seen, rest = np.split(page.rows(), [page.run("return list.settled")])
    assert rest.tolist() == [row for row in expected if row not in seen][: len(rest)] and set(rest) - set(
        first
    )
    page.browser.refresh()
    assert page.rows()[15:] == expected[:15]
    page.view("audit")
    assert page.rows() == audit[:50]
