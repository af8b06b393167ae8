"""Excel workbooks. openpyxl saves a copy anew."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from exgrad.data import require
from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import DataFile, Edits, ReadOptions
from exgrad.mislabel.files.names import find_name
from exgrad.mislabel.files.refusals import MAX_TABLE_BYTES, reading, require_size
from exgrad.mislabel.files.table import HEAD_ROWS, find_header, has_label, read_header, rows_without_data
from exgrad.mislabel.findings import some

_reading = partial(reading, how="read as a workbook", remedy="Save it again as .xlsx, without a password.")


def read_workbook(path: Path, options: ReadOptions) -> DataFile:
    openpyxl = require("openpyxl", extra="files")
    with _reading(path):
        require_size(path, MAX_TABLE_BYTES)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            title = _choose_sheet(book, options, path)
            rows = dict(_rows(book[title]))
            names, labels, start = read_header(_head(book[title]), options, path)
    names += [f"Unnamed: {place}" for place in range(len(names), max(map(len, rows.values())))]
    lines = list(rows)[start:]
    padded = [[*rows[line], *[None] * (len(names) - len(rows[line]))] for line in lines]
    table, notes = pd.DataFrame(padded, columns=names, dtype=object), list[str]()
    void = rows_without_data(table, labels[0], options.header, notes)
    return DataFile(table, labels, partial(_write, path, title, names, lines), notes, lines, void)


def _rows(sheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The rows that are not blank, with their numbers in the sheet."""
    sheet.reset_dimensions()  # some programs record them wrongly
    for line, row in enumerate(sheet.iter_rows(min_row=1, min_col=1, values_only=True), 1):
        if any(value is not None and str(value).strip() for value in row):
            yield line, row


def _head(sheet: Any) -> list[list[str]]:
    rows = islice(_rows(sheet), HEAD_ROWS)
    return [["" if value is None else str(value) for value in row] for _, row in rows]


def _choose_sheet(book: Any, options: ReadOptions, path: Path) -> str:
    titles: list[str] = [sheet.title for sheet in book.worksheets]
    if options.sheet is not None:
        return find_name(titles, options.sheet, path, "Check --sheet.", "sheet")
    heads, label = {title: _head(book[title]) for title in titles}, options.label_column
    fitting = [t for t, head in heads.items() if head and has_label(head[find_header(head, label)], label)]
    fitting = [title for title in fitting if book[title].sheet_state == "visible"] or fitting
    if len(fitting) > 1:
        raise ExgradError(
            f"{path} is ambiguous: the sheets {some(fitting)} all have a column {label!r}. Pass --sheet NAME."
        )
    return fitting[0] if fitting else max(titles, key=lambda title: len(heads[title]))


def _write(source: Path, title: str, names: list[str], lines: list[int], target: Path, edits: Edits) -> None:
    with _reading(source):
        book = require("openpyxl", extra="files").load_workbook(source, rich_text=True)
    sheet, places = book[title], {column: names.index(column) + 1 for _, column, _ in edits.cells}
    # A class has its own format, which may be what shows 7 as 007.
    cells = (sheet.cell(line, place) for place in places.values() for line in reversed(lines))
    formats = {str(cell.value): cell.number_format for cell in cells}
    for row, column, value in edits.cells:
        cell = sheet.cell(lines[row], places[column])
        cell.value, cell.number_format = value, formats.get(str(value), cell.number_format)
        if isinstance(value, str):
            cell.data_type = "s"  # or text that begins with = would be saved as a formula

    dropped = sorted(lines[row] for row in edits.dropped)
    if dropped and _refers_to_rows(book, sheet):
        for cell in (cell for line in dropped for cell in sheet[line] if cell.value is not None):
            cell.value = cell.hyperlink = None
        edits.notes.append("Dropped rows were emptied, not deleted, as formulas or ranges refer to rows.")
    elif dropped:
        _delete_rows(sheet, dropped)
    book.save(target)


def _refers_to_rows(book: Any, sheet: Any) -> bool:
    """openpyxl does not adjust any of these when rows move."""
    cells = (cell for other in book.worksheets for row in other.iter_rows() for cell in row)
    return bool(sheet.merged_cells.ranges or sheet.tables) or any(
        cell.data_type == "f" or (cell.hyperlink and cell.parent is sheet) for cell in cells
    )


def _delete_rows(sheet: Any, lines: list[int]) -> None:
    """Each stretch moves up once. Deleting rows one by one would move all that follow, every time."""
    last, last_column = sheet.max_row, sheet.cell(1, sheet.max_column).column_letter
    for gone, (line, following) in enumerate(zip(lines, [*lines[1:], last + 1], strict=True), 1):
        if following > line + 1:
            sheet.move_range(f"A{line + 1}:{last_column}{following - 1}", rows=-gone)
    sheet.delete_rows(last - len(lines) + 1, len(lines))
