"""Comparing the names of columns and classes as a reader would."""

import unicodedata
from typing import Any


def fold(name: Any) -> str:
    """A name regardless of case and stray spaces."""
    return " ".join(tidy(str(name)).casefold().split())


def encodable(text: str) -> str:
    """Without the halves of characters that cut-off JSON and file names in other encodings leave."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def tidy(label: str) -> str:
    """Without spaces around it, and with accents in one of their two encodings, which look the same."""
    return unicodedata.normalize("NFC", encodable(label)).strip().strip("\ufeff\u200b").strip()
