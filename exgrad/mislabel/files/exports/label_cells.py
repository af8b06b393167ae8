"""The ways in which tools wrap a label, or join several, and the way back."""

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from exgrad.mislabel.files.table import TableFile, label_text

_LEVELS = " > "  # between those of a taxonomy
_SEPARATORS = "# /+"  # doccano's is the first


def with_plain_labels(table: TableFile, task: str) -> TableFile:
    """Every label as a name, a number or a list of names, with `wrap` to store a new one as the others are."""
    stored = [vote.value for vote in table.votes] or table.label_values
    plain: Callable[[Any], Any] = _unwrapped
    if (template := next((cell for cell in stored if _unwrapped(cell) is not cell), None)) is not None:
        has_bare = any(isinstance(cell, str) and cell and _unwrapped(cell) is cell for cell in stored)

        def wrap(label: Any) -> Any:
            names = label if isinstance(label, list) else [label]
            return names[0] if has_bare and len(names) == 1 else _wrapped(names, template)

    elif task == "multilabel" and (separator := _separator(stored)):

        def plain(cell: Any) -> Any:
            return cell.strip().split(separator) if isinstance(cell, str) else cell

        def wrap(label: Any) -> Any:
            return separator.join(label)

    else:
        return table
    values = list(map(plain, table.label_values))
    votes = [vote._replace(value=plain(vote.value)) for vote in table.votes]
    return table._replace(label_values=values, labels=list(map(label_text, values)), votes=votes, wrap=wrap)


def _unwrapped(cell: Any) -> Any:
    value = cell
    if isinstance(cell, str) and cell.startswith(('{"', '[{"')):
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
    match value[0] if isinstance(value, list) and len(value) == 1 else value:
        case {"start": _} | {"x": _} | {"start_offset": _}:
            return cell
        case {"choices": list(names)}:
            return names
        case {"taxonomy": list(paths)}:
            return [_LEVELS.join(map(str, levels)) for levels in paths]
        case {"rating": number} | {"number": number}:
            return number
        case dict(marks) if all(mark in (0, 1) for mark in marks.values()):  # spaCy's `cats`
            return [name for name, mark in marks.items() if mark]
    return cell


def _wrapped(names: list[Any], template: Any) -> Any:
    if isinstance(template, str):
        return json.dumps(_wrapped(names, json.loads(template)), ensure_ascii=False, separators=(",", ":"))
    if isinstance(template, list):
        return [_wrapped(names, template[0])]
    paths = [str(name).split(_LEVELS) for name in names]
    number = names[0] if names else None
    for key, value in {"choices": names, "taxonomy": paths, "rating": number, "number": number}.items():
        if key in template:
            return {key: value}
    kind = type(next(iter(template.values()), 1))
    return {name: kind(name in names) for name in [*template, *names]}


def _separator(cells: list[Any]) -> str | None:
    """In a column without the usual separators: one that splits a cell into labels that other cells have too."""
    distinct = {cell.strip() for cell in cells if isinstance(cell, str)}
    for separator in "" if any(re.search(r"[;|,\[]", cell) for cell in distinct) else _SEPARATORS:
        sets = [set(cell.split(separator)) for cell in distinct]
        uses = Counter(name for names in sets for name in names)
        if any(
            len(names) > 1 and names & distinct - {""} and min(map(uses.__getitem__, names)) > 1
            for names in sets
        ):
            return separator
    return None
