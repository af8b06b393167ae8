"""No decision is lost or lands on another row, in either way that browsers store for files."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.mislabel.report.conftest import NAMES

BROWSERS = ["chromium", "firefox"]
in_both = pytest.mark.parametrize("reader", BROWSERS, indirect=True)


def two_classes(seed):
    labels = np.repeat([0, 1], 100)
    inputs = np.random.default_rng(seed).normal(size=(200, 3)) + 3 * labels[:, None]
    return pd.DataFrame(inputs.round(4), columns=list("xyz")).assign(label=labels)


@pytest.fixture(scope="module")
def runs(report):
    first = two_classes(0)
    grown = pd.concat([two_classes(2).iloc[:1], first, two_classes(2).iloc[-1:]])
    return {
        "first": report(first),
        "other data": report(two_classes(1)),
        "grown": report(grown),
        "other name": report(grown, name="more.csv"),
        "other seed": report(first, "--seed", 5, "--max-suspects", 3),
    }


@pytest.fixture
def run(runs, reader, tmp_path):
    """Open a run as if it had been written to the same folder as the one before."""

    def show(name):
        shutil.copy(runs[name] / "report.html", tmp_path)
        return reader.open(tmp_path)

    return show


@in_both
def test_two_tabs_add_up(page, folder):
    browser, first = page.browser, page.browser.current_window_handle
    browser.switch_to.new_window("tab")
    second = browser.current_window_handle
    page.open(folder)
    browser.switch_to.window(first)
    page.press("kkkkk")
    taken = page.rows()[:5]
    browser.switch_to.window(second)
    page.wait(lambda: page.decided() == 5)
    page.click(f'[data-row="{next(row for row in page.rows() if row not in taken)}"] [value=drop]')
    page.wait(lambda: page.decided() == 6)
    browser.close()
    browser.switch_to.window(first)
    browser.refresh()
    assert page.decided() == len(page.download()) == 6


@in_both
def test_decisions_stay_out_of_other_data_with_the_same_name_and_labels(run, runs, reader, exgrad, tmp_path):
    run("first").press("d" * 10)
    assert len(reader.download()) == 10
    decisions = reader.downloads / "decisions.csv"
    assert run("other data").decided() == 0
    assert "10 decisions on rows of a file named train.csv" in reader.text("#strays")
    assert "Left out: 10 decisions" in reader.load(decisions) and reader.decided() == 0
    result = exgrad("mislabels", runs["other data"] / "train.csv", "--apply", decisions, "--out", tmp_path)
    assert result.exit_code == 2 and "made for other data" in result.stderr
    assert not list(tmp_path.glob("*.corrected.*"))
    assert run("first").decided() == 10


@in_both
def test_the_review_carries_over_when_rows_are_added(run, reader):
    run("first").press("kdk")
    before = reader.download()
    assert run("grown").decided() == 3
    assert reader.download() == [[str(int(row) + 1), *rest] for row, *rest in before]
    reader.click(".suspect .clear")
    assert run("grown").decided() == 2 and run("first").download() == before


def test_decisions_on_another_file_are_offered_and_never_changed(run, reader):
    run("first").press("ddd")
    assert run("other name").decided() == 0 and "3 decisions from a review of train.csv" in reader.text(
        ".notice"
    )
    reader.click(".import")
    assert reader.decided() == 3
    reader.click('[data-state="drop"] .clear')
    assert run("other name").decided() == 2 and not reader.all(".notice") and run("first").decided() == 3


@in_both
def test_after_another_seed_every_decision_is_listed_and_can_be_undone(run, reader):
    reader = run("first")
    reader.view("audit")
    rows = reader.rows()[:8]
    reader.press("d" * 8)
    assert not set(rows) <= set(run("other seed").rows())
    reader.view("decisions")
    assert sorted(reader.rows()) == sorted(rows) and reader.texts(".outcome span") == ["Dropped"] * 8
    for row in rows[1:]:
        reader.click(f'[data-row="{row}"] .clear')
    assert [line[0] for line in reader.download()] == [str(rows[0])]


@pytest.mark.parametrize("name", BROWSERS)
def test_blocked_storage_is_pointed_out(name, readers, folder):
    page = readers(name, storage=False).open(folder)
    assert page.one("#storage-warning").is_displayed()
    page.press("kd")
    assert [line[2] for line in page.download()].count("drop") == 1 and page.decided() == 2


@in_both
def test_storage_that_fills_up_is_pointed_out(page):
    assert not page.one("#storage-warning").is_displayed()
    page.run("""
        for (let size = 2 ** 23; size >= 1; size /= 2) {
          try { localStorage.setItem(`filler ${size}`, "x".repeat(size)); } catch {}
        }""")
    page.press("k")
    assert page.one("#storage-warning").is_displayed() and len(page.download()) == 1


@in_both
def test_filters_and_list_agree_after_going_back(page):
    page.press("k")
    page.choose("#filter", f"Labelled {NAMES[1]}")
    page.click("#undecided")
    filtered = page.rows()
    page.browser.get("about:blank")
    page.browser.back()
    assert page.one("#filter").get_property("value") == "1" and page.one("#undecided").is_selected()
    assert page.rows() == filtered and set(page.texts(".verdict .given")) == {NAMES[1]}


@in_both
def test_the_page_knows_what_has_been_downloaded(page):
    assert not page.one("#download").is_enabled()
    page.press("kk")
    assert page.text("#saved") == "2 changes not downloaded"
    page.download()
    page.browser.refresh()
    assert page.text("#saved") == "All downloaded" and page.current() == page.rows()[2]
    page.click(".suspect .clear")
    assert page.text("#saved") == "1 change not downloaded"


@in_both
def test_decisions_of_the_first_release_are_offered(run, reader):
    names = json.dumps(["train.csv", ["0", "1"]]).encode()
    key = hashlib.sha256(names + np.arange(200).tobytes() + np.repeat([0, 1], 100).tobytes()).hexdigest()
    stored = json.dumps({"7": {"label": 0, "chosen": 1}, "150": {"label": 1, "chosen": 1}})
    run("first").run("localStorage.setItem(...arguments)", key, stored)
    reader.run("localStorage.setItem(...arguments)", "f" * 64, json.dumps({"7": {"label": 1, "chosen": 0}}))
    assert run("first").decided() == 0
    assert ["a file with this name and these labels" in text for text in reader.texts(".notice")] == [True]
    reader.click(".import")
    assert [line[:4] for line in reader.download()] == [["7", "0", "relabel", "1"], ["150", "1", "keep", "1"]]
    assert not run("first").all(".notice")
    assert reader.run("return localStorage.getItem(arguments[0])", key) == stored
