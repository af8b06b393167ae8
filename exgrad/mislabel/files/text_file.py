"""A file's text, and the way back to the same kind of bytes."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from exgrad.errors import ExgradError
from exgrad.mislabel.files.options import MAX_TABLE_BYTES, require_size

Span = tuple[int, int]  # where a row starts and stops in the text


class TextFile(NamedTuple):
    text: str  # without the byte-order mark, and with its own line endings
    mark: bytes
    encoding: str
    gzipped: bool
    notes: list[str]

    def lines(self) -> Iterator[str]:
        return io.StringIO(self.text, newline="")

    def encode(self, text: str) -> bytes:
        raw = self.mark + text.encode(self.encoding)
        return gzip.compress(raw, 6) if self.gzipped else raw


def read_text(path: Path, encoding: str | None) -> TextFile:
    require_size(path, path.stat().st_size, MAX_TABLE_BYTES)
    raw = path.read_bytes()
    try:
        if gzipped := raw.startswith(b"\x1f\x8b"):  # not by the name: browsers unpack, and keep the .gz
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_TABLE_BYTES + 1)
            require_size(path, len(raw), MAX_TABLE_BYTES)
        allowed = [codecs.lookup(encoding).name] if encoding else [json.detect_encoding(raw), "cp1252"]
    except (OSError, EOFError, zlib.error) as error:
        raise ExgradError(f"{path} cannot be unpacked ({error}). Copy or compress it again.") from error
    except LookupError as error:
        raise ExgradError(f"--encoding {encoding} is unknown. Use a name such as utf-8 or cp1251.") from error
    # Latin-1 takes any bytes, so the library never goes on to guess an encoding that we do not document.
    found = UnicodeDammit(raw, user_encodings=[*allowed, "latin-1"])
    text, name = found.unicode_markup or "", found.original_encoding or allowed[0]
    if name not in (*allowed, found.detector.sniffed_encoding) or "\0" in text:
        raise ExgradError(
            f"{path} is not text in {' or '.join(allowed)}: it is damaged, of another type than its name "
            "says, or in another encoding. Save it as UTF-8, or pass --encoding."
        )
    note = "The file is not UTF-8, and was read as windows-1252. --encoding names another."
    mark = raw[: len(raw) - len(found.detector.markup)]
    return TextFile(text, mark, name, gzipped, [note] if name in allowed[1:] else [])
