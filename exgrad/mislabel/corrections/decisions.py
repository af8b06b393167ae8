"""Reading decisions.csv, and finding the row of the data that each decision is about."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.copies.edits import Edits, Label
from exgrad.mislabel.files.delimited import read_delimited
from exgrad.mislabel.files.names import fold, tidy
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.targets import read_numbers
from exgrad.mislabel.findings import some
from exgrad.mislabel.fingerprints import LENGTH
from exgrad.mislabel.label_sets import split_labels
from exgrad.mislabel.report.results import as_cell

_COLUMNS = ["row", "label", "decision", "new_label"]
_FINGERPRINT = re.compile(rf"([a-z]{{{LENGTH}}})(?:-([1-9]\d*)-of-([1-9]\d*))?")


class Decision(NamedTuple):
    """A line of the file."""

    row: str
    label: str
    decision: str
    new_label: str
    fingerprint: str


class DataLabels:
    """The data's labels, and the same reading of those in decisions.csv. A row without one has ""."""

    def __init__(self, cells: list[str], options: ReadOptions, delimiter: str | None = None) -> None:
        self.task, self.cells = options.task, [tidy(cell) for cell in cells]
        self.values: list[Label]
        if self.task == "regression":
            numbers = read_numbers(cells, options.decimal, delimiter).tolist()
            self.values = [number if math.isfinite(number) else "" for number in numbers]
        elif self.task == "multilabel":
            self.values = [frozenset(split_labels(cell)) for cell in self.cells]
        else:
            self.values = list(self.cells)
        self.classes = {name for value in set(self.values) for name in _classes_in(value)}

    def read(self, text: str) -> Label:
        is_guarded = text.startswith("'") and as_cell(text) != text
        if is_guarded and (text[1:] in self.classes or text not in self.classes):
            text = text[1:]
        if self.task == "multilabel":
            return frozenset(split_labels(text))
        try:
            return float(text.replace(",", ".")) if self.task == "regression" else text
        except ValueError:
            return text

    def is_label_of(self, row: int, text: str) -> bool:
        label, value = self.read(text), self.values[row]
        if isinstance(label, float) and isinstance(value, float):
            return math.isclose(label, value, rel_tol=1e-7)  # scores.csv and spreadsheets cut the last digits
        return label == value

    def objection(self, label: Label) -> str | None:
        """Why the data cannot take this as a new label."""
        if self.task == "regression":
            is_number = isinstance(label, float) and math.isfinite(label)
            return None if is_number else "which is not a number. Write it like 1234.5."
        if label != "" and _classes_in(label) <= self.classes:
            return None
        return (
            f"which is not a class of the data. Choose among {some(sorted(self.classes), 30)}, or pass the "
            "--task that the report was made with."
        )


def _classes_in(label: Label) -> frozenset[str]:
    return (
        label
        if isinstance(label, frozenset)
        else frozenset([label] if isinstance(label, str) and label else [])
    )


def read_decisions(path: Path) -> list[Decision]:
    if not path.is_file():
        raise ExgradError(
            f"{path} does not exist. Download decisions.csv from the report, and pass its path to --apply."
        )
    file = read_delimited(path, ReadOptions(label="label"), as_text=True)
    table = file.features.rename(columns=lambda name: fold(name).replace(" ", "_")).assign(label=file.labels)
    if missing := [name for name in _COLUMNS if name not in table]:
        raise ExgradError(
            f"{path} has no column {some(missing)}, so it is not a list of decisions. Download decisions.csv "
            f"from the report, or write one with the columns {', '.join(_COLUMNS)}."
        )
    columns = table.loc[:, ~table.columns.duplicated()].reindex(columns=Decision._fields, fill_value="")
    return [Decision(*map(tidy, line)) for line in columns.itertuples(index=False)]


