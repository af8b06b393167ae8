"""What is to change, and how a new label is spelled so that it looks like the file's others."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from exgrad.mislabel.files.names import tidy
from exgrad.mislabel.files.table import label_text

Label = str | float | frozenset[str]  # a class, a value or a set of classes


class Edits(NamedTuple):
    labels: dict[int, Any]  # by row
    dropped: frozenset[int]


def speller(stored: list[Any], task: str, decimal: str | None) -> Callable[[Any], Any]:
    """A function from a `Label` to a cell of the type and style of those in `stored`."""
    if task == "regression":
        return _number_speller(stored, decimal)
    if task == "multilabel":
        return _set_speller(stored)
    return _by_text(stored).__getitem__


def _by_text(values: list[Any]) -> dict[str, Any]:
    """The first value of each spelling, such as the number 7 for "7"."""
    found = {tidy(label_text(value)): value for value in reversed(values)}
    return {text: value.strip() if isinstance(value, str) else value for text, value in found.items()}


def _number_speller(stored: list[Any], decimal: str | None) -> Callable[[float], Any]:
    texts = [cell for cell in stored if isinstance(cell, str)]
    # Three digits after the last mark may be a group of thousands, so those cells do not vote.
    marks = Counter(found[1] for cell in texts if (found := re.search(r"([.,])(\d{1,2}|\d{4,})\D*$", cell)))
    mark = decimal or max(".,", key=marks.__getitem__)
    as_text = 2 * len(texts) > len(stored)
    has_floats = any(isinstance(cell, float) for cell in stored)

    def spell(number: float) -> Any:
        value = int(number) if number.is_integer() and abs(number) < 2**53 and not has_floats else number
        return str(value).replace(".", mark) if as_text else value

    return spell


def _set_speller(stored: list[Any]) -> Callable[[frozenset[str]], Any]:
    if lists := [cell for cell in stored if isinstance(cell, list)]:
        items = _by_text([item for cell in lists for item in cell])
        return lambda names: [items.get(name, name) for name in _in_order(names)]
    texts = [cell.strip() for cell in stored if isinstance(cell, str)]
    if literal := next((text for text in texts if re.fullmatch(r"\[.+\]", text)), None):
        return lambda names: _list_like(literal, _in_order(names))
    separators = Counter(found[0] for text in texts if (found := re.search(r" ?[;|] ?", text)))
    separators = separators or Counter(found[0] for text in texts if (found := re.search(r", ?", text)))
    separator = max(separators, key=separators.__getitem__, default=";")
    return lambda names: separator.join(_in_order(names))


def _in_order(names: frozenset[str]) -> list[str]:
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name))


def _list_like(literal: str, names: list[str]) -> str:
    """A list that was saved as text: ["a", "b"], ['a', 'b'] or [1, 2]."""
    if literal[1] == '"':
        return json.dumps(names, ensure_ascii=False)
    return repr(names) if literal[1] == "'" else f"[{', '.join(names)}]"
