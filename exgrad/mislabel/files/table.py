"""What the readers of tables share: finding the header and the label, and the form of their result."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.text_file import Span, TextFile
from exgrad.mislabel.files.token_labels import labels_of_tokens, names_tokens
from exgrad.mislabel.findings import some
from exgrad.mislabel.label_sets import join_labels

HEAD_ROWS = 60  # the header is looked for among so many
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_SENTENCE = re.compile(r"\S+(\s+\S+){4,}")


class MissingLabels(ExgradError):
    """A table lacks the label's column."""


class Vote(NamedTuple):
    row: int
    annotator: str
    value: Any
    column: str  # in JSON, the dotted way to it


class TableFile(NamedTuple):
    """A table as it is stored, and where each of its rows lies."""

    format: str  # delimited, json_lines, json_array, fasttext, arff, parquet or workbook
    features: pd.DataFrame  # every column but the label
    label_values: list[Any]
    labels: list[str]  # the same as text, empty where there is none
    label_name: str
    label_place: int
    notes: list[str]
    lines: list[int] | None = None  # where each row begins in the file or the sheet, from 1
    file: TextFile | None = None
    spans: Sequence[Span] = ()
    delimiter: str | None = None
    quote: str = '"'  # empty where quotes are mere text
    sheet: str | None = None
    columns: Sequence[str] = ()  # the names of all, in the file's order
    votes: Sequence[Vote] = ()  # if a row's labels are not just the one in the label's column
    unlabelled: frozenset[int] = frozenset()  # rows whose label the file itself marks as void
    wrap: Callable[[Any], Any] | None = None  # from a label like those in `label_values` to what is stored
    parts: Sequence[tuple[Path, Any]] = ()  # the files and their tables, if this one is a folder's


def split_off_labels(
    format: str, table: pd.DataFrame, place: int, notes: list[str], **layout: Any
) -> TableFile:
    name, layout["columns"] = table.columns[place], list(table.columns)
    values = table.iloc[:, place].tolist()
    table = table.iloc[:, np.arange(table.shape[1]) != place]
    return TableFile(format, table, values, list(map(label_text, values)), name, place, notes, **layout)


def label_text(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return join_labels([label_text(item) for item in value])
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if pd.isna(value):
        return ""
    # A column of whole numbers turns into floats once it has a gap.
    return str(int(value) if isinstance(value, float | np.floating) and float(value).is_integer() else value)


def has_label(row: Sequence[Any], label: str) -> bool:
    """Whether a header has the label's column, or the first of several that are named with commas."""
    return not {fold(label), fold(label.split(",")[0])}.isdisjoint(map(fold, row))


def find_label(names: Sequence[str], wanted: str, path: Path, hint: str = "") -> int:
    exact = [place for place, name in enumerate(names) if name.strip() == wanted.strip()]
    places = exact or [place for place, name in enumerate(names) if fold(name) == fold(wanted)]
    if not places and "," in wanted:  # a column per annotator, of which this is the first
        return find_label(names, wanted.split(",")[0], path, hint)
    if not places and wanted == "label" and names_tokens(names):
        raise ExgradError(
            f"{labels_of_tokens(path)} If a column has a class for each row, name it: --label COLUMN."
        )
    if not places:
        raise MissingLabels(
            f"{path} has no column {wanted!r}. Its columns are {some([name.strip() for name in names], 60)}. "
            "Name the one with the labels: --label COLUMN, or one for each annotator: --label A,B,C." + hint
        )
    if len(places) > 1:
        raise ExgradError(
            f"{path} has {len(places)} columns named {wanted!r}, so it is ambiguous which holds the labels. "
            "Rename all but one."
        )
    return places[0]


class Header(NamedTuple):
    cells: list[str]
    label_place: int
    data_start: int  # among the rows that are not blank


def read_header(head: Sequence[Sequence[str]], options: ReadOptions, path: Path) -> Header:
    """From the first rows that are not blank, in a format that does not mark its header."""
    if len(head) < 2:
        raise no_rows(path)
    if not options.header:
        width = max(place + 1 for row in head for place, cell in enumerate(row) if cell.strip())
        names = [str(place + 1) for place in range(width)]
        return Header(names, find_label(names, options.label or names[-1], path), 0)
    start = find_header(head, options.label_column)
    cells = list(head[start])
    if _is_data(cells, head[start + 1 :]):
        raise ExgradError(
            f"{path} has no header: its first row ({some(cells, 4)}) is data. Pass --no-header. The columns "
            "are then named 1, 2, ..., and the last holds the labels unless --label names another."
        )
    hint = " If that row is data, pass --no-header."
    return Header(cells, find_label(cells, options.label_column, path, hint), start + 1)


def find_header(head: Sequence[Sequence[str]], label: str) -> int:
    """Which of the first rows that are not blank is the header, below any titles."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    usual = Counter(filled[len(filled) // 2 :]).most_common(1)[0][0]
    wide = [place for place, count in enumerate(filled) if count >= 2 and 2 * count > usual] or [0]
    named = [place for place, row in enumerate(head) if has_label(row, label) and filled[place] >= 2]
    full = [place for place in named if filled[place] >= usual]
    return (full or named or wide)[0]


def _is_data(cells: list[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether every cell is like those below it: one of them, a number above numbers, or a sentence."""
    if len(cells) < 2 or "label" in map(fold, cells):
        return False
    others = [row for row in rows if list(row) != cells]
    columns = [{row[place].strip() for row in others if place < len(row)} for place in range(len(cells))]
    cells = [cell.strip() for cell in cells]
    if cells in ([str(first + place) for place in range(len(cells))] for first in (0, 1)):
        return False  # pandas names columns so
    recurs = [cell in column for cell, column in zip(cells, columns, strict=True)]
    alike = [
        any(kind.fullmatch(cell) and any(map(kind.fullmatch, column)) for kind in (_NUMBER, _SENTENCE))
        for cell, column in zip(cells, columns, strict=True)
    ]
    # Wavelengths, years and a survey's questions make headers of numbers or sentences, but do not recur.
    telling = any(cell for cell in compress(cells, recurs)) or all(map(_NUMBER.fullmatch, cells))
    return telling and all(map(max, recurs, alike))


def column_names(header: Sequence[str]) -> list[str]:
    """Without stray spaces, with a name for the nameless, and no two alike."""
    names, seen = [], Counter[str]()
    for place, cell in enumerate(header):
        name = cell.strip() or f"Unnamed: {place}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def repeats_header(row: Sequence[Any], header: Sequence[str], label_place: int) -> bool:
    """Files that were joined end to end have their header more than once."""
    return row[label_place] == header[label_place] and list(map(fold, row)) == list(map(fold, header))


def no_rows(path: Path) -> ExgradError:
    return ExgradError(f"{path} holds no rows of data. Check that it was saved whole.")
