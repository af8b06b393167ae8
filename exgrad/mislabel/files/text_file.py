"""A file's text, and a copy in which only the characters of some rows differ."""

import codecs
import gzip
import io
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import chardet

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import Edits
from exgrad.mislabel.files.refusals import MAX_TABLE_BYTES, reading, require_size

Span = tuple[int, int]  # where a piece of the text starts and stops
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_detect = partial(chardet.detect, include_encodings=_ENCODINGS)


class TextFile:
    """`text` has no byte-order mark, and its own line endings. `starts` has each line's offset, and the end."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        require_size(path, MAX_TABLE_BYTES, path.stat().st_size)
        raw = path.read_bytes()
        self._gzipped = raw.startswith(b"\x1f\x8b")  # not by the name: browsers unpack, and keep the .gz
        if self._gzipped:
            with reading(path, "unpacked", "Copy or compress it again."):
                raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_TABLE_BYTES + 1)
            require_size(path, MAX_TABLE_BYTES, len(raw))
        name = encoding or _detect(raw, max_bytes=len(raw) + 1)["encoding"]
        if name is None:
            raise ExgradError(f"{path} is not text: it is damaged, or of another type than its name says.")
        with reading(path, f"read as {name}", "Save it as UTF-8, or pass a name such as --encoding cp1251."):
            self._codec = _reversible(name, raw)
            text = raw.decode(self._codec)
        self._mark = "\ufeff" * text.startswith("\ufeff")
        self.text = text.removeprefix(self._mark)
        self.starts = [0, *accumulate(map(len, self.lines()))]
        note = "The file is not UTF-8, and was read as windows-1252. --encoding names another."
        self.notes = [note] if self._codec == "cp1252" and not encoding else []

    def lines(self) -> list[str]:
        return io.StringIO(self.text, newline="").readlines()

    def write(
        self, spans: Sequence[Span], relabel: Callable[[str, str, Any], str], target: Path, edits: Edits
    ) -> None:
        """`spans` has each row's. `relabel(record, column, value)` is a row's text with that value in that column."""
        records = dict.fromkeys(edits.dropped, "")
        for row, column, value in edits.cells:
            records[row] = relabel(records.get(row) or self.text[slice(*spans[row])], column, value)
        pieces, done = [self._mark], 0
        for row, record in sorted(records.items()):
            pieces += [self.text[done : spans[row][0]], record]
            done = spans[row][1]
        raw = "".join([*pieces, self.text[done:]]).encode(self._codec)
        target.write_bytes(gzip.compress(raw, 6) if self._gzipped else raw)


def replaced(record: str, span: Span, new: str) -> str:
    return record[: span[0]] + new + record[span[1] :]


def _reversible(encoding: str, raw: bytes) -> str:
    """The codec that leaves the byte-order mark in the text, so that a copy gets the same bytes."""
    order = "be" if raw.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "le"
    exact = {"ascii": "utf-8", "utf-8-sig": "utf-8", "utf-16": f"utf-16-{order}", "utf-32": f"utf-32-{order}"}
    name = codecs.lookup(encoding).name
    return exact.get(name, name)
