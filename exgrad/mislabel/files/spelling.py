"""The ways in which tools and people store a label: from a cell to the label, and back to a cell like the others."""

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import mode
from typing import Any

import pandas as pd

from exgrad.mislabel.files.names import label_text, tidy
from exgrad.mislabel.files.number_style import NumberStyle
from exgrad.mislabel.label_sets import split_labels

_LEVELS = " > "  # between those of a taxonomy
_SEPARATORS = "# /+"  # doccano's is the first
_SINGLE = ("rating", "number", "selected")  # Label Studio's keys for one value


def plain_labels(stored: list[Any], task: str) -> list[Any]:
    """Every label as a name, a number or a list of names. Cells of no known kind stay as they are."""
    plain = list(map(_unwrapped, stored))
    if task != "multilabel":
        return plain
    if any(label is not cell for label, cell in zip(plain, stored, strict=True)):
        # Beside wrapped lists, a bare text is one name, even if it has a comma.
        return [[label] if isinstance(label, str) and label else label for label in plain]
    separator = _separator({cell.strip() for cell in stored if isinstance(cell, str)})
    return [cell.strip().split(separator) if separator and isinstance(cell, str) else cell for cell in stored]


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
        case {"rating": label} | {"number": label} | {"selected": label}:
            return label
        case dict(marks) if all(mark in (0, 1) for mark in marks.values()):  # spaCy's `cats`
            return [name for name, mark in marks.items() if mark]
    return cell


def _separator(cells: set[str]) -> str | None:
    """In a column without the usual separators: one that splits a cell into labels that other cells have too."""
    for separator in "" if any(re.search(r"[;|,\[]", cell) for cell in cells) else _SEPARATORS:
        sets = [set(cell.split(separator)) for cell in cells]
        uses = Counter(name for names in sets for name in names)
        shared = [names for names in sets if min(uses[name] for name in names) > 1]
        if any(len(names) > 1 and names & cells - {""} for names in shared):
            return separator
    return None


def new_cells(answers: pd.DataFrame, labels: dict[int, Any], style: NumberStyle | None) -> list[Any]:
    """For the answers that get one of `labels`, cells like the file's others. Only numbers have a `style`."""
    wrapper = next((cell for cell in answers["stored"] if _unwrapped(cell) is not cell), None)
    if style is not None:
        numbers = _numbers(answers, labels, style)
        return [number if wrapper is None else _wrapped([number], wrapper) for number in numbers]
    if any(isinstance(label, frozenset) for label in labels.values()):
        spell = _set_speller(answers, wrapper)
        return [spell(sorted(label, key=_numbers_in_order)) for label in labels.values()]
    firsts = answers.drop_duplicates("label").set_index("label")["stored"]  # where each class first occurs
    return [cell.strip() if isinstance(cell, str) else cell for cell in firsts[list(labels.values())]]


def _numbers_in_order(name: str) -> tuple[int, str]:
    return int(name) if name.isdecimal() else -1, name


def _numbers(answers: pd.DataFrame, labels: dict[int, float], style: NumberStyle) -> list[Any]:
    kinds = Counter(map(type, answers["plain"][answers["label"] != ""]))
    if 2 * kinds[str] > kinds.total():
        return [style.spell(value, answers["text"][place]) for place, value in labels.items()]
    limit = 0 if kinds[float] else 2**53
    return [int(value) if value.is_integer() and abs(value) < limit else value for value in labels.values()]


def _set_speller(answers: pd.DataFrame, wrapper: Any) -> Callable[[list[str]], Any]:
    stored = zip(answers["stored"], answers["text"], strict=True)
    texts = {cell.strip(): split_labels(text) for cell, text in stored if isinstance(cell, str) and cell}
    if wrapper is not None:
        has_bare = any(_unwrapped(text) is text for text in texts)
        return lambda names: names[0] if has_bare and len(names) == 1 else _wrapped(names, wrapper)
    if lists := [cell for cell in answers["stored"] if isinstance(cell, list)]:
        items = {tidy(label_text(item)): item for cell in lists for item in cell}
        return lambda names: [items.get(name, name) for name in names]
    if literal := next((text for text in texts if re.fullmatch(r"\[.+\]", text)), None):  # a list as text
        if literal[1] == '"':
            return partial(json.dumps, ensure_ascii=False)
        return repr if literal[1] == "'" else lambda names: f"[{', '.join(names)}]"
    between = [text.removeprefix(own[0]).partition(own[1])[0] for text, own in texts.items() if len(own) > 1]
    return mode([*filter(None, between)] or [";"]).join


def _wrapped(names: list[Any], like: Any) -> Any:
    if isinstance(like, str):
        separators = (", ", ": ") if '": ' in like else (",", ":")
        return json.dumps(_wrapped(names, json.loads(like)), ensure_ascii=False, separators=separators)
    if isinstance(like, list):
        return [_wrapped(names, like[0])]
    forms = {"choices": names, "taxonomy": [str(name).split(_LEVELS) for name in names]}
    for key, value in (forms | dict.fromkeys(_SINGLE, names[0] if names else None)).items():
        if key in like:
            return {key: value}
    kind = type(next(iter(like.values()), 1))
    return {name: kind(name in names) for name in [*like, *names]}
