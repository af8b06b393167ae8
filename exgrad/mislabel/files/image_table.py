"""Tables whose rows are pictures: a column of paths, or of the files' bytes."""

import base64
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from exgrad.errors import ExgradError
from exgrad.mislabel.files.images import ENDINGS, FORMATS
from exgrad.mislabel.findings import some

_SAMPLE = 50


def take_pictures(table: pd.DataFrame, path: Path, notes: list[str]) -> tuple[pd.Series | None, pd.DataFrame]:
    """The first column of pictures, as files or bytes by their names, and the table without paths and bytes."""
    binary = {name: content for name, column in table.items() if (content := _as_bytes(column)) is not None}
    # Hugging Face keeps a picture as `image.bytes` and `image.path`, whose folder often names the class.
    beside = {name: name.removesuffix("bytes") + "path" for name in binary if name.endswith(".bytes")}
    rest = table.drop(columns=[*binary, *beside.values()], errors="ignore")
    found = {name: content for name, content in binary.items() if _is_image(_sample(content)[0])}
    found |= image_files(rest, path)
    lost = [name for name, column in rest.items() if holds_paths(column) and name not in found]
    rest, chosen = rest.drop(columns=[*found, *lost], errors="ignore"), next(iter(found), None)
    if lost:
        missing = (
            f"The column {lost[0]!r} names pictures, such as {_sample(table[lost[0]])[0]!r}, but they are not in "
            f"{_folder(path).resolve()}. Paths count from the table's folder, and web addresses are not fetched."
        )
        if not found and rest.isna().all(axis=None):
            raise ExgradError(f"{missing} Move the table beside the pictures, or write full paths.")
        notes.append(f"{missing} It was left out.")
    if unused := [name for name in found | binary if name != chosen]:
        notes.append(f"Left out as further pictures, or as bytes of another kind: {some(unused)}.")
    if chosen is None:
        return None, rest
    if without := table.index[found[chosen].isna()].tolist():
        raise ExgradError(f"In {path}, these rows have a label but no picture: {some(without)}. Remove them.")
    notes.append(f"Read as pictures: {chosen!r}.")
    given = table.get(beside.get(chosen) if chosen in binary else chosen, table.index.to_series())
    names = [cell.strip() if isinstance(cell, str) else f"row {row}" for row, cell in given.items()]
    return found[chosen].set_axis(names), rest


def image_files(table: pd.DataFrame, path: Path) -> dict[str, pd.Series]:
    """The columns of paths that lead to pictures: from the table's folder, or from one subfolder such as images/."""

    def locate(root: Path, cell: Any) -> Path | None:
        return root / cell.strip().replace("\\", "/") if isinstance(cell, str) and cell.strip() else None

    def has_most(root: Path, cells: list[Any]) -> bool:
        return 2 * sum(os.path.isfile(locate(root, cell) or "") for cell in cells) > len(cells)

    found = {}
    for name in [name for name, column in table.items() if holds_paths(column)]:
        sample, roots = _sample(table[name]), [_folder(path)]
        if not has_most(roots[0], sample):
            roots = [folder for folder in roots[0].iterdir() if has_most(folder, sample)]
            roots = [folder for folder in roots if path.name.split(".")[0] in folder.name] or roots
        if len(roots) == 1:
            found[name] = pd.Series([locate(roots[0], cell) for cell in table[name]], table.index)
    return found


def holds_paths(column: pd.Series) -> bool:
    cells = _sample(column)
    paths = [cell for cell in cells if isinstance(cell, str) and cell.strip().lower().endswith(ENDINGS)]
    return len(paths) > 0.9 * len(cells)


def _folder(table: Path) -> Path:
    return table if table.is_dir() else table.parent


def _sample(column: pd.Series) -> list[Any]:
    """Some filled cells from all over the column."""
    cells = column.dropna() if column.dtype.kind == "O" else ()
    filled = [cell for cell in cells if not isinstance(cell, str) or cell.strip()]
    return filled[:: max(1, len(filled) // _SAMPLE)]


def _as_bytes(column: pd.Series) -> pd.Series | None:
    first = next(iter(_sample(column)), None)
    if isinstance(first, str) and first.startswith("data:image/"):  # as Prodigy stores pictures
        encoded = column.str.partition(",")[2].replace("", None)
        return encoded.map(lambda text: base64.b64decode(text + "=="), na_action="ignore")
    return column if isinstance(first, bytes) else None


def _is_image(content: bytes) -> bool:
    with suppress(OSError), Image.open(io.BytesIO(content), formats=FORMATS):
        return True
    return False
