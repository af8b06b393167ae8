"""Any table, by the writer of its format. A folder of tables is copied whole, and each is corrected in it."""

from pathlib import Path

from exgrad.atomic import replacing
from exgrad.mislabel.corrections.copies.edits import Edits
from exgrad.mislabel.corrections.copies.folder import write_folder
from exgrad.mislabel.corrections.copies.parquet import write_parquet
from exgrad.mislabel.corrections.copies.text import corrected_text
from exgrad.mislabel.corrections.copies.workbook import write_workbook
from exgrad.mislabel.files.folder import ImageFiles
from exgrad.mislabel.files.table import TableFile


def write_table(source: Path, target: Path, table: TableFile, edits: Edits) -> list[str]:
    """Returns notes for the user."""
    if table.parts:
        _write_parts(source, target, table, edits)
        return []
    with replacing(target) as (draft,):
        if table.format == "workbook":
            return write_workbook(source, draft, table, edits)
        if table.format == "parquet":
            write_parquet(source, draft, table, edits)
        else:
            draft.write_bytes(corrected_text(table, edits))
    return []


def _write_parts(source: Path, target: Path, table: TableFile, edits: Edits) -> None:
    def correct(copy: Path) -> None:
        start = 0
        for file, part in table.parts:
            rows = range(start, start := start + len(part.labels))
            labels = {row - rows.start: label for row, label in edits.labels.items() if row in rows}
            dropped = frozenset(row - rows.start for row in edits.dropped if row in rows)
            if labels or dropped:
                write_table(file, copy / file.relative_to(source), part, Edits(labels, dropped))

    names = list(table.features.get("file_name", []))
    gone = {name for row, name in enumerate(names) if row in edits.dropped and name and name[0] not in "./"}
    gone -= {name for row, name in enumerate(names) if row not in edits.dropped}
    pictures = ImageFiles(list(gone), [], None, [])
    write_folder(source, target, pictures, Edits({}, frozenset(range(len(gone)))), correct)
