"""Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from exgrad.data import require
from exgrad.errors import ExgradError
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.options import MAX_TABLE_BYTES, ReadOptions, require_size
from exgrad.mislabel.files.table import (
    HEAD_ROWS,
    TableFile,
    column_names,
    find_header,
    has_label,
    read_header,
    repeats_header,
    split_off_labels,
)
from exgrad.mislabel.findings import some


def read_workbook(path: Path, options: ReadOptions) -> TableFile:
    openpyxl = require("openpyxl", extra="files")
    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_TABLE_BYTES)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            title = _choose_sheet(book, options, path)
            numbered = list(_rows(book[title]))
    cells, place, start = read_header([_texts(row) for _, row in numbered[:HEAD_ROWS]], options, path)
    width = max(len(row) for _, row in numbered)
    header, lines = cells + [""] * (width - len(cells)), [line for line, _ in numbered[start:]]
    rows = [[*row, *[None] * (width - len(row))] for _, row in numbered[start:]]
    rows = [[None] * width if options.header and repeats_header(row, header, place) else row for row in rows]
    table = pd.DataFrame(rows, columns=column_names(header), dtype=object)

    return split_off_labels("workbook", table, place, [], lines=lines, sheet=title)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions that openpyxl does not know
            yield
    except (ExgradError, MemoryError):
        raise
    except Exception as error:  # damage surfaces in zipfile, the XML parser or anywhere in openpyxl
        raise ExgradError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, without a password."
        ) from error


def _texts(row: Any) -> list[str]:
    return ["" if value is None else str(value) for value in row]


def _rows(sheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The rows that are not blank, with their numbers in the sheet."""
    sheet.reset_dimensions()  # some programs record them wrongly
    for line, row in enumerate(sheet.iter_rows(min_row=1, min_col=1, values_only=True), 1):
        if any(value is not None and str(value).strip() for value in row):
            yield line, row


def _choose_sheet(book: Any, options: ReadOptions, path: Path) -> str:
    titles = [sheet.title for sheet in book.worksheets]
    if options.sheet is not None:
        for title in titles:
            if fold(title) == fold(options.sheet):
                return str(title)
        raise ExgradError(f"{path} has no sheet {options.sheet!r}. Its sheets are {some(titles, 30)}.")
    heads = {title: [_texts(row) for _, row in islice(_rows(book[title]), HEAD_ROWS)] for title in titles}
    label = options.label_column
    fitting = [t for t, head in heads.items() if head and has_label(head[find_header(head, label)], label)]
    fitting = [title for title in fitting if book[title].sheet_state == "visible"] or fitting
    if len(fitting) > 1:
        raise ExgradError(
            f"{path} is ambiguous: the sheets {some(fitting)} all have a column {label!r}. Pass --sheet NAME."
        )
    return str(fitting[0] if fitting else max(titles, key=lambda title: len(heads[title])))