def edits_for(
    path: Path, labels: DataLabels, fingerprints: Callable[[], NDArray[Any]]
) -> tuple[Edits, list[str]]:
    """What the decisions in `path` change, and notes. All must fit the data, or none is taken."""
    decisions = read_decisions(path)
    by_content = [decision for decision in decisions if decision.fingerprint]
    by_number = [decision for decision in decisions if not decision.fingerprint]
    rows = _rows_by_content(path, by_content, labels, fingerprints()) if by_content else []
    moved = sum(str(row) != made.row.removesuffix(".0") for row, made in zip(rows, by_content, strict=True))
    rows += [_row_by_number(path, decision, labels) for decision in by_number]

    outcomes: dict[int, Label | None] = {}
    for row, decision in zip(rows, by_content + by_number, strict=True):
        if decision.decision:
            outcome = _outcome(path, decision, labels, labels.values[row])
            if outcomes.setdefault(row, outcome) != outcome:
                raise ExgradError(f"{path} has two different decisions for row {row}. Delete one of them.")
    dropped = frozenset(row for row, outcome in outcomes.items() if outcome is None)
    if len(dropped) == len(labels.values):
        raise ExgradError(f"{path} drops every row, so nothing would be left. Keep at least one.")
    changed = {row: new for row, new in outcomes.items() if new is not None and new != labels.values[row]}

    notes = [f"Rows that have moved since the report, and were found by their content: {moved:,}."] * bool(
        moved
    )
    if by_number:
        notes.append(
            f"Decisions without a fingerprint, checked by row number and label only: {len(by_number):,}."
        )
    return Edits(changed, dropped), notes


def _outcome(path: Path, made: Decision, labels: DataLabels, present: Label) -> Label | None:
    """The row's label from now on, or None if it is dropped."""
    match fold(made.decision):
        case "keep":
            return present
        case "drop":
            return None
        case "relabel":
            new = labels.read(made.new_label)
            if objection := labels.objection(new):
                raise ExgradError(f"{path} relabels row {made.row} as {made.new_label!r}, {objection}")
            return new
    raise ExgradError(
        f"{path} has the decision {made.decision!r} for row {made.row}. Write 'keep', 'relabel' or 'drop'."
    )


def _row_by_number(path: Path, made: Decision, labels: DataLabels) -> int:
    digits = made.row.removesuffix(".0")
    if not digits.isdecimal() or int(digits) >= len(labels.values):
        raise ExgradError(
            f"{path} names row {made.row!r}, but the data has rows 0 to {len(labels.values) - 1}. "
            "Apply decisions to the file that they were made for."
        )
    row = int(digits)
    if made.label != labels.cells[row] and not labels.is_label_of(row, made.label):
        raise _other_label(path, made, labels.cells[row])
    return row


def _rows_by_content(
    path: Path, decisions: list[Decision], labels: DataLabels, fingerprints: NDArray[Any]
) -> list[int]:
    """A fingerprint ending in -2-of-3 means the second row with that content and label, among three with
    that content. Once one of them is gone, there is no telling which was meant."""
    parsed = [_FINGERPRINT.fullmatch(made.fingerprint.lower()) for made in decisions]
    copies: dict[str, list[int]] = defaultdict(list)
    for row in np.flatnonzero(np.isin(fingerprints, [match[1] for match in parsed if match])).tolist():
        if labels.values[row] != "":
            copies[fingerprints[row]].append(row)

    def is_present(match: re.Match[str] | None) -> bool:
        return match is not None and len(copies[match[1]]) >= int(match[3] or 1)

    @cache
    def holders(fingerprint: str, label: str) -> list[int]:
        return [row for row in copies[fingerprint] if labels.is_label_of(row, label)]

    if absent := [made.row for made, match in zip(decisions, parsed, strict=True) if not is_present(match)]:
        raise ExgradError(
            f"{len(absent):,} of the {len(decisions):,} decisions in {path} are about rows whose content the "
            f"data does not have (rows {some(absent)} of the report): they were made for other data, or those "
            "rows have changed or gone. Apply them to the file that they were made for. Or load them into a "
            "report on this file, which takes those that still fit, and download them again."
        )
    rows = []
    for made, match in zip(decisions, filter(None, parsed), strict=True):
        candidates, copy = holders(match[1], made.label), int(match[2] or 1)
        if copy > len(candidates):
            raise _other_label(path, made, labels.cells[copies[match[1]][0]])
        rows.append(candidates[copy - 1])
    return rows


def _other_label(path: Path, made: Decision, present: str) -> ExgradError:
    return ExgradError(
        f"{path} says that row {made.row} is labelled {made.label!r}, but it is labelled {present!r}: the data "
        "has changed or is corrected already, or a spreadsheet rewrote the label. Apply decisions to the file "
        "that they were made for, with the report's --label and --task."
    )
