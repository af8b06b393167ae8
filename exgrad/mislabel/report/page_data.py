"""What the page's script is given: a little about every row, and details of those that it shows."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from exgrad.mislabel import fingerprints
from exgrad.mislabel.features.cards import Card
from exgrad.mislabel.features.pictures import ENLARGED_SIDE, thumbnail
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.report.results import annotator_records
from exgrad.mislabel.reranking import odds_model
from exgrad.mislabel.spot_check import AUDIT_SIZE, AuditSample, draw_sample

_NEIGHBOURS = 5
_SHOWN_DUPLICATES = 10  # of one group
_RESERVE = 2  # rows for each suspect
_RESERVE_SIDE, _NEIGHBOUR_SIDE = 224, 96
_LABEL_KINDS = {"classification": "class", "multilabel": "set"}


class Selection(NamedTuple):
    suspects: list[int]  # the flagged ones first
    reserve: list[int]  # those that may take their places as the page learns
    groups: list[list[int]]  # of duplicates whose labels or splits differ, the most suspect first
    judged: list[int]  # all of these that get a card
    audit: AuditSample
    examples: list[int]  # all that are shown, as one of these, as a neighbour or in the audit

    @classmethod
    def of(cls, findings: Findings, limit: int) -> Self:
        ranking = findings.ranking
        ranking = ranking[np.argsort(~findings.flagged[ranking], kind="stable")]
        ranks = np.argsort(ranking)
        faulty = {group[0]: group for group in findings.across_splits() + findings.conflicts()}.values()
        worst = sorted(faulty, key=lambda group: ranks[group].min())[:limit]
        groups = [_each_label_first(findings, group[np.argsort(ranks[group])].tolist()) for group in worst]
        suspects, rest = ranking[:limit], ranking[limit:]
        if findings.task == "classification":
            # A label that the model trusts may be the one that is often wrong, so each class gets its share.
            within = pd.Series(rest).groupby(findings.labels[rest]).cumcount() * len(findings.classes)
            rest = rest[np.argsort(np.minimum(np.arange(len(rest)), 2 * within.to_numpy()), kind="stable")]
        reserve = rest[: _RESERVE * limit]
        duplicates = [example for group in groups for example in group[:_SHOWN_DUPLICATES]]
        judged = np.unique([*suspects, *reserve, *duplicates])
        audit = draw_sample(findings.ranking, AUDIT_SIZE, findings.seed)
        neighbours = [findings.neighbours[suspects, :_NEIGHBOURS], findings.neighbours[reserve, :2]]
        shown = np.unique(np.concatenate([judged, audit.examples, *neighbours], axis=None))
        return cls(suspects.tolist(), reserve.tolist(), groups, judged.tolist(), audit, shown.tolist())


def _each_label_first(findings: Findings, group: list[int]) -> list[int]:
    """So that the few rows that are shown of a large group disagree."""
    repeats = pd.Series([findings.label_text(example) for example in group]).duplicated()
    return [group[place] for place in np.argsort(repeats.to_numpy(), kind="stable")]


def page_data(findings: Findings, selection: Selection, cards: Mapping[int, Card]) -> dict[str, Any]:
    assert findings.fingerprints is not None
    is_number = findings.task == "regression" and findings.labels.ndim == 1
    texts = findings.targets or [findings.label_text(example) for example in range(len(findings.rows))]
    codes, distinct = pd.factorize(np.array(texts, dtype=object))
    column_lists: dict[tuple[str, ...], int] = {}
    details = _details(findings, selection, cards, column_lists)
    lines = findings.lines  # all the same in a JSON array without line breaks
    return {
        "source": findings.source,
        "labelKind": "number" if is_number else _LABEL_KINDS.get(findings.task, "fixed"),
        "classes": findings.classes,
        "numberStyle": findings.number_style,
        "labelTexts": distinct.tolist(),
        "labelCodes": codes.tolist(),
        "fingerprints": "".join(findings.fingerprints),
        "repeatedShare": fingerprints.repeated_share(findings.fingerprints),
        "inputColumns": findings.input_columns,
        # What Python was given may differ from any file, so --apply must first find out what it was.
        "fingerprintColumn": "fingerprint" if findings.apply_command else "input_fingerprint",
        "rows": _runs(findings.rows),
        "lines": _runs(lines) if lines is not None and lines[0] < lines[-1] else None,
        "lineWord": "sheet row" if str(findings.source).lower().endswith(".xlsx") else "line",
        "suspects": selection.suspects,
        "reserve": selection.reserve,
        "groups": selection.groups,
        "shownDuplicates": _SHOWN_DUPLICATES,
        "audit": {name: values.tolist() for name, values in selection.audit._asdict().items()},
        "details": details,
        "annotators": annotator_records(findings),
        "columnLists": list(column_lists),
        "typicalMargins": _typical_margins(findings, selection.judged),
        "dataKey": fingerprints.of_data(findings.fingerprints),
        "reviewKey": fingerprints.of_data([*findings.fingerprints, *texts]),
        "earlierKey": _earlier_key(findings),
    }


def _runs(numbers: NDArray[Any]) -> list[list[int]]:
    """Where the numbers do not just count up: the position, and the number there."""
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[0]) != 1)
    return [[int(start), int(numbers[start])] for start in starts]


def _details(
    findings: Findings,
    selection: Selection,
    cards: Mapping[int, Card],
    column_lists: dict[tuple[str, ...], int],
) -> dict[int, dict[str, Any]]:
    """Of each example that is shown. Its columns' names stand once, in `column_lists`."""
    sides = dict.fromkeys(selection.judged, _RESERVE_SIDE)  # by example, for all that have a card
    sides |= dict.fromkeys([*selection.suspects, *selection.audit.examples], ENLARGED_SIDE)
    votes = findings.votes.of_items(selection.examples) if findings.votes else {}
    details: dict[int, dict[str, Any]] = {}
    for example in selection.examples:
        card = cards[example]
        content = {
            "picture": card.picture and thumbnail(card.picture, sides.get(example, _NEIGHBOUR_SIDE)),
            "text": card.text,
            "hidden": card.hidden_fields,
            "split": findings.splits and findings.splits[example],
            "votes": votes.get(example),
        }
        details[example] = {name: value for name, value in content.items() if value}
        if card.fields:
            names, values = zip(*card.fields, strict=True)
            details[example] |= {
                "columns": column_lists.setdefault(names, len(column_lists)),
                "values": values,
            }
        if findings.tags is not None and example in sides:
            details[example] |= {"words": card.words, "tags": findings.tags[example].tolist()}

    # What the model makes of those that are judged.
    group_sizes = {example: len(group) for group in findings.duplicate_groups() for example in group.tolist()}
    for example in selection.judged:
        shown = details[example]
        shown["score"] = round(float(findings.scores[example]), 2)
        shown["flagged"] = bool(findings.flagged[example])
        shown["neighbours"] = [n for n in findings.neighbours[example, :_NEIGHBOURS].tolist() if n in details]
        shown["margins"] = _rounded(findings.margins[example])
        shown["typical"] = int(findings.labels[example]) if findings.task == "classification" else 0
        if example in group_sizes:
            shown["duplicates"] = group_sizes[example] - 1
        if example in findings.against:
            shown["against"] = findings.against[example]
        if findings.task == "tokens":
            position = int(findings.signals["position"][example])
            shown["token"] = {"position": position, "expected": findings.suggested_text(example)}
        else:
            shown["suggested"] = findings.suggested_text(example)
    prior, features = odds_model(findings, list(sides))
    for example, odds, row in zip(sides, prior.round(6), sparse.csr_matrix(features), strict=True):
        details[example]["model"] = [odds, row.indices.tolist(), row.data.round(3).tolist()]
    return details


def _typical_margins(findings: Findings, examples: list[int]) -> dict[int, list[float]]:
    if findings.task != "classification":
        return {0: _rounded(np.median(findings.margins, axis=0))}
    labels = np.unique(findings.labels[examples]).tolist()
    return {
        label: _rounded(np.median(findings.margins[findings.labels == label], axis=0)) for label in labels
    }


def _rounded(curve: NDArray[Any]) -> list[float]:
    return [float(f"{value:.3g}") for value in np.nan_to_num(curve)]


def _earlier_key(findings: Findings) -> str:
    """The key under which the pages of exgrad 0.1 kept this data's decisions in the browser."""
    names = json.dumps([findings.source, findings.classes]).encode()
    return hashlib.sha256(names + findings.rows.tobytes() + findings.labels.tobytes()).hexdigest()
