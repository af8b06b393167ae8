"""How the report shows one example: a picture, a text, named values, or several of these."""

from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from exgrad.data.batch import leaves
from exgrad.errors import ExgradError
from exgrad.mislabel.arrays import to_array
from exgrad.mislabel.features.pictures import as_image, as_pictures, thumbnail

MAX_FIELDS = 40
MAX_TEXT = 1500
_MAX_VALUE = 300
_LONG = 40


class Card(NamedTuple):
    picture: str | None = None  # a data: address
    text: str = ""
    fields: tuple[tuple[str, str], ...] = ()
    hidden_fields: int = 0
    words: tuple[str, ...] = ()  # to be shown with their tags


def record_card(record: Iterable[tuple[Any, Any]], texts: Container[Any] = ()) -> Card:
    """The columns named in `texts` are shown as running text, and other values beside their names."""
    paragraphs, fields = [], []
    for name, value in record:
        if name in texts:
            paragraphs.append(_as_text(value))
        else:
            fields.append((str(name), _shortened(_as_text(value), _MAX_VALUE)))
    text = _shortened("\n".join(filter(None, paragraphs)), MAX_TEXT)
    return Card(None, text, tuple(fields[:MAX_FIELDS]), max(0, len(fields) - MAX_FIELDS))


def table_cards(table: pd.DataFrame, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
    """All with the same columns, so that they can be aligned. Of too many, the most often `marked` are kept."""
    part = table.iloc[rows].dropna(axis=1, how="all")
    texts = {name for name, column in part.items() if _is_running_text(column, alone=part.shape[1] == 1)}
    counts = Counter(marked)
    by_use = sorted(
        range(part.shape[1]), key=lambda at: (part.columns[at] not in texts, -counts[str(part.columns[at])])
    )
    kept = part.iloc[:, sorted(by_use[: MAX_FIELDS + len(texts)])]
    # Column by column, as a row of mixed types would widen float32 and show its rounding.
    columns = [
        column.to_numpy() if column.dtype == np.float32 else column.tolist() for _, column in kept.items()
    ]
    hidden = part.shape[1] - kept.shape[1]
    return {
        row: record_card(zip(kept.columns, values, strict=True), texts)._replace(hidden_fields=hidden)
        for row, *values in zip(rows, *columns, strict=True)
    }


def _is_running_text(column: pd.Series, *, alone: bool) -> bool:
    strings = [cell for cell in column if isinstance(cell, str) and cell] if column.dtype.kind == "O" else []
    if not strings:
        return False
    is_wordy = np.median([len(cell.split()) for cell in strings]) >= 5
    return bool(alone or is_wordy or np.median([len(cell) for cell in strings]) > _LONG)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float | np.floating):
        number = float(str(value))  # a float32 by its shortest digits
        return f"{number:.0f}" if number.is_integer() and abs(number) < 1e15 else f"{number:.8g}"
    return str(value).removesuffix(" 00:00:00")


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def array_card(array: Any) -> Card:
    pictures = as_pictures(array[None]) if array.ndim > 1 else None
    if pictures is not None:
        return Card(thumbnail(as_image(pictures[0])))
    if array.dtype.kind == "f":
        array = array.astype(np.float64).round(5)
    card = record_card(enumerate(array.flat[:MAX_FIELDS]))
    return card._replace(hidden_fields=max(0, array.size - MAX_FIELDS))


def batch_card(inputs: Any, place: int, *, as_tokens: bool = False) -> Card:
    """One example of a batch, by the first of its tensors."""
    for leaf in leaves(inputs):
        if isinstance(leaf, Tensor) and leaf.ndim:
            batch = to_array(leaf.to_dense())
            if as_tokens and batch.ndim == 2:
                words = tuple(map(str, batch[place]))
                return _card(words)._replace(words=words)
            return array_card(_pictures_if_any(batch)[place] if leaf.is_floating_point() else batch[place])
    return Card()


def cards_of(examples: Any, size: int, wanted: list[int]) -> dict[int, Card]:
    """Cards for some rows of a table, an array, or a sequence of texts or of Pillow images."""
    if not hasattr(examples, "__len__") or len(examples) != size:
        raise ExgradError(f"examples does not have {size} rows, as the data has. Pass one per example.")
    if isinstance(examples, pd.DataFrame):
        return table_cards(examples, wanted)
    if isinstance(examples, Tensor | np.ndarray | pd.Series):
        examples = _pictures_if_any(to_array(examples))
    return {row: _card(examples[row]) for row in wanted}


def _pictures_if_any(array: Any) -> Any:
    pictures = as_pictures(array) if array.dtype.kind in "biuf" else None
    return array if pictures is None else pictures


def _card(example: Any) -> Card:
    if isinstance(example, str):
        return Card(text=_shortened(example, MAX_TEXT))
    if isinstance(example, list | tuple | np.ndarray) and all(isinstance(word, str) for word in example):
        return _card(" ".join(example))
    if hasattr(example, "convert"):
        return Card(thumbnail(example.convert("RGB")))
    return array_card(to_array(example))
