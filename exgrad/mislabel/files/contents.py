"""The fingerprints of a file's rows. They cover all of its columns, so that --ignore does not change them."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from exgrad.mislabel import fingerprints
from exgrad.mislabel.files.folder import ImageFiles
from exgrad.mislabel.files.image_table import image_files
from exgrad.mislabel.files.table import TableFile


def table_fingerprints(table: TableFile, path: Path) -> NDArray[Any]:
    """Many data sets have an images/1.png, so the pictures that a table names count as its content."""
    pictures = {
        f"{name} (file)": fingerprints.of_rows(map(_content, files))
        for name, files in image_files(table, path).items()
    }
    return fingerprints.of_table(table.features.assign(**pictures), table.label_name)


def folder_fingerprints(folder: Path, files: ImageFiles) -> NDArray[Any]:
    return fingerprints.of_rows(_content(folder / name) for name in files.paths)


def _content(file: Path | None) -> bytes:
    return file.read_bytes() if file is not None and file.is_file() else b""
