"""Whatever a reader does, in any order, the corrected copy holds what they chose and nothing else."""

import json
import os
import random
import re
import shlex
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from tests.mislabel.report.browsers import Keys

SIZE = 90
LOOK = """
    const text = (card, selector) => card.querySelector(selector)?.textContent ?? null;
    return [...document.querySelectorAll(".suspect")].map((card) => {
      const {top, bottom} = card.getBoundingClientRect();
      return {
        row: +card.dataset.row, current: card.matches(".current"), draft: card.matches(".draft"),
        suggested: text(card, ".verdict .suggested"), outcome: text(card, ".outcome span"),
        group: text(card, ".for-group:enabled"), top: top < innerHeight && bottom > 0 ? top : null,
      };
    })"""


class Case(NamedTuple):
    """Labels are cells, as the file spells them."""

    table: pd.DataFrame
    typed: dict  # text -> the cell that it stands for, or None
    options: tuple = ()
    separator: str = ","
    twins: tuple = ()


def classes(seed):
    rng, labels = np.random.default_rng(seed), np.arange(SIZE) % 15
    table = pd.DataFrame((rng.normal(size=(SIZE, 5)) + 4 * np.eye(15, 5)[labels]).round(3)).add_prefix("x")
    table.iloc[[30, 31, 32]] = table.iloc[0]
    typed = {"1": "1", "13": "13", " 3": "3", "14": "14", "31": None, "1x": None, "k": None}
    return Case(table.assign(label=labels.astype(str)), typed, twins=(0, 30, 31, 32))


def categories(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.choice(["a", "b"], (SIZE, 3))).add_prefix("x")
    labels = np.where((table["x0"] == "a") ^ (rng.random(SIZE) < 0.2), "dog", "duck")
    return Case(table.assign(label=labels), {"dog": "dog", "duck": "duck", "d": None, "Dog": None})


def prices(seed):
    rng = np.random.default_rng(seed)
    area = rng.integers(20, 600, SIZE)
    cells = [f"{price:,} €".replace(",", ".") for price in 2500 * area + rng.integers(9999, size=SIZE)]
    typed = {"483.200": "483.200 €", "1200000 €": "1.200.000 €", "7,5": "7,5 €", "-3": "-3 €", "48.32": None}
    return Case(pd.DataFrame({"area": area, "label": cells}), typed, ("--task", "regression"), ";")


