"""What the page's script is given: a little about every row, and details of those that it shows."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.mislabel.features.cards import Card
from exgrad.mislabel.findings import Findings

_NEIGHBOURS = 5
_SHOWN_DUPLICATES = 10  # of one group


class Selection(NamedTuple):
    suspects: list[int]  # the flagged ones first
    conflicts: list[list[int]]  # groups of duplicates whose labels differ, the most suspect first
    examples: list[int]  # all that are shown, as one of these, as a neighbour or in the audit

    @classmethod
    def of(cls, findings: Findings, limit: int) -> Self:
        ranking = findings.ranking
        ranking = ranking[np.argsort(~findings.flagged[ranking], kind="stable")]
        ranks = np.argsort(ranking)
        groups = sorted(findings.conflicts(), key=lambda group: ranks[group].min())[:limit]
        conflicts = [group[np.argsort(ranks[group])].tolist() for group in groups]
        suspects = ranking[:limit]
        shown = {*suspects.tolist(), *findings.neighbours[suspects, :_NEIGHBOURS].ravel().tolist()}
        shown.update(findings.audit_sample().examples.tolist())
        conflicts = [_each_label_first(findings, group) for group in conflicts]
        shown.update(example for group in conflicts for example in group[:_SHOWN_DUPLICATES])
        return cls(suspects.tolist(), conflicts, sorted(shown))


def _each_label_first(findings: Findings, group: list[int]) -> list[int]:
    """So that the few rows that are shown of a large group disagree."""
    repeats = pd.Series([findings.label_text(example) for example in group]).duplicated()
    return [group[place] for place in np.argsort(repeats.to_numpy(), kind="stable")]


def page_data(findings: Findings, selection: Selection, cards: Mapping[int, Card]) -> dict[str, Any]:
    assert findings.fingerprints is not None
    kind = _label_kind(findings)
    texts = [_label(findings, example) for example in range(len(findings.rows))]
    codes, distinct = pd.factorize(np.array(texts, dtype=object))
    column_lists: dict[tuple[str, ...], int] = {}
    details = {
        example: _content(findings, example, cards[example], column_lists) for example in selection.examples
    }
    judged = list({*selection.suspects, *(group[0] for group in selection.conflicts)})
    for example, verdict in zip(judged, _verdicts(findings, judged), strict=True):
        verdict["neighbours"] = [other for other in verdict["neighbours"] if other in details]
        details[example] |= verdict
    sample, fingerprints = findings.audit_sample(), "".join(findings.fingerprints)
    lines = findings.lines  # all the same in a JSON array without line breaks
    return {
        "source": findings.source,
        "labelKind": kind,
        "classes": [] if kind == "fixed" else findings.classes,
        "labelTexts": distinct.tolist(),
        "labelCodes": codes.tolist(),
        "fingerprints": fingerprints,
        # What Python was given may differ from any file, so --apply must not hold a file to its fingerprints.
        "fingerprintColumn": "fingerprint" if findings.apply_command else "input_fingerprint",
        "rows": _runs(findings.rows),
        "lines": _runs(lines) if lines is not None and lines[0] < lines[-1] else None,
        "lineWord": "sheet row" if str(findings.source).lower().endswith(".xlsx") else "line",
        "suspects": selection.suspects,
        "conflicts": selection.conflicts,
        "shownDuplicates": _SHOWN_DUPLICATES,
        "audit": {
            name: np.asarray(getattr(sample, name)).tolist() for name in ("examples", "strata", "sizes")
        },
        "details": details,
        "columnLists": list(column_lists),
        "typicalMargins": _typical_margins(findings, judged),
        "dataKey": hashlib.sha256(fingerprints.encode()).hexdigest()[:16],
        "earlierKey": _earlier_key(findings),
    }


def _label_kind(findings: Findings) -> str:
    if findings.task == "regression" and findings.labels.ndim == 1:
        return "number"
    return {"classification": "class", "multilabel": "set"}.get(findings.task, "fixed")


def _label(findings: Findings, example: int) -> str:
    """A sequence's most suspect token changes from run to run, so it is not the label that is decided on."""
    return "" if findings.task == "tokens" else findings.label_text(example)


def _runs(numbers: NDArray[Any]) -> list[list[int]]:
    """Where the numbers do not just count up: the position, and the number there."""
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[0]) != 1)
    return [[int(start), int(numbers[start])] for start in starts]


def _content(
    findings: Findings, example: int, card: Card, column_lists: dict[tuple[str, ...], int]
) -> dict[str, Any]:
    content: dict[str, Any] = {"picture": card.picture, "text": card.text, "hidden": card.hidden_fields}
    content["split"] = findings.splits and findings.splits[example]
    content = {name: value for name, value in content.items() if value}
    if card.fields:
        names, values = zip(*card.fields, strict=True)
        content |= {"columns": column_lists.setdefault(names, len(column_lists)), "values": values}
    return content


def _verdicts(findings: Findings, examples: list[int]) -> list[dict[str, Any]]:
    """What the model makes of these examples."""
    group_sizes = {example: len(group) for group in findings.duplicate_groups() for example in group.tolist()}
    decimals = _decimals(findings.labels) if _label_kind(findings) == "number" else None
    verdicts = []
    for example in examples:
        verdict = {
            "score": round(float(findings.scores[example]), 2),
            "flagged": bool(findings.flagged[example]),
            "neighbours": findings.neighbours[example, :_NEIGHBOURS].tolist(),
            "margins": _rounded(findings.margins[example]),
            "typical": int(findings.labels[example]) if findings.task == "classification" else 0,
        }
        if example in group_sizes:
            verdict["duplicates"] = group_sizes[example] - 1
        if against := findings.against.get(example):
            verdict["against"] = against._asdict()
        suggested = findings.suggested_text(example)
        if findings.positions is not None:
            verdict["remark"] = (
                f"At position {findings.positions[example]}, the target is {findings.label_text(example)}, "
                f"and the model expects {suggested}."
            )
        else:
            verdict["suggested"] = suggested if decimals is None else str(round(float(suggested), decimals))
        verdicts.append(verdict)
    return verdicts


def _decimals(values: NDArray[Any]) -> int:
    """How many decimals a suggestion gets: those of the labels, as far as their spread makes them matter."""
    spread = float(np.subtract(*np.quantile(values, [0.9, 0.1]))) or float(np.ptp(values)) or 1
    most = max(0, 4 - int(np.log10(spread)))
    return next((count for count in range(most) if np.allclose(values, values.round(count), 1e-7, 0)), most)


def _typical_margins(findings: Findings, examples: list[int]) -> dict[int, list[float]]:
    if findings.task != "classification":
        return {0: _rounded(np.median(findings.margins, axis=0))}
    return {
        int(label): _rounded(np.median(findings.margins[findings.labels == label], axis=0))
        for label in np.unique(findings.labels[examples])
    }


def _rounded(curve: NDArray[Any]) -> list[float]:
    return [float(f"{value:.3g}") for value in np.nan_to_num(curve)]


def _earlier_key(findings: Findings) -> str:
    """The key under which the pages of exgrad 0.1 kept this data's decisions in the browser."""
    names = json.dumps([findings.source, findings.classes]).encode()
    return hashlib.sha256(names + findings.rows.tobytes() + findings.labels.tobytes()).hexdigest()
