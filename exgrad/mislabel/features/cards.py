"""How the report shows one example: a picture, a text, named values, or several of these."""

from collections import Counter
from collections.abc import Iterable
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


def table_cards(table: pd.DataFrame, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
    """All with the same columns, so that they can be aligned. Of too many, the most often `marked` are kept."""
    part, counts = table.iloc[rows].dropna(axis=1, how="all"), Counter(marked)
    columns = [column for _, column in part.items()]
    is_text = np.array([_is_running_text(column, alone=len(columns) == 1) for column in columns], bool)
    by_use = sorted(np.flatnonzero(~is_text), key=lambda place: -counts[str(part.columns[place])])
    texts = [columns[place] for place in np.flatnonzero(is_text)]
    kept = [columns[place] for place in sorted(by_use[:MAX_FIELDS])]
    cards = {}
    # Cell by cell, as a row of mixed types would widen float32 and show its rounding.
    for place, row in enumerate(rows):
        text = "\n".join(filter(None, (_as_text(column.iat[place]) for column in texts)))
        fields = tuple((str(one.name), _shortened(_as_text(one.iat[place]), _MAX_VALUE)) for one in kept)
        cards[row] = Card(None, _shortened(text, MAX_TEXT), fields, len(by_use) - len(kept))
    return cards


def numbered_card(numbers: Any, values: Any) -> Card:
    pairs = zip(numbers, values[:MAX_FIELDS], strict=False)
    fields = tuple((str(number), _as_text(value)) for number, value in pairs)
    return Card(fields=fields, hidden_fields=len(values) - len(fields))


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


def batch_card(inputs: Any, place: int, *, as_tokens: bool = False) -> Card:
    """One example of a batch, by the first of its tensors."""
    for leaf in leaves(inputs):
        if isinstance(leaf, Tensor) and leaf.ndim:
            batch = to_array(leaf.to_dense())
            if as_tokens and batch.ndim == 2:
                words = tuple(map(str, batch[place]))
                return _card(words)._replace(words=words)
            return _card(_pictures_if_any(batch)[place] if leaf.is_floating_point() else batch[place])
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
    array = to_array(example)
    if array.ndim > 1 and (pictures := as_pictures(array[None])) is not None:
        return Card(thumbnail(as_image(pictures[0])))
    values = array.astype(np.float64).round(5) if array.dtype.kind == "f" else array
    return numbered_card(range(array.size), values.ravel())