class Session:
    """A reader who acts at random, and notes what they chose: row -> (the new cell or None, audited)."""

    def __init__(self, page, folder, other, case, rng):
        self.page, self.folder, self.other, self.case, self.rng = page, folder, other, case, rng
        self.given, self.chosen = case.table["label"].tolist(), {}
        self.steps, self.view = [], "suspects"
        self.other_tab = None
        self.cards = page.run(LOOK)

    def choose(self, cells):
        step = {}
        for row, cell in cells.items():
            before = self.chosen.get(row)
            audited = (self.view == "audit" and len(cells) == 1) or bool(before and before[1])
            after = None if cell == "clear" else (cell, audited)
            if after != before:
                step[row], self.chosen[row] = (before, after), after
        self.steps += [step] if step else []

    def look_at_current(self):
        self.page.run("document.querySelector('.current').scrollIntoView()")
        return next((card for card in self.cards if card["current"]), None)

    def any_card(self):
        card = self.rng.choice(self.cards[:12])
        return card, f'[data-row="{card["row"]}"]'

    def key(self):
        card, key = self.look_at_current(), self.rng.choice("kkdda")
        self.page.press(key)
        if card is None:
            return
        row = card["row"]
        if key != "a":
            self.choose({row: self.given[row] if key == "k" else None})
        elif self.view == "audit" and self.chosen.get(row):
            self.choose({row: self.chosen[row][0]})
        elif card["suggested"]:
            self.choose({row: card["suggested"]})
        else:
            return
        arrived = [card["row"] for card in self.page.run(LOOK) if card["current"]]
        assert self.view == "decisions" or all(map(self.is_open, arrived))

    def is_open(self, row):
        return not self.chosen.get(row) or (self.view == "audit" and not self.chosen[row][1])

    def key_out_of_sight(self):
        if self.look_at_current():
            self.page.run("scrollBy(0, 1500)")
            if not any(card["current"] and card["top"] is not None for card in self.page.run(LOOK)):
                self.page.press("d")

    def type(self):
        if card := self.look_at_current():
            text, ending = (
                self.rng.choice(list(self.case.typed)),
                self.rng.choice(["save", "save", "cancel", "leave"]),
            )
            self.page.press("r", text, {"save": Keys.ENTER, "cancel": Keys.ESCAPE, "leave": ""}[ending])
            if ending == "save" and self.case.typed[text]:
                self.choose({card["row"]: self.case.typed[text]})
            elif ending != "cancel":
                self.page.run("document.activeElement.blur()")

    def pick(self):
        card, selector = self.any_card()
        if self.page.all(f"{selector} .picker") and not card["draft"]:
            self.page.click(f"{selector} .picker input")
            place = self.rng.choice([0, 1, 2])
            if place:
                self.choose({card["row"]: self.page.text(f"{selector} li[role]:nth-child({place})")})
            self.page.click(
                f"{selector} li[role]:nth-child({place})" if place else f"{selector} .picker input"
            )

    def click(self):
        card, selector = self.any_card()
        row = card["row"]
        cells = {"[value=keep]": self.given[row], "[value=drop]": None} | (
            {".clear": "clear"} if self.chosen.get(row) else {}
        )
        control = self.rng.choice(list(cells))
        self.page.run(
            "arguments[0].scrollIntoView({block: 'center'})", target := self.page.one(f"{selector} {control}")
        )
        in_sight = {card["row"]: card["top"] for card in self.page.run(LOOK) if 0 < (card["top"] or 0) < 700}
        target.click()
        self.choose({row: cells[control]})
        now = {card["row"]: card["top"] for card in self.page.run(LOOK) if card["row"] in in_sight}
        assert now == pytest.approx(in_sight, abs=2)

    def group(self):
        for card in [card for card in self.cards if card["group"]][:1]:
            cell = self.chosen[card["row"]][0]
            others = [row for row in self.case.twins if not self.chosen.get(row)]
            assert f" {sum(self.given[row] != cell for row in others)} row" in card["group"]
            self.page.click(f'[data-row="{card["row"]}"] .for-group')
            self.choose(dict.fromkeys(others, cell))

    def undo(self):
        self.page.press("u")
        for row, (before, after) in (self.steps.pop() if self.steps else {}).items():
            if (self.chosen.get(row) or ["open"])[0] == (after or ["open"])[0]:
                self.chosen[row] = before

    def move(self):
        self.page.press(*self.rng.choices(["n", "n", "p", Keys.DOWN, Keys.ESCAPE, "e"], k=3))

    def change_view(self):
        names = ["suspects", "audit"] + ["duplicates"] * bool(self.case.twins) * 2
        self.view = self.rng.choice(names + ["decisions"] * any(self.chosen.values()))
        self.page.view(self.view)

    def filter(self):
        if self.view == "suspects":
            self.page.choose("#sort", self.rng.choice(["By row", "By label", "Most suspect first"]))
            self.page.click("#undecided")

    def reload(self):
        self.page.browser.refresh()
        self.steps = []

    def switch_tab(self):
        here = (self.page.browser.current_window_handle, self.steps, self.view)
        if self.other_tab is None:
            self.page.browser.switch_to.new_window("tab")
            self.page.open(self.folder)
            self.other_tab = (self.page.browser.current_window_handle, [], "suspects")
        handle, self.steps, self.view = self.other_tab
        self.page.browser.switch_to.window(handle)
        self.other_tab = here

    def review_other_data(self):
        self.page.open(self.other).press("dddu")
        self.page.open(self.folder)
        self.steps, self.view = [], "suspects"

    def download(self):
        if self.page.one("#download").is_enabled():
            count = len(list(self.page.downloads.glob("*.csv")))
            self.page.press("s")
            self.page.wait(
                lambda: sum(f.stat().st_size > 0 for f in self.page.downloads.glob("*.csv")) > count
            )

    def outcome(self, row):
        if not self.chosen.get(row):
            return ""
        cell = self.chosen[row][0]
        text = "Dropped" if cell is None else "Kept" if cell == self.given[row] else f"Relabelled as {cell}"
        return f"Not audited. {text} before" if self.is_open(row) else text

    def shows_the_choices(self):
        self.cards = self.page.run(LOOK)
        return self.page.decided() == sum(map(bool, self.chosen.values())) and all(
            card["draft"] or card["outcome"] == self.outcome(card["row"]) for card in self.cards
        )

    def act(self):
        often = (
            [self.key] * 5
            + [self.type, self.click] * 3
            + [self.pick, self.group, self.undo, self.change_view] * 2
        )
        rarely = [self.key_out_of_sight, self.move, self.filter, self.reload, self.switch_tab, self.download]
        action = self.rng.choice(
            [*often, *rarely, self.review_other_data] if self.cards else [self.change_view]
        )
        action()
        if action == self.switch_tab:
            self.page.wait(self.shows_the_choices)  # it hears of the other tab's work a moment later
        assert self.shows_the_choices(), action.__name__


