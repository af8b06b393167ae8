"""A folder with one subfolder of images per class, or with one such folder per split."""

import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import DataFile, Edits, answers_in
from exgrad.mislabel.files.images import ENDINGS
from exgrad.mislabel.files.names import are_splits, encodable, tidy
from exgrad.mislabel.findings import some

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def walk(folder: Path, *, everything: bool = False, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files in sorted order, or `everything`. Links are followed, unless they lead back up."""
    above = (*above, folder.resolve())
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if not everything and (entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES):
            continue
        if not entry.is_dir() or (everything and not any(entry.iterdir())):
            yield entry
        elif entry.resolve() not in above:
            yield from walk(entry, everything=everything, above=above)


def read_folder(folder: Path, files: list[Path]) -> DataFile:
    """`files` count from `folder`. A loose image has no label."""
    images = [path for path in files if path.suffix.lower() in ENDINGS]
    outer, inner = (["".join(path.parent.parts[depth : depth + 1]) for path in images] for depth in (0, 1))
    if not any(outer):
        raise ExgradError(
            f"{folder} has no subfolders with images. Put each class's images in a subfolder named after it, "
            "or pass a table's file."
        )
    has_splits = are_splits(set(outer) - {""})
    if has_splits and not any(inner):
        raise ExgradError(
            f"The subfolders of {folder}, {some(sorted(set(outer) - {''}))}, are splits and not classes. Put a "
            "subfolder per class into each, or a metadata.csv with the columns file_name and label."
        )
    labels, splits = (inner, list(map(encodable, outer))) if has_splits else (outer, None)
    others = [path.as_posix() for path in files if path.suffix.lower() not in ENDINGS]
    notes = [f"Left out because they are not images of a known type: {some(others)}."] if others else []
    pictures = pd.Series([folder / path for path in images], [encodable(path.as_posix()) for path in images])
    write = partial(_write, folder, images, labels, int(has_splits))
    return DataFile(pictures, ["label"], write, notes, splits=splits, answers=answers_in({"label": labels}))


def _write(folder: Path, images: list[Path], labels: list[str], depth: int, copy: Path, edits: Edits) -> None:
    """A relabelled image moves to its new class's folder, within its split."""
    subfolders = {tidy(label): label for label in labels}
    leaving = {folder / images[row] for row in (*edits.dropped, *(row for row, *_ in edits.cells))}
    with copying(folder, copy, leaving) as draft:
        for row, _, label in edits.cells:
            parts = list(images[row].parts)
            place = min(depth, len(parts) - 1)
            parts[place : place + bool(labels[row])] = [subfolders[tidy(label)]]
            _copy(folder / images[row], _free_name(draft.joinpath(*parts)))


def _free_name(path: Path) -> Path:
    """Classes often number their files alike: cat/1.png, dog/1.png."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(other for other in others if not other.exists()) if path.exists() else path


@contextmanager
def copying(source: Path, target: Path, leaving: Container[Path]) -> Iterator[Path]:
    """Yield a draft with all other files, which then becomes `target`.

    Files are copied, not linked: an edit to a linked copy would change the original. A folder goes with
    its last file, since loaders such as torchvision's refuse a class without images.
    """
    if target.exists():  # the user may have put more into it
        raise ExgradError(
            f"{target} exists already, and a folder is never replaced. Delete it, or change --out."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".draft", f".{target.name}.", target.parent) as scratch:
        draft = Path(scratch) / "copy"
        for file in walk(source, everything=True):
            if file not in leaving and file.exists():
                _copy(file, draft / file.relative_to(source))
        yield draft
        for folder in (draft, *filter(Path.is_dir, draft.rglob("*"))):
            original = source / folder.relative_to(draft)
            if original.is_dir():  # the copy of a private folder is private too, but never read-only
                folder.chmod(original.stat().st_mode | 0o700)
        draft.rename(target)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir()
    else:
        shutil.copy2(source, target)
