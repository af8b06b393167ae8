"""CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.exports.fasttext import is_fasttext, read_fasttext
from exgrad.mislabel.files.options import MAX_TABLE_BYTES, ReadOptions
from exgrad.mislabel.files.table import (
    HEAD_ROWS,
    TableFile,
    column_names,
    find_header,
    has_label,
    no_rows,
    read_header,
    repeats_header,
    split_off_labels,
)
from exgrad.mislabel.files.text_file import read_text
from exgrad.mislabel.files.token_labels import is_conll, labels_of_tokens
from exgrad.mislabel.findings import some

_DELIMITERS = ",;\t|"
# A number whose meaning does not depend on the decimal mark: 1.234 may be a thousand and more. 0143 is a code.
_PLAIN_NUMBER = re.compile(r"\s*(?![-+]?[1-9]\d{0,2}\.\d{3}\s*$|0\d)[-+]?\d+(\.\d+)?([eE][-+]?\d+)?\s*")
_SAMPLE_LINES = 1000
_CELLS_AT_ONCE = 2_000_000  # as strings, numbers take eight times their own memory


class _Record(NamedTuple):
    cells: list[str]
    first_line: int  # from 0
    end_line: int


def read_delimited(path: Path, options: ReadOptions, *, as_text: bool = False) -> TableFile:
    file = read_text(path, options.encoding)
    if is_fasttext(file):
        return read_fasttext(file)
    if is_conll(file.text):
        raise labels_of_tokens(path)
    csv.field_size_limit(MAX_TABLE_BYTES)
    lines = list(file.lines())
    delimiter = _delimiter(lines[:_SAMPLE_LINES], options, path)
    quote = _quote(file.text, lines[:_SAMPLE_LINES], delimiter, path)
    records = _records(lines, delimiter, quote)
    head = list(islice(records, HEAD_ROWS))
    header, label_place, start = read_header([record.cells for record in head], options, path)
    names = column_names(header)
    numeric = [
        place
        for place, name in enumerate(names)
        if not (as_text or place == label_place or options.is_named(name))
        and all(_is_plain(record.cells, place, delimiter) for record in head[start:])
    ]

    offsets = [0, *accumulate(map(len, lines))]
    numbers, spans, short = [], [], []

    def rows() -> Iterator[list[str]]:
        for cells, first, end in chain(head[start:], records):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ExgradError(
                    f"Line {first + 1} of {path} has {len(cells)} values, but the table has {len(header)} "
                    "columns, so it is ambiguous which belongs where. Put double quotes around values that "
                    f"contain {delimiter!r}."
                )
            if len(cells) < len(header) and any(name.strip() for name in header[len(cells) :]):
                short.append(first + 1)
            numbers.append(first + 1)
            spans.append((offsets[first], offsets[end]))
            cells = cells[: len(header)] + [""] * (len(header) - len(cells))
            yield (
                [""] * len(header) if options.header and repeats_header(cells, header, label_place) else cells
            )

    parts, remaining = [], rows()
    while part := list(islice(remaining, _CELLS_AT_ONCE // len(names) + 1)):
        parts.append(_with_numbers(part, numeric))
    if not parts:
        raise no_rows(path)
    table = pd.concat(parts, ignore_index=True).set_axis(names, axis=1)
    notes = file.notes
    if short:
        notes.append(f"Lines with fewer values than the header, taken to lack the last ones: {some(short)}.")
    if start and header[label_place].strip() in map(str.strip, table[names[label_place]]):
        notes.append(
            f"The label column's name, {names[label_place]!r}, is also one of its labels. If the first row "
            "is data, it was left out: pass --no-header."
        )

    layout = {"lines": numbers, "file": file, "spans": spans, "delimiter": delimiter, "quote": quote}
    return split_off_labels("delimited", table, label_place, notes, **layout)


def _is_plain(row: list[str], place: int, delimiter: str) -> bool:
    return delimiter == "," and place < len(row) and bool(_PLAIN_NUMBER.fullmatch(row[place]))


def _with_numbers(rows: list[list[str]], numeric: list[int]) -> pd.DataFrame:
    columns = [pd.Series(cells, dtype=object, copy=True) for cells in np.array(rows, dtype=object).T]
    for place in numeric:
        with suppress(ValueError):  # `interpret` reads what is not plain
            columns[place] = pd.to_numeric(columns[place])
    return pd.concat(columns, axis=1)


def _records(lines: list[str], delimiter: str, quote: str = '"') -> Iterator[_Record]:
    """The rows that are not blank."""
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote or None, skipinitialspace=True)
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield _Record(cells, start, reader.line_num)
        start = reader.line_num


def _quote(text: str, sample: list[str], delimiter: str, path: Path) -> str:
    """The character that quotes cells. An unclosed quote would swallow rows in silence."""

    def closes_until(quote: str) -> int:
        ends = f"{re.escape(delimiter)}\r\n"
        cell = f" *+(?:{quote}[^{quote}]*+(?:{quote}{quote}[^{quote}]*+)*+{quote} *?|(?!{quote})[^{ends}]*+)"
        match = re.match(rf"(?:{cell}(?:[{ends}]|\Z))*+", text) if quote in text else None
        return match.end() if match else len(text)

    def evenness(quote: str) -> int:
        return max(Counter(len(row.cells) for row in _records(sample, delimiter, quote)).values(), default=0)

    if (
        "'" in text
        and closes_until("'") == len(text)
        and (text.startswith("'") or evenness("'") > evenness('"'))
    ):
        return "'"
    if (end := closes_until('"')) == len(text):
        return '"'
    if delimiter == "\t":  # there, quotes are often mere text
        return ""
    line = len(re.findall(r"\r\n?|\n", text[:end])) + 1
    raise ExgradError(
        f"A quoted value on line {line} of {path} does not close where its cell ends, so the rows "
        'cannot be told apart. Close it, and write a quote within it twice ("").'
    )


def _delimiter(lines: list[str], options: ReadOptions, path: Path) -> str:
    """The one under which the header has the label, and the rows are as wide as the header."""
    if options.delimiter is not None:
        given = {"tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter)
        if len(given) != 1 or given in "\"'\r\n":
            raise ExgradError(f"--delimiter {given!r} cannot separate columns. Pass one character, or 'tab'.")
        return given
    merits = dict.fromkeys(_DELIMITERS, (False, 0.0))
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            head = [record.cells for record in islice(_records(lines, delimiter), HEAD_ROWS)]
            header, *rows = head[find_header(head, options.label_column) :] if head else [[]]
            if len(header) > 1:
                even = sum(len(row) == len(header) for row in rows) / max(len(rows), 1)
                merits[delimiter] = (has_label(header, options.label_column), even)
    if not options.header and max(merits.values()) == (False, 0.0):
        return " "  # as in many of UCI's .data files
    best = [delimiter for delimiter, merit in merits.items() if merit == max(merits.values())]
    if not options.header:  # 1,5;2,5;cat splits evenly at commas too, but a semicolon is no decimal mark
        return best[-1]
    if len(best) > 1 and merits[best[0]][0]:
        raise ExgradError(
            f"{path} is ambiguous: its columns could be separated by any of {some(best)}. Pass --delimiter."
        )
    return best[0]
