"""Decisions that e6a0c2d left in a browser, or downloaded, open whole.

Chromium's storage and the downloads in e6a0c2d/review/ come from that commit's reports on the data below.
"""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from exgrad.mislabel import MislabelDetector, Tracker
from tests.mislabel.conftest import exgrad  # noqa: F401
from tests.mislabel.report.conftest import reader, readers  # noqa: F401

FOLDER = Path(__file__).parent / "e6a0c2d" / "review"
PETS = pd.read_csv(FOLDER / "pets.csv", dtype={"id": str})
DECIDED = {
    "command": {4: "relabel", 9: "keep", 11: "drop", 28: "drop"},
    "detector": {4: "relabel", 28: "drop"},
    "tokens": {2: "drop", 5: "keep"},
}


@pytest.mark.parametrize("kind", DECIDED)
def test_a_browsers_decisions_open_whole_and_stay_as_they_are(kind, reader, exgrad, tmp_path):  # noqa: F811
    if kind == "command":
        exgrad("mislabels", FOLDER / "pets.csv", "--out", tmp_path)
    elif kind == "detector":
        MislabelDetector(0, checkpoints=2).fit(PETS[["weight", "height"]], PETS["label"]).write_report(
            tmp_path
        )
    else:
        ids = torch.arange(60).reshape(12, 5) % 13
        tracker = Tracker(nn.Embedding(13, 3), (ids, ids % 3), task="tokens")
        tracker.record()
        tracker.write_report(tmp_path)
    held = json.loads((FOLDER / "browser.json").read_text())[kind]
    reader.open(tmp_path).run("Object.assign(localStorage, arguments[0])", held)

    pending = {"command": "1 change not downloaded", "detector": "All downloaded"}
    assert reader.open(tmp_path).text("#saved") == pending.get(kind, "2 changes not downloaded")
    assert {int(line[0]): line[2] for line in reader.download()} == DECIDED[kind]
    reader.view("decisions")
    reader.click(".clear")
    assert reader.open(tmp_path).decided() == len(DECIDED[kind]) - 1
    assert held.items() <= reader.run("return {...localStorage}").items()


@pytest.mark.parametrize("name", ["decisions.csv", "python-decisions.csv"])
def test_downloads_apply(name, exgrad, tmp_path):  # noqa: F811
    (tmp_path / name).write_bytes((FOLDER / name).read_bytes())
    exgrad("mislabels", FOLDER / "pets.csv", "--apply", tmp_path / name, "--out", tmp_path)
    expected = PETS.drop(28)
    expected.loc[4, "label"] = "cat"
    assert (tmp_path / "pets.corrected.csv").read_text() == expected.to_csv(index=False, lineterminator="\n")
