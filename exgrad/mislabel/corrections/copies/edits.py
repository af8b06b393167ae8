"""What is to change, and how a new label is spelled so that it looks like the file's others."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from exgrad.mislabel.files.names import tidy
from exgrad.mislabel.files.number_style import NumberStyle
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.table import TableFile, label_text

Label = str | float | frozenset[str]  # a class, a value or a set of classes


class Edits(NamedTuple):
    labels: dict[int, Any]  # by row
    dropped: frozenset[int]


def by_column(table: TableFile, edits: Edits) -> list[tuple[TableFile, dict[int, Any]]]:
    """For each column that changes: the table as if that held the label, and the new cells by row."""
    stored = {row: table.wrap(label) if table.wrap else label for row, label in edits.labels.items()}
    columns: dict[str, dict[int, Any]] = {} if table.votes else {table.label_name: stored}
    for vote in table.votes:
        if vote.row in stored and label_text(vote.value) != label_text(edits.labels[vote.row]):
            columns.setdefault(vote.column, {})[vote.row] = stored[vote.row]
    places = {name: place for place, name in enumerate(table.columns)}
    return [
        (table._replace(label_name=name, label_place=places.get(name, 0)), new)
        for name, new in columns.items()
    ]


def spelled(
    labels: dict[int, Any], stored: list[Any], options: ReadOptions, delimiter: str | None
) -> dict[int, Any]:
    """Each row's new `Label` as a cell of the type and style of those in `stored`."""
    if options.task != "regression":
        spell = _set_speller(stored) if options.task == "multilabel" else _by_text(stored).__getitem__
        return {row: spell(label) for row, label in labels.items()}
    if 2 * sum(isinstance(cell, str) for cell in stored) > len(stored):
        cells = list(map(label_text, stored))
        style = NumberStyle.of(cells, options.decimal, delimiter)
        return {row: style.spell(number, cells[row]) for row, number in labels.items()}
    limit = 0 if any(isinstance(cell, float) for cell in stored) else 2**53
    return {
        row: int(value) if value.is_integer() and abs(value) < limit else value
        for row, value in labels.items()
    }


def _by_text(values: list[Any]) -> dict[str, Any]:
    """The first value of each spelling, such as the number 7 for "7"."""
    found = {tidy(label_text(value)): value for value in reversed(values)}
    return {text: value.strip() if isinstance(value, str) else value for text, value in found.items()}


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
