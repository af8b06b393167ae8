"""Finding the row of the data that each decision is about, or stopping if that is not certain."""

import math
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.corrections.decisions import DataLabels, Decision
from exgrad.mislabel.corrections.inputs import as_python_had_them
from exgrad.mislabel.findings import some

_FINGERPRINT = re.compile(r"^(.*?)(?:-([1-9]\d*)-of-([1-9]\d*))?\Z", re.DOTALL)
_LOAD = "Or load them into a report on this file, which takes those that fit, and download them again."
_FROM_PYTHON = (
    "Write the report with the file's own values, as X or as examples=. Or, if Python had just these rows in "
    "this order, delete the column input_fingerprint to go by row number."
)


def find_rows(path: Path, decisions: list[Decision], labels: DataLabels) -> dict[Decision, int]:
    rows = {
        made: _row_by_number(path, made, labels)
        for made in decisions
        if not (made.fingerprint or made.input_fingerprint)
    }
    if named := {made: made.fingerprint for made in decisions if made.fingerprint}:
        rows |= _rows_by_content(path, named, labels, labels.data.fingerprints, _LOAD)
    if named := {made: made.input_fingerprint for made in decisions if made not in rows}:
        wanted = [name.lower()[: fingerprints.LENGTH] for name in named.values()]
        forms = as_python_had_them(labels.data, [made.input_columns for made in named if made.input_columns])
        contents = next((form for form in forms if np.isin(form, wanted).any()), None)
        if contents is None:
            return rows | _rows_by_label(path, list(named), labels)
        rows |= _rows_by_content(path, named, labels, contents, _FROM_PYTHON)
    return rows


def _row_by_number(path: Path, made: Decision, labels: DataLabels) -> int:
    if not 0 <= made.number < len(labels.values):
        raise ExgradError(
            f"{path} names row {made.row!r}, but the data has rows 0 to {len(labels.values) - 1}. "
            "Apply decisions to the file that they were made for."
        )
    if made.label != labels.cells[made.number] and not labels.is_label_of(made.number, made.label):
        raise _other_label(path, made, labels.cells[made.number])
    return made.number


def _rows_by_label(path: Path, decisions: list[Decision], labels: DataLabels) -> dict[Decision, int]:
    """For inputs that the file does not hold, such as scaled ones. A label that no other row has still tells."""
    counts, size = Counter(labels.values), len(labels.values)
    agree = all(0 <= made.number < size and labels.is_label_of(made.number, made.label) for made in decisions)
    if agree and not labels.data.has_votes:
        chances = [(counts[labels.values[row]] - 1) / size for row in {made.number for made in decisions}]
        # Downloads that name no data were promised to go by number, and many labels do not agree by chance.
        if not any(chances) or (not decisions[0].data and math.prod(chances) < 1e-6):
            return {made: made.number for made in decisions}
    raise ExgradError(
        f"{path} is from a report that was written from Python, on inputs that this file does not hold, so "
        f"there is no telling which rows were meant. {_FROM_PYTHON}"
    )


def _rows_by_content(
    path: Path, named: dict[Decision, str], labels: DataLabels, contents: NDArray[Any], remedy: str
) -> dict[Decision, int]:
    """A fingerprint ending in -2-of-3 means the second row with that content and label, among three with
    that content. Once one of them is gone, there is no telling which was meant."""
    labelled = np.array([value != "" for value in labels.values])
    parsed = {made: _FINGERPRINT.findall(name.lower())[0] for made, name in named.items()}
    copies: dict[str, list[int]] = defaultdict(list)
    for row in np.flatnonzero(labelled & np.isin(contents, [name for name, *_ in parsed.values()])).tolist():
        copies[contents[row]].append(row)

    @cache
    def holders(name: str, label: str, any_label: bool) -> list[int]:
        return [row for row in copies[name] if any_label or labels.is_label_of(row, label)]

    absent = [made.row for made, (name, _, count) in parsed.items() if len(copies[name]) < int(count or 1)]
    if absent:
        raise ExgradError(
            f"{len(absent):,} of the {len(named):,} decisions in {path} are about rows whose content the data "
            f"does not have (rows {some(absent)} of the report): they were made for other data, or those rows "
            "have changed or gone, or the report read the file with other options, such as --annotator. Apply them "
            f"to the file that they were made for, with the report's options. {_LOAD}"
        )
    rows, unsure = {}, []
    for made, (name, copy, _) in parsed.items():
        candidates = holders(name, made.label, not (made.label or made.fingerprint or made.data))
        if int(copy or 1) > len(candidates):
            raise _other_label(path, made, labels.cells[copies[name][0]])
        rows[made] = candidates[int(copy or 1) - 1]
        if len(candidates) > 1 and len(set(labels.data.fingerprints[candidates])) > 1:
            unsure.append(made.row)  # they differ in a column that the report did not have

    key = fingerprints.of_data(contents[np.unique(labels.data.counted["item"])])
    if all(made.data == key if made.data else made.number == row for made, row in rows.items()):
        return rows
    if unsure or fingerprints.repeated_share(contents[labelled]) ** len(copies) > fingerprints.BY_CHANCE:
        raise ExgradError(
            f"{path} was made for other data, or for these rows in another order, and too many rows are alike to "
            f"tell which were meant (rows {some(unsure or [made.row for made in rows])} of the report). Apply "
            f"the decisions to the file that they were made for. {remedy}"
        )
    return rows


def _other_label(path: Path, made: Decision, present: str) -> ExgradError:
    return ExgradError(
        f"{path} says that row {made.row} is labelled {made.label!r}, but it is labelled {present!r}: the data "
        "has changed or is corrected already, or a spreadsheet rewrote the label. Apply decisions to the file "
        "that they were made for, with the report's --label, --task and --decimal."
    )
