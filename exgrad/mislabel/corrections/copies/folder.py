"""Folders of images. Files are copied, not linked: an edit to a linked copy would change the original."""

import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.copies.edits import Edits
from exgrad.mislabel.files.folder import ImageFiles
from exgrad.mislabel.files.names import tidy


def write_folder(
    source: Path,
    target: Path,
    files: ImageFiles,
    edits: Edits,
    finish: Callable[[Path], None] = lambda _: None,
) -> None:
    """A relabelled image moves to its new class's folder, within its split."""
    if target.exists():  # the user may have put more into it
        raise ExgradError(
            f"{target} exists already, and a folder is never replaced. Delete it, or change --out."
        )
    depth = 0 if files.splits is None else 1
    folder_names = {tidy(label): label for label in files.labels}
    leaving = {source / files.paths[row] for row in (*edits.labels, *edits.dropped)}

    def left_out(parent: str, names: list[str]) -> list[str]:
        here = Path(parent)
        above = {folder.resolve() for folder in (here, *here.parents[: len(here.relative_to(source).parts)])}
        links = [name for name in names if (here / name).is_symlink()]
        unusable = [name for name in links if not (here / name).exists() or (here / name).resolve() in above]
        return unusable + [name for name in names if here / name in leaving]

    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".draft", f".{target.name}.", target.parent) as scratch:
        draft = Path(scratch) / "copy"
        shutil.copytree(source, draft, ignore=left_out)
        for folder in (draft, *filter(Path.is_dir, draft.rglob("*"))):
            folder.chmod(folder.stat().st_mode | 0o700)  # the original may be read-only
        for row, label in edits.labels.items():
            parts = list(PurePosixPath(files.paths[row]).parts)
            place = min(depth, len(parts) - 1)
            parts[place : place + bool(files.labels[row])] = [folder_names[label]]
            moved = _free_name(draft.joinpath(*parts))
            moved.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source / files.paths[row], moved)
        for path in leaving:
            _remove_if_empty(draft / path.parent.relative_to(source), draft)
        finish(draft)
        draft.rename(target)


def _free_name(path: Path) -> Path:
    """Classes often number their files alike: cat/1.png, dog/1.png."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(other for other in others if not other.exists()) if path.exists() else path


def _remove_if_empty(folder: Path, root: Path) -> None:
    """Loaders such as torchvision's refuse a class without images."""
    while folder != root and folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent
