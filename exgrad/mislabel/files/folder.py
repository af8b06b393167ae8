"""A folder with one subfolder of images per class, or with one such folder per split."""

import os
from pathlib import Path
from typing import NamedTuple

from exgrad.errors import ExgradError
from exgrad.mislabel.files.images import ENDINGS
from exgrad.mislabel.files.splits import are_splits
from exgrad.mislabel.findings import some

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}


class ImageFiles(NamedTuple):
    paths: list[str]  # within the folder, in sorted order
    labels: list[str]  # empty for a loose image
    splits: list[str] | None
    notes: list[str]


def list_images(folder: Path) -> ImageFiles:
    found = []
    for parent, subfolders, files in os.walk(folder, onerror=_fail, followlinks=True):
        here = Path(parent)
        is_loop = here.resolve() in (
            above.resolve() for above in here.parents[: len(here.relative_to(folder).parts)]
        )
        subfolders[:] = [] if is_loop else filter(_is_visible, subfolders)
        found += [] if is_loop else [(here / name).relative_to(folder) for name in filter(_is_visible, files)]
    found.sort(key=lambda path: path.parts)
    images = [path for path in found if path.suffix.lower() in ENDINGS]
    outer = [path.parts[0] if len(path.parts) > 1 else "" for path in images]
    if not any(outer):
        raise ExgradError(
            f"{folder} has no subfolders with images. Put each class's images in a subfolder named after it, "
            "or pass a table's file."
        )
    inner = [path.parts[1] if len(path.parts) > 2 else "" for path in images]
    if not any(inner) and are_splits(set(outer) - {""}):
        raise ExgradError(
            f"The subfolders of {folder}, {some(sorted(set(outer) - {''}))}, are splits and not classes. Put a "
            "subfolder per class into each, or a metadata.csv with the columns file_name and label."
        )
    labels, splits = (inner, outer) if any(inner) and are_splits(set(outer) - {""}) else (outer, None)
    others = [path.as_posix() for path in found if path.suffix.lower() not in ENDINGS]
    notes = [f"Left out because they are not images of a known type: {some(others)}."] if others else []
    return ImageFiles([path.as_posix() for path in images], labels, splits, notes)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def _fail(error: OSError) -> None:
    raise error
