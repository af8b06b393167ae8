"""Writing files so that a failure leaves the earlier ones whole."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from exgrad.errors import ExgradError


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield a draft's path for each of `paths`. They take their places once all are on disk."""
    drafts = [path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                raise IsADirectoryError(f"{path.name} is a folder")
            _remove_drafts(path)
        yield drafts
        for draft in drafts:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    except OSError as error:
        raise ExgradError(
            f"Nothing could be written to {paths[0].parent}: {error.strerror or error}. "
            "Choose another folder, or make room in this one."
        ) from error
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def discard(path: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_drafts(path)


def _remove_drafts(path: Path) -> None:
    """Those of a process that was killed while it wrote."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.draft"):
        with suppress(OSError):
            draft.unlink()
