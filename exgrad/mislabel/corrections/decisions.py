"""Reading decisions.csv, and the labels that it names."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import ReadOptions
from exgrad.mislabel.files.dataset import Dataset
from exgrad.mislabel.files.delimited import read_delimited
from exgrad.mislabel.files.names import fold, tidy
from exgrad.mislabel.findings import some
from exgrad.mislabel.fingerprints import abridged
from exgrad.mislabel.label_sets import split_labels
from exgrad.mislabel.report.results import as_cell

Label = str | float | frozenset[str]  # a class, a value or a set of classes
_COLUMNS = ["row", "label", "decision", "new_label"]
_DOWNLOADED = re.compile(rb"row,label,decision,new_label,(input_)?fingerprint\s*")
# Browsers name further downloads "decisions (1).csv", "decisions(1).csv" or "decisions-1.csv".
_NUMBERED = re.compile(r"^(.*?)(?:(?: ?\(|-)(\d{1,2})\)?)?\Z", re.DOTALL)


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


def read_decisions(path: Path) -> list[Decision]:
    if not path.is_file():
        raise ExgradError(
            f"{path} does not exist. Download decisions.csv from the report, and pass its path to --apply."
        )
    if _DOWNLOADED.fullmatch(path.read_bytes()):  # every decision was taken back
        return []
    file = read_delimited(path, ReadOptions(as_text=True))
    table = file.inputs.rename(columns=lambda name: fold(name).replace(" ", "_")).assign(
        label=file.answers["stored"]
    )
    if missing := [name for name in _COLUMNS if name not in table]:
        raise ExgradError(
            f"{path} has no column {some(missing)}, so it is not a list of decisions. Download decisions.csv "
            f"from the report, or write one with the columns {', '.join(_COLUMNS)}."
        )
    columns = table.loc[:, ~table.columns.duplicated()].reindex(columns=Decision._fields, fill_value="")
    decisions = [Decision(*map(tidy, line)) for line in columns.drop(file.void).itertuples(index=False)]
    return [made for made in decisions if made.decision]


def later_downloads(path: Path) -> list[Path]:
    """The files beside `path` that may be newer decisions, the newest first."""

    def time(file: Path) -> float:
        """Files that were copied together have about the same time, so the number in the name counts too."""
        return float(file.stat().st_mtime + int(_NUMBERED.findall(file.stem)[0][1] or 0))

    names, later = {"decisions", _NUMBERED.findall(path.stem)[0][0]}, []
    for other in filter(Path.is_file, path.parent.glob("*.csv")):
        with suppress(OSError), other.open("rb") as file:
            is_download = _NUMBERED.findall(other.stem)[0][0] in names or _DOWNLOADED.match(file.read(60))
            later += [other] if is_download and time(other) > time(path) else []
    return sorted(later, key=time, reverse=True)


class DataLabels:
    """Each row's label, and the same reading of those in decisions.csv. A row without one has ""."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.task = data, data.options.task
        firsts = data.answers.drop_duplicates("item").set_index("item")[["text", "label"]]
        by_row = firsts.reindex(range(len(data.inputs)), fill_value="")
        self.cells: list[str] = by_row["text"].map(tidy).tolist()
        self.values: list[Label] = list(map(self.as_value, by_row["label"]))
        labels = set(data.answers["label"]) - {""}
        self.classes = {name for label in labels for name in _classes_in(self.as_value(label))}

    def as_value(self, label: str) -> Label:
        return frozenset(split_labels(label)) if self.task == "multilabel" else label

    def read(self, text: str) -> Label:
        is_guarded = text.startswith("'") and as_cell(text) != text
        if is_guarded and (text[1:] in self.classes or text not in self.classes):
            text = text[1:]
        try:
            return float(text.replace(",", ".")) if self.task == "regression" else self.as_value(text)
        except ValueError:
            return text

    def is_label_of(self, row: int, text: str) -> bool:
        label, value = self.read(text), self.values[row]
        if self.data.has_votes:  # the file does not hold the consensus, but the fingerprint covers the votes
            return value != "" and label in self.classes
        if isinstance(label, float) and isinstance(value, float):
            return math.isclose(label, value, rel_tol=2e-7)  # float32 and spreadsheets cut the last digits
        return label == value or label == abridged(" ".join(split_labels(self.cells[row])).split())

    def objection(self, label: Label) -> str | None:
        """Why the data cannot take this as a new label."""
        if self.task == "regression":
            is_number = isinstance(label, float) and math.isfinite(label)
            return None if is_number else "which is not a number. Write it like 1234.5."
        if _classes_in(label) <= self.classes:
            return None
        return (
            f"which is not a class of the data. Choose among {some(sorted(self.classes), 30)}, or pass the "
            "--task that the report was made with."
        )


def _classes_in(label: Label) -> frozenset[str]:
    return label if isinstance(label, frozenset) else frozenset([label] if isinstance(label, str) else [])
