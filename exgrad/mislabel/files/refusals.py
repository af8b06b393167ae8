"""Refusing a file that is too large, empty or damaged."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from exgrad.errors import ExgradError

MAX_TABLE_BYTES = 10**9
MAX_ARRAY_BYTES = 4 * 10**9


def require_size(path: Path, limit: int, size: int | None = None) -> None:
    """Without a `size`, `path` is a zip archive."""
    if size is None:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > limit:
        raise ExgradError(
            f"{path} is past the size limit of {limit / 1e9:g} GB, counted unpacked. Check the data in parts."
        )


def no_rows(path: Path) -> ExgradError:
    return ExgradError(f"{path} holds no rows of data. Check that it was saved whole.")


@contextmanager
def reading(subject: object, how: str, remedy: str) -> Iterator[None]:
    """Damage surfaces anywhere in a library, with errors of its own. Its warnings are about what we do not use."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ExgradError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip()[:200] or type(error).__name__
        raise ExgradError(f"{subject} cannot be {how} ({cause}). {remedy}") from error
