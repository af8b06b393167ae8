"""What the readers of tables share: finding the header, the labels' columns, and rows that are no data."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import ReadOptions
from exgrad.mislabel.files.names import find_name, fold, label_text, listed_names
from exgrad.mislabel.files.refusals import no_rows
from exgrad.mislabel.files.token_labels import TOKEN_COLUMNS, labels_of_tokens
from exgrad.mislabel.findings import some

HEAD_ROWS = 60  # the header is looked for among so many
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_SENTENCE = re.compile(r"\S+(\s+\S+){4,}")
_TOTAL = re.compile(
    r"(grand )?(tot(al[es]?|aal)|sum(m[ae])?|average|mean|gesamt\w*|somme|итого|[合总][计計]) ?:?"
)


def label_columns(names: Sequence[str], wanted: str, path: Path, hint: str = "") -> list[str]:
    """The one with the labels, or one for each annotator."""
    if wanted == "label" and not has_label(names, wanted) and any(map(TOKEN_COLUMNS.fullmatch, names)):
        raise labels_of_tokens(path, " If a column has a class for each row, name it: --label COLUMN.")
    remedy = f"Name the one with the labels: --label COLUMN, or one for each annotator: --label A,B,C.{hint}"
    found = [find_name(names, name, path, remedy) for name in listed_names(wanted, names) or [wanted]]
    return list(dict.fromkeys(found))


def column_names(header: Sequence[str]) -> list[str]:
    """Without stray spaces, with a name for the nameless, and no two alike."""
    names, seen = [], Counter[str]()
    for place, cell in enumerate(header):
        name = cell.strip() or f"Unnamed: {place}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def has_label(row: Sequence[Any], label: str) -> bool:
    """Whether a header has the label's column, or the first of several that are named with commas."""
    return not {fold(label), fold(label.split(",")[0])}.isdisjoint(map(fold, row))


def find_header(head: Sequence[Sequence[str]], label: str) -> int:
    """Which of the first rows that are not blank is the header, below any titles."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    usual = Counter(filled[len(filled) // 2 :]).most_common(1)[0][0]
    wide = [place for place, count in enumerate(filled) if count >= 2 and 2 * count > usual] or [0]
    named = [place for place, row in enumerate(head) if has_label(row, label) and filled[place] >= 2]
    full = [place for place in named if filled[place] >= usual]
    return (full or named or wide)[0]


def read_header(head: list[list[str]], options: ReadOptions, path: Path) -> tuple[list[str], list[str], int]:
    """From a sheet's first rows that are not blank: the columns' names, the labels', and the first row of data."""
    if len(head) < 2:
        raise no_rows(path)
    if not options.header:
        width = max(place + 1 for row in head for place, cell in enumerate(row) if cell.strip())
        names = [str(place + 1) for place in range(width)]
        return names, label_columns(names, options.label or names[-1], path), 0
    start = find_header(head, options.label_column) + 1
    header = [cell.strip() for cell in head[start - 1]]
    if _is_data(header, head[start:]):
        raise ExgradError(
            f"{path} has no header: its first row ({some(header, 4)}) is data. Pass --no-header. The columns "
            "are then named 1, 2, ..., and the last holds the labels unless --label names another."
        )
    labels = label_columns(header, options.label_column, path, " If that row is data, pass --no-header.")
    if start == len(head):
        raise no_rows(path)
    return column_names(header), labels, start


def _is_data(cells: list[str], rows: list[list[str]]) -> bool:
    """Whether every cell is like those below it: one of them, a number above numbers, or a sentence."""
    by_pandas = cells in ([str(first + place) for place in range(len(cells))] for first in (0, 1))
    if len(cells) < 2 or "label" in map(fold, cells) or by_pandas:
        return False
    others = [row for row in ([cell.strip() for cell in row] for row in rows) if row != cells]
    columns = [{row[place] for row in others if place < len(row)} for place in range(len(cells))]
    recurs = [cell in column for cell, column in zip(cells, columns, strict=True)]
    alike = [
        any(kind.fullmatch(cell) and any(map(kind.fullmatch, column)) for kind in (_NUMBER, _SENTENCE))
        for cell, column in zip(cells, columns, strict=True)
    ]
    # Wavelengths, years and a survey's questions make headers of numbers or sentences, but do not recur.
    telling = any(compress(cells, recurs)) or all(map(_NUMBER.fullmatch, cells))
    return telling and all(map(max, recurs, alike))


def rows_without_data(table: pd.DataFrame, label: str, has_header: bool, notes: list[str]) -> set[int]:
    """A sheet may end in totals. Files that were joined end to end have their header more than once.

    The label of such a header is emptied, so that it counts neither as a class nor against a column of numbers.
    """
    alike = table[(table[label].map(str).str.strip() == label) & has_header].map(label_text).map(fold)
    repeats = np.all([alike[name].map(fold(name).startswith) for name in table], axis=0).astype(bool)
    rows = set(alike.index[repeats])
    table.loc[list(rows), label] = ""
    if not repeats.all():
        notes.append(
            f"The label column's name, {label!r}, is also one of its labels. If the first row "
            "is data, it was left out: pass --no-header."
        )
    for row, cells in table[-3:][::-1].map(label_text).map(fold).iterrows():
        words = cells[~cells.str.contains(r"\d|^-?$")]
        if len(words) != 1 or not _TOTAL.fullmatch(words.iloc[0]):
            break
        if table[words.index[0]].map(fold).eq(words.iloc[0]).sum() == 1:  # or else it is a category
            rows.add(row)
            notes.append(f"Row {row} was left out, as it says {words.iloc[0]!r} and sums up the others.")
    return rows
