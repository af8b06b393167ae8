"""The page of a file with several annotators."""

import pandas as pd

from tests.mislabel.problems import blobs
from tests.mislabel.report.test_decisions_file import paste


def test_a_card_shows_who_voted_what_and_keeping_settles_the_item(reader, report, exgrad, monkeypatch):
    inputs, _, truth = blobs(30, wrong=[])
    items = pd.DataFrame(inputs.round(3), columns=list("abcd")).assign(label=truth)
    table = pd.concat([items.assign(who=name) for name in ("ann", "<b>bo</b>", "cy")], ignore_index=True)
    table.loc[34, "label"] = 2
    page = reader.open(folder := report(table, "--annotator", "who"))
    assert page.texts('[data-row="4"] .votes li') == ["1 (2): ann, cy", "2 (1): <b>bo</b>"]
    assert page.texts("#annotators td")[:2] == ["<b>bo</b>", "30"]
    page.click('[data-row="4"] [value=keep]')
    paste(page, exgrad, monkeypatch)
    table.loc[34, "label"] = 1
    assert (folder / "train.corrected.csv").read_text() == table.to_csv(index=False)
