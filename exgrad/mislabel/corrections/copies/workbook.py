"""Excel workbooks, which openpyxl saves anew."""

import warnings
from pathlib import Path
from typing import Any

from exgrad.data import require
from exgrad.mislabel.corrections.copies.edits import Edits, by_column
from exgrad.mislabel.files.names import tidy
from exgrad.mislabel.files.table import TableFile, label_text


def write_workbook(source: Path, target: Path, table: TableFile, edits: Edits) -> list[str]:
    """Returns notes for the user."""
    assert table.lines is not None
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that openpyxl does not know
        book = require("openpyxl", extra="files").load_workbook(source, rich_text=True)
    sheet, column = book[table.sheet], table.label_place + 1
    holders = {tidy(label): line for label, line in zip(table.labels[::-1], table.lines[::-1], strict=True)}
    formats = {
        row: sheet.cell(holders.get(tidy(label_text(label)), table.lines[row]), column).number_format
        for row, label in edits.labels.items()
    }
    for part, labels in by_column(table, edits):
        for row, label in labels.items():
            cell = sheet.cell(table.lines[row], part.label_place + 1)
            cell.value, cell.number_format = label, formats[row]  # the format may be what shows 7 as 007
            if isinstance(label, str):
                cell.data_type = "s"  # or text that begins with = would be saved as a formula

    dropped, notes = sorted(table.lines[row] for row in edits.dropped), []
    if dropped and _refers_to_rows(book, sheet):
        for cell in (cell for line in dropped for cell in sheet[line] if cell.value is not None):
            cell.value = cell.hyperlink = None
        notes.append("Dropped rows were emptied, not deleted, as formulas or ranges refer to rows by number.")
    elif dropped:
        _delete_rows(sheet, dropped)
    book.save(target)
    return notes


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
