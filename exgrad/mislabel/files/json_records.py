"""JSON objects: one per line, or in one array."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.exports import label_studio, prodigy
from exgrad.mislabel.files.names import encodable, fold
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.table import TableFile, find_label, has_label, no_rows, split_off_labels
from exgrad.mislabel.files.text_file import Span, read_text

_AS_RECORDS = "Write one {...} per row, on a line each or in one array, as to_json(orient='records') does."
_GAP = re.compile(r"[\s\ufeff]*")
_ARRAY_GAP = re.compile(r"\s*,?\s*")
_LINE_END = re.compile(r"\r\n?|\n")
_REST_OF_LINE = re.compile(r"([^\S\r\n]*(\r\n?|\n))?")


def read_json(path: Path, options: ReadOptions) -> TableFile:
    file = read_text(path, options.encoding)
    opening = re.match(r"\s*\[", file.text)
    # A key that is spelled differently from one object to the next is still one column.
    spellings: dict[str, str] = {}
    rows: list[dict[str, Any]] = []
    tasks: list[dict[str, Any]] = []  # Label Studio's
    lines, spans = [], []
    for record, line, span in _objects(file.text, opening.end() if opening else 0, path):
        if tasks or (not rows and label_studio.is_task(record) and not _has_label(record, options)):
            tasks.append(record)
            record = {"id": record.get("id"), **record.get("data", {})}
        flat = _flatten(record, options.is_named)
        row = {spellings.setdefault(fold(key), key.strip()): value for key, value in flat.items()}
        rows.append(row if len(row) == len(flat) else flat)
        lines.append(line)
        spans.append(span)
    if not rows:
        raise no_rows(path)
    if len(rows) == 1 and (
        isinstance(rows[0].get(options.label_column, {}), dict)
        or all(isinstance(v, list) for v in rows[0].values())
    ):
        raise ExgradError(f"{path} holds a single JSON object, not one per row. {_AS_RECORDS}")
    table = pd.DataFrame(rows, dtype=object)
    kind = "json_array" if opening else "json_lines"
    layout: dict[str, Any] = {"lines": lines, "file": file, "spans": spans}
    if tasks:
        name, votes = label_studio.read_answers(tasks, options.label, path)
        answers = {vote.row: vote.value for vote in votes}
        table.insert(0, name, [answers.get(row) for row in table.index], allow_duplicates=True)
        layout |= {"votes": votes, "unlabelled": frozenset(table.index) - answers.keys()}
        return split_off_labels(kind, table, 0, file.notes, **layout)
    label = options.label_column
    if prodigy.is_export(table):
        label = options.label or prodigy.label_column(table)
        layout["unlabelled"] = prodigy.without_label(table, label)
        file.notes.append(f"Read as Prodigy's: the labels are in {label!r}, and count as the answers say.")
    return split_off_labels(kind, table, find_label(list(table.columns), label, path), file.notes, **layout)


def _has_label(record: dict[str, Any], options: ReadOptions) -> bool:
    return has_label(list(_flatten(record, options.is_named)), options.label_column)


def _objects(text: str, start: int, path: Path) -> Iterator[tuple[dict[str, Any], int, Span]]:
    """Each object with its line and its span. An array's begin at `start`, after the bracket."""
    decode, in_array = json.JSONDecoder(strict=False).raw_decode, start > 0
    gap, line, counted, end = _ARRAY_GAP if in_array else _GAP, 1, 0, start
    while True:
        start = _skip(gap, text, end)
        if (
            text.startswith("]", start) and _skip(_GAP, text, start + 1) == len(text)
            if in_array
            else start == len(text)
        ):
            return
        line, counted = line + len(_LINE_END.findall(text, counted, start)), start
        try:
            record, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            record = error
        if not isinstance(record, dict):
            cause = f" ({record.msg})" if isinstance(record, json.JSONDecodeError) else ""
            raise ExgradError(f"Line {line} of {path} is not a JSON object{cause}. {_AS_RECORDS}")
        end = end if in_array else _skip(_REST_OF_LINE, text, end)
        yield record, line, (start, end)


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _flatten(record: dict[str, Any], is_label: Callable[[str], bool], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and not is_label(prefix + key):
            flat |= _flatten(value, is_label, f"{prefix}{key}.")
        else:
            flat[encodable(prefix + key)] = encodable(value) if isinstance(value, str) else value
    return flat
