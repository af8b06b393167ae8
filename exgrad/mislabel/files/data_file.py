"""What every reader is given and returns. Each format's module both reads it and writes its corrected copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd


class ReadOptions(NamedTuple):
    """The command's options of these names."""

    label: str | None = None
    annotator: str | None = None
    item: str | None = None
    task: str = "classification"
    ignore: Sequence[str] = ()
    header: bool = True
    sheet: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    as_text: bool = False  # no option: leaves even a CSV's plain numbers as they are spelled

    @property
    def label_column(self) -> str:
        return self.label or "label"


class Edits(NamedTuple):
    """How a corrected copy differs from its original."""

    cells: list[tuple[int, str, Any]]  # the row, the column, and what to store there
    dropped: frozenset[int]
    notes: list[str]  # to which a writer may add


@dataclass
class DataFile:
    """A file or a folder as it is stored. Without `answers`, they are taken out of the table `inputs`."""

    inputs: Any  # a DataFrame, an array, or a Series of pictures by their names
    label_names: list[str]  # one, or one for each annotator
    write: Callable[[Path, Edits], object]
    notes: list[str] = field(default_factory=list)
    lines: list[int] | None = None  # where each row begins in the file or the sheet, from 1
    void: set[int] = field(default_factory=set)  # rows that have no label, whatever their cells say
    delimiter: str | None = None
    splits: list[str] | None = None
    answers: Any = (
        None  # a DataFrame of the labels' cells: row, column, stored value and, for votes, annotator
    )

    def __post_init__(self) -> None:
        if self.answers is None:
            self.answers = answers_in({name: self.inputs.pop(name) for name in self.label_names})


def answers_in(columns: dict[str, Any]) -> pd.DataFrame:
    """From the stored values of the label's column, or of a column per annotator."""
    stored = {name: pd.Series(list(values), dtype=object) for name, values in columns.items()}
    answers = pd.concat(stored, names=["column", "row"]).reset_index(name="stored")
    return answers.assign(annotator=answers["column"]) if len(columns) > 1 else answers
