"""What the user said about a file, and how large a file may be."""

from pathlib import Path
from typing import NamedTuple

from exgrad.errors import ExgradError
from exgrad.mislabel.files.names import fold

MAX_TABLE_BYTES = 10**9
MAX_ARRAY_BYTES = 4 * 10**9


class ReadOptions(NamedTuple):
    label: str | None = None
    ignore: tuple[str, ...] = ()
    sheet: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    task: str = "classification"
    header: bool = True
    annotator: str | None = None
    item: str | None = None

    @property
    def label_column(self) -> str:
        return self.label or "label"

    def is_named(self, column: str) -> bool:
        """Whether the column holds votes, annotators or items, whose spelling counts even if they are numbers."""
        names = [*self.label_column.split(","), self.annotator, self.item]
        return fold(column) in [fold(name) for name in names if name]


def require_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise ExgradError(
            f"{path} is past the size limit of {limit / 1e9:g} GB, counted unpacked. Check the data in parts."
        )
