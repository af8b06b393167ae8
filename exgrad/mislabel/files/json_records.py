"""JSON objects: one per line, or in one array."""

import json
import re
from bisect import bisect_right
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import DataFile, Edits, ReadOptions
from exgrad.mislabel.files.exports import label_studio, prodigy
from exgrad.mislabel.files.names import encodable, fold
from exgrad.mislabel.files.refusals import no_rows
from exgrad.mislabel.files.table import has_label, label_columns
from exgrad.mislabel.files.text_file import Span, TextFile, replaced

_AS_RECORDS = "Write one {...} per row, on a line each or in one array, as to_json(orient='records') does."
_TOKEN = re.compile(r"[^\s\ufeff,:]")
_REST_OF_LINE = re.compile(r"[^\S\r\n]*(\r\n?|\n)")
_DECODER = json.JSONDecoder(strict=False)


def read_json(path: Path, options: ReadOptions) -> DataFile:
    file = TextFile(path, options.encoding)
    in_array = file.text.lstrip().startswith("[")
    whole = {fold(name) for name in (options.label_column, *options.label_column.split(","))}
    spellings: dict[str, str] = {}  # of each key, which may differ from one object to the next
    rows: list[dict[str, Any]] = []
    tasks: list[dict[str, Any]] = []  # Label Studio's
    spans = []
    for record, span in _objects(file, in_array, path):
        flat = _flatten(record, whole)
        is_first_task = not rows and label_studio.is_task(record)
        if tasks or (is_first_task and not has_label([*flat], options.label_column)):
            tasks.append(record)
            flat = _flatten({"id": record.get("id"), **record.get("data", {})}, ())
        row = {spellings.setdefault(fold(key), key.strip()): value for key, value in flat.items()}
        rows.append(row if len(row) == len(flat) else flat)
        spans.append(span)
    if not rows:
        raise no_rows(path)
    has_columns = all(isinstance(value, list) for value in rows[0].values())
    if len(rows) == 1 and (has_columns or isinstance(rows[0].get(options.label_column, {}), dict)):
        raise ExgradError(f"{path} holds a single JSON object, not one per row. {_AS_RECORDS}")

    table, lines = pd.DataFrame(rows, dtype=object), [bisect_right(file.starts, start) for start, _ in spans]
    write = partial(_write, file, spans, in_array)
    if tasks:
        question, answers = label_studio.read_answers(tasks, options.label, path)
        return DataFile(table, [question], write, file.notes, lines, answers=answers)
    label, void = options.label_column, set[int]()
    if prodigy.is_export(table):
        label, void = prodigy.read_answers(table, options.label)
        file.notes.append(f"Read as Prodigy's: the labels are in {label!r}, and count as the answers say.")
    return DataFile(table, label_columns([*table], label, path), write, file.notes, lines, void)


def _values(text: str, start: int) -> Iterator[tuple[Any, Span]]:
    """The values from `start` to the next closing bracket, among which an object's keys count too."""
    while (token := _TOKEN.search(text, start)) and token[0] not in "]}":
        value, start = _DECODER.raw_decode(text, token.start())
        yield value, (token.start(), start)


def _objects(file: TextFile, in_array: bool, path: Path) -> Iterator[tuple[dict[str, Any], Span]]:
    """Outside an array, an object's span takes the end of its line along."""
    text, cause = file.text, ""
    end = text.index("[") + 1 if in_array else 0
    try:
        for record, (start, stop) in _values(text, end):
            if not isinstance(record, dict):
                break
            line_end = None if in_array else _REST_OF_LINE.match(text, stop)
            end = line_end.end() if line_end else stop
            yield record, (start, end)
    except (ValueError, RecursionError) as error:
        cause = f" ({getattr(error, 'msg', error)})"
    rest = _TOKEN.search(text, end)
    place = rest.start() if rest else len(text)
    if text[place:].strip() != ("]" if in_array else ""):
        line = bisect_right(file.starts[:-1], place)
        raise ExgradError(f"Line {line} of {path} is not a JSON object{cause}. {_AS_RECORDS}")


def _flatten(record: dict[str, Any], whole: Container[str], prefix: str = "") -> dict[str, Any]:
    """With dotted names for nested keys, except within those that are to stay `whole`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and fold(prefix + key) not in whole:
            flat |= _flatten(value, whole, f"{prefix}{key}.")
        else:
            flat[encodable(prefix + key)] = encodable(value) if isinstance(value, str) else value
    return flat


def _write(file: TextFile, spans: list[Span], in_array: bool, target: Path, edits: Edits) -> None:
    """In an array, a dropped row takes the comma after it along, or the one before it if no row is left to follow."""
    last, own = max(set(range(len(spans))) - edits.dropped, default=0), list(spans)
    for row in edits.dropped if in_array else ():
        own[row] = (spans[row][0], spans[row + 1][0]) if row < last else (spans[row - 1][1], spans[row][1])
    file.write(own, partial(_relabel, file.text), target, edits)


def _relabel(text: str, record: str, column: str, value: Any) -> str:
    def dumped(value: Any) -> str:
        """With escapes, unless the file has these characters without."""
        plain = json.dumps(value, ensure_ascii=False)
        return plain if all(letter.isascii() or letter in text for letter in plain) else json.dumps(value)

    spans = {name.strip(): span for name, span in _members(record, 0, fold(column))}
    if span := spans.get(column) or {fold(name): span for name, span in spans.items()}.get(fold(column)):
        return replaced(record, span, dumped(value))
    end = len(record[: record.rindex("}")].rstrip())
    return replaced(record, (end, end), f"{', ' if spans else ''}{dumped(column)}: {dumped(value)}")


def _members(record: str, start: int, wanted: str, prefix: str = "") -> Iterator[tuple[str, Span]]:
    """The dotted name and the span of each value on the way to `wanted`, in the object or list at `start`."""
    values = list(_values(record, start + 1))
    keys = [key for key, _ in values[::2]] if record[start] == "{" else range(len(values))
    for key, (value, span) in zip(keys, values[1::2] if record[start] == "{" else values, strict=True):
        name = encodable(f"{prefix}{key}")
        yield name, span
        if isinstance(value, dict | list) and wanted.startswith(fold(f"{name}.")):
            yield from _members(record, span[0], wanted, f"{name}.")
