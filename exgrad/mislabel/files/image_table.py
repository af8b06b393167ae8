"""Tables whose rows are pictures: a column of paths, or of the files' bytes."""

import base64
import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from PIL import Image

from exgrad.errors import ExgradError
from exgrad.mislabel.files.images import ENDINGS, FORMATS, Source
from exgrad.mislabel.files.table import TableFile
from exgrad.mislabel.findings import some

_SAMPLE = 50


class PictureColumn(NamedTuple):
    sources: list[Source | None]
    names: list[str]  # the paths as written; for bytes without one, the rows' numbers


def image_files(table: TableFile, path: Path) -> dict[str, list[Path | None]]:
    """The columns of paths that lead to pictures."""
    found = {name: _files(column, path) for name, column in table.features.items() if holds_paths(column)}
    return {name: files for name, files in found.items() if files}


def take_pictures(table: pd.DataFrame, path: Path) -> tuple[PictureColumn | None, pd.DataFrame, list[str]]:
    """The first column of pictures, the table without paths and bytes, and notes."""
    embedded = [
        name for name, column in table.items() if str(_sample(column)[:1]).startswith("['data:image/")
    ]
    table = table.assign(**{name: table[name].map(_decoded) for name in embedded})  # as Prodigy stores them
    binary = [name for name, column in table.items() if isinstance(next(iter(_sample(column)), None), bytes)]
    # Hugging Face keeps a picture as `image.bytes` and `image.path`, whose folder often names the class.
    beside = {name: name.removesuffix("bytes") + "path" for name in binary if name.endswith(".bytes")}
    paths = [name for name, column in table.items() if holds_paths(column)]
    found = {}
    for name in binary:
        if _is_image(_sample(table[name])[0]):
            given = table.get(beside.get(name), [None] * len(table))
            names = [cell if isinstance(cell, str) else f"row {row}" for row, cell in enumerate(given)]
            found[name] = PictureColumn(
                [cell if isinstance(cell, bytes) else None for cell in table[name]], names
            )
    for name in paths:
        if name not in beside.values() and (files := _files(table[name], path)):
            found[name] = PictureColumn(list(files), [str(cell).strip() for cell in table[name]])
    rest = table.drop(columns=[*binary, *paths, *beside.values()], errors="ignore")
    lost = [name for name in paths if name not in found and name not in beside.values()]
    missing = (
        f"The column {lost[0]!r} names pictures, such as {_sample(table[lost[0]])[0]!r}, but they are not in "
        f"{_folder(path).resolve()}. Paths count from the table's folder, and web addresses are not fetched."
        if lost
        else ""
    )
    if not found and lost and rest.dropna(axis=1, how="all").shape[1] == 0:
        raise ExgradError(f"{missing} Move the table beside the pictures, or write full paths.")
    chosen = next(iter(found), None)
    notes = [f"Read as pictures: {chosen!r}."] if chosen else []
    if unused := [name for name in {**found, **dict.fromkeys(binary)} if name != chosen]:
        notes.append(f"Left out as further pictures, or as bytes of another kind: {some(unused)}.")
    notes += [f"{missing} It was left out."] if lost else []
    return found.get(chosen), rest, notes


def _folder(table: Path) -> Path:
    return table if table.is_dir() else table.parent


def _decoded(cell: Any) -> bytes | None:
    return base64.b64decode(cell.partition(",")[2] + "==") if isinstance(cell, str) and cell else None


def _sample(column: pd.Series) -> list[Any]:
    """Some filled cells from all over the column."""
    if column.dtype.kind != "O":
        return []
    filled = [cell for cell in column.dropna() if not isinstance(cell, str) or cell.strip()]
    return filled[:: max(1, len(filled) // _SAMPLE)]


def holds_paths(column: pd.Series) -> bool:
    cells = _sample(column)
    return sum(
        isinstance(cell, str) and cell.strip().lower().endswith(ENDINGS) for cell in cells
    ) > 0.9 * len(cells)


def _is_image(content: bytes) -> bool:
    try:
        Image.open(io.BytesIO(content), formats=FORMATS).close()
    except OSError:
        return False
    return True


def _files(column: pd.Series, path: Path) -> list[Path | None]:
    """From the table's folder, or else from the one subfolder that has them, such as images/."""

    def locate(root: Path, cell: Any) -> Path | None:
        return root / cell.strip().replace("\\", "/") if isinstance(cell, str) and cell.strip() else None

    def has_them(root: Path) -> bool:
        return 2 * sum(os.path.isfile(locate(root, cell) or "") for cell in sample) > len(sample)

    sample, roots = _sample(column), [_folder(path)]
    if not has_them(_folder(path)):
        roots = [folder for folder in _folder(path).iterdir() if folder.is_dir() and has_them(folder)]
        roots = [folder for folder in roots if path.name.split(".")[0] in folder.name] or roots
    return [locate(roots[0], cell) for cell in column] if len(roots) == 1 else []
