"""Names of columns, classes and splits: as text, and compared as a reader would."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.findings import some
from exgrad.mislabel.label_sets import join_labels

_SPLIT = re.compile(
    r"(.*[\W_])?(train(ing)?|val(id(ation)?)?|dev|eval(uation)?|test(ing)?|holdout)([\W_].*|set|\d+)?", re.I
)
_UNLABELLED = re.compile(r"(.*[\W_])?(pred(ict(ion)?)?|unlabell?ed|unsup(ervised)?)", re.I)


class MissingName(ExgradError):
    """A file lacks a column, an array or a sheet."""


def label_text(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return join_labels([label_text(item) for item in value])
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if pd.isna(value):
        return ""
    # A column of whole numbers turns into floats once it has a gap.
    return str(int(value) if isinstance(value, float | np.floating) and float(value).is_integer() else value)


def encodable(text: str) -> str:
    """Without the halves of characters that cut-off JSON and file names in other encodings leave."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def tidy(label: str) -> str:
    """Without spaces around it, and with accents in one of their two encodings, which look the same."""
    return unicodedata.normalize("NFC", encodable(label)).strip().strip("\ufeff\u200b").strip()


def fold(name: Any) -> str:
    """A name regardless of case and stray spaces."""
    return " ".join(tidy(str(name)).casefold().split())


def listed_names(entry: str, names: Iterable[Any]) -> list[str]:
    """An option's value is a list with commas, unless it is one of `names`."""
    return [entry] if fold(entry) in map(fold, names) else [name for name in entry.split(",") if name.strip()]


def find_name(names: Iterable[str], wanted: str, path: Path, remedy: str, kind: str = "column") -> str:
    """The name that is spelled as `wanted`, or else the one that is so regardless of case."""
    alike = [name for name in names if fold(name) == fold(wanted)]
    found = [name for name in alike if name.strip() == wanted.strip()] or alike
    if not found:
        others = some([name.strip() for name in names], 60)
        raise MissingName(f"{path} has no {kind} {wanted.strip()!r}. Its {kind}s are {others}. {remedy}")
    if len(found) > 1:
        raise ExgradError(
            f"{path} has {len(found)} {kind}s named {wanted!r}, so it is ambiguous which is meant. Rename all but one."
        )
    return found[0]


def are_splits(names: Iterable[str]) -> bool:
    """Whether these name the parts of a data set, such as train and test."""
    others = [name for name in names if not _UNLABELLED.fullmatch(name)]
    return bool(others) and all(map(_SPLIT.fullmatch, others))