@pytest.fixture(scope="module")
def reports(report):
    made = {}

    def both(make):
        """Of some data, and of other such data under the same name."""
        if make not in made:
            made[make] = [report(c.table, *c.options, separator=c.separator) for c in map(make, (0, 1))]
        return made[make]

    return both


SETTINGS = [("chromium", classes, 1280), ("chromium", categories, 390), ("firefox", prices, 1280)]
MORE = [*SETTINGS, ("firefox", classes, 500), ("firefox", categories, 1280), ("chromium", prices, 390)]


@pytest.mark.parametrize(
    ("reader", "make", "width", "seed"),
    [
        *((*setting, 0) for setting in SETTINGS),
        *(
            pytest.param(*setting, seed, marks=pytest.mark.exhaustive)
            for seed in (1, 2, 3)
            for setting in MORE
        ),
    ],
    indirect=["reader"],
)
def test_the_copy_holds_what_the_reader_chose(
    reader, make, width, seed, reports, exgrad, monkeypatch, tmp_path, request
):
    (folder, other), case = reports(make), make(0)
    reader.clear_downloads()
    reader.browser.set_window_size(width, 900)
    request.addfinalizer(lambda: reader.browser.set_window_size(1280, 1000))
    session = Session(
        reader.open(folder), folder, other, case, random.Random(f"{seed} {width} {make.__name__}")
    )
    for _ in range(100 if seed else 30):
        session.act()
    session.download()

    reader.view("audit")
    audited = [
        bool(session.chosen.get(row) and session.chosen[row][1])
        for row in json.loads(reader.text("#data"))["audit"]["examples"]
    ]
    assert int(reader.text("#audit-progress").split()[0]) == [*audited, False].index(False)

    monkeypatch.chdir(reader.downloads)
    _, *arguments = shlex.split(reader.text("#command"), posix=os.name != "nt")
    result = exgrad(*arguments[:-1], tmp_path)
    if result.exit_code:
        assert not list(tmp_path.iterdir())
        result = exgrad(*arguments[:-1], tmp_path, "--apply", re.search('--apply "(.*)"', result.stderr)[1])
    cells = {row: made[0] for row, made in session.chosen.items() if made}
    expected = case.table.assign(
        label=[cells.get(row, given) for row, given in enumerate(session.given)]
    ).dropna()
    assert (tmp_path / "train.corrected.csv").read_text("utf-8") == expected.to_csv(
        index=False, sep=case.separator, lineterminator="\n"
    )
