"""A file's text, and the way back to the same kind of bytes."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import chardet

from exgrad.errors import ExgradError
from exgrad.mislabel.files.options import MAX_TABLE_BYTES, require_size

Span = tuple[int, int]  # where a row starts and stops in the text
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


class TextFile(NamedTuple):
    text: str  # without the byte-order mark, and with its own line endings
    mark: str
    encoding: str
    gzipped: bool
    notes: list[str]

    def lines(self) -> Iterator[str]:
        return io.StringIO(self.text, newline="")

    def encode(self, text: str) -> bytes:
        raw = (self.mark + text).encode(self.encoding)
        return gzip.compress(raw, 6) if self.gzipped else raw


def read_text(path: Path, encoding: str | None) -> TextFile:
    require_size(path, path.stat().st_size, MAX_TABLE_BYTES)
    raw = path.read_bytes()
    try:
        if gzipped := raw.startswith(b"\x1f\x8b"):  # not by the name: browsers unpack, and keep the .gz
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_TABLE_BYTES + 1)
            require_size(path, len(raw), MAX_TABLE_BYTES)
        name = (
            encoding or chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=len(raw) + 1)["encoding"]
        )
        name = _reversible(name or "", raw)
        text = raw.decode(name)
    except (OSError, EOFError, zlib.error) as error:
        raise ExgradError(f"{path} cannot be unpacked ({error}). Copy or compress it again.") from error
    except (LookupError, UnicodeError) as error:
        if encoding and isinstance(error, LookupError):
            raise ExgradError(
                f"--encoding {encoding} is unknown. Pass a name such as utf-8 or cp1251."
            ) from error
        raise ExgradError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}: it is damaged, of another type "
            "than its name says, or in another encoding. Save it as UTF-8, or pass a name such as --encoding cp1251."
        ) from error
    note = "The file is not UTF-8, and was read as windows-1252. --encoding names another."
    mark = "\ufeff" * text.startswith("\ufeff")
    return TextFile(
        text.removeprefix(mark), mark, name, gzipped, [note] * (name == "cp1252" and not encoding)
    )


def _reversible(encoding: str, raw: bytes) -> str:
    """The codec that leaves the byte-order mark in the text, so that a copy gets the same bytes."""
    order = "be" if raw.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "le"
    exact = {"ascii": "utf-8", "utf-8-sig": "utf-8", "utf-16": f"utf-16-{order}", "utf-32": f"utf-32-{order}"}
    name = codecs.lookup(encoding).name
    return exact.get(name, name)
