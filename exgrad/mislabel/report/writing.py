"""report.html: one file with the overview, the data of the review, and the script that shows it."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from exgrad.mislabel.features.cards import Card
from exgrad.mislabel.features.examples import Examples
from exgrad.mislabel.findings import Against, Findings
from exgrad.mislabel.report.page_data import Selection, page_data
from exgrad.mislabel.report.results import summarise, write_results

MAX_SUSPECTS = 500
_MAX_CONFUSIONS = 50


def write_report(folder: Path, findings: Findings, cards: Mapping[int, Card], max_suspects: int) -> None:
    environment = Environment(
        loader=PackageLoader("exgrad.mislabel.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format}
    environment.policies["json.dumps_kwargs"] = {
        "separators": (",", ":"),
        "allow_nan": False,
        "ensure_ascii": False,
    }
    page = environment.get_template("report.html").render(
        summary=summarise(findings),
        command=findings.apply_command,
        histogram=_histogram(findings),
        confusions=_confusions(findings),
        data=page_data(findings, Selection.of(findings, max_suspects), cards),
    )
    write_results(folder, findings, page)


def shown_examples(findings: Findings, max_suspects: int) -> list[int]:
    """The examples that the page needs cards for."""
    return Selection.of(findings, max_suspects).examples


def make_cards(findings: Findings, examples: Examples, max_suspects: int) -> dict[int, Card]:
    wanted = shown_examples(findings, max_suspects)
    marked = [name for example in wanted for name in findings.against.get(example, Against()).columns]
    return examples.cards(wanted, marked)


def _histogram(findings: Findings, bins: int = 48) -> list[tuple[Any, ...]]:
    """Bars on a square-root scale, on which a thin tail of suspects still shows."""
    counts, edges = np.histogram(findings.scores, bins)
    flagged, _ = np.histogram(findings.scores[findings.flagged], edges)
    heights = np.sqrt(counts / counts.max())
    return list(zip(counts, flagged, heights, heights * flagged / np.maximum(counts, 1), strict=True))


def _confusions(findings: Findings) -> list[dict[str, Any]]:
    """The commonest corrections among the flagged rows, with the values of the two filters that find them."""
    names, given, suggested = (
        findings.classes,
        findings.labels[findings.flagged],
        findings.suggested[findings.flagged],
    )
    pairs: Counter[tuple[Any, Any, str]] = Counter()
    if findings.task == "classification":
        pairs.update((a, b, f"{names[a]} → {names[b]}") for a, b in zip(given, suggested, strict=True))
    elif findings.task == "multilabel":
        pairs.update((a, f"-{a}", f"{names[a]} does not belong") for a in np.nonzero(given & ~suggested)[1])
        pairs.update((f"-{b}", b, f"{names[b]} is missing") for b in np.nonzero(suggested & ~given)[1])
    return [
        {"label": label, "suggested": suggestion, "text": text, "rows": rows}
        for (label, suggestion, text), rows in pairs.most_common(_MAX_CONFUSIONS)
    ]
