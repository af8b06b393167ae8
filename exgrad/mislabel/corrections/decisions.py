"""Reading decisions.csv, and the labels that it names."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.copies.edits import Label
from exgrad.mislabel.files.delimited import read_delimited
from exgrad.mislabel.files.names import fold, tidy
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.targets import read_numbers
from exgrad.mislabel.findings import some
from exgrad.mislabel.fingerprints import abridged
from exgrad.mislabel.label_sets import split_labels
from exgrad.mislabel.report.results import as_cell

_COLUMNS = ["row", "label", "decision", "new_label"]
DOWNLOADED = re.compile(rb"row,label,decision,new_label,(input_)?fingerprint\s*")


class Decision(NamedTuple):
    """A line of the file."""

    row: str
    label: str
    decision: str
    new_label: str
    fingerprint: str
    input_fingerprint: str
    data: str
    input_columns: str

    @property
    def number(self) -> int:
        digits = self.row.removesuffix(".0")
        return int(digits) if digits.isdecimal() else -1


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
            return math.isclose(label, value, rel_tol=2e-7)  # float32 and spreadsheets cut the last digits
        return label == value or label == abridged(" ".join(split_labels(self.cells[row])).split())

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
    if DOWNLOADED.fullmatch(path.read_bytes()):  # every decision was taken back
        return []
    file = read_delimited(path, ReadOptions(label="label"), as_text=True)
    table = file.features.rename(columns=lambda name: fold(name).replace(" ", "_")).assign(label=file.labels)
    if missing := [name for name in _COLUMNS if name not in table]:
        raise ExgradError(
            f"{path} has no column {some(missing)}, so it is not a list of decisions. Download decisions.csv "
            f"from the report, or write one with the columns {', '.join(_COLUMNS)}."
        )
    columns = table.loc[:, ~table.columns.duplicated()].reindex(columns=Decision._fields, fill_value="")
    decisions = [Decision(*map(tidy, line)) for line in columns.itertuples(index=False)]
    return [made for made in decisions if made.decision]
