"""Writing report.html, which holds the overview, the review's data and its script, and the files beside it."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from exgrad.atomic import replacing
from exgrad.mislabel.features.cards import Card
from exgrad.mislabel.features.examples import Examples
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.report.page_data import Selection, page_data
from exgrad.mislabel.report.results import RESULT_FILES, score_table, summarise

MAX_SUSPECTS = 500
_MAX_CONFUSIONS = 50
_COMPACT_JSON = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}


def write_report(folder: Path, findings: Findings, cards: Mapping[int, Card], max_suspects: int) -> None:
    environment = Environment(
        loader=PackageLoader("exgrad.mislabel.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format}
    environment.policies["json.dumps_kwargs"] = _COMPACT_JSON
    summary = summarise(findings)
    page = environment.get_template("report.html").render(
        summary=summary,
        command=findings.apply_command,
        histogram=_histogram(findings),
        confusions=_confusions(findings),
        data=page_data(findings, Selection.of(findings, max_suspects), cards),
    )
    scores = score_table(findings).to_csv(index=False, float_format="%.8g", lineterminator="\r\n")
    contents = (page, json.dumps(summary, indent=2, allow_nan=False) + "\n", scores)
    with replacing(*(folder / name for name in RESULT_FILES)) as drafts:
        for draft, content in zip(drafts, contents, strict=True):
            draft.write_bytes(content.encode(errors="replace"))


def make_cards(findings: Findings, examples: Examples, max_suspects: int) -> dict[int, Card]:
    wanted = Selection.of(findings, max_suspects).examples
    marked = [name for row in wanted if row in findings.against for name in findings.against[row]["columns"]]
    return examples.cards(wanted, marked)


def _histogram(findings: Findings, bins: int = 48) -> list[tuple[Any, ...]]:
    """Bars on a square-root scale, on which a thin tail of suspects still shows."""
    counts, edges = np.histogram(findings.scores, bins)
    flagged, _ = np.histogram(findings.scores[findings.flagged], edges)
    heights = np.sqrt(counts / counts.max())
    return list(zip(counts, flagged, heights, heights * flagged / np.maximum(counts, 1), strict=True))


def _confusions(findings: Findings) -> list[tuple[tuple[Any, Any, str], int]]:
    """The commonest corrections among the flagged rows: the two filters that find each, its text, and its count."""
    names = findings.classes
    given, suggested = findings.labels[findings.flagged], findings.suggested[findings.flagged]
    pairs: Counter[tuple[Any, Any, str]] = Counter()
    if findings.task == "classification":
        pairs.update((a, b, f"{names[a]} → {names[b]}") for a, b in zip(given, suggested, strict=True))
    elif findings.task == "multilabel":
        pairs.update((a, f"-{a}", f"{names[a]} does not belong") for a in np.nonzero(given & ~suggested)[1])
        pairs.update((f"-{b}", b, f"{names[b]} is missing") for b in np.nonzero(suggested & ~given)[1])
    return pairs.most_common(_MAX_CONFUSIONS)
