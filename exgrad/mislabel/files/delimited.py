"""CSV and TSV. pandas' parser does not tell where a row lies in the text, which a faithful copy needs."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import DataFile, ReadOptions
from exgrad.mislabel.files.exports.fasttext import is_fasttext, read_fasttext
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.refusals import MAX_TABLE_BYTES
from exgrad.mislabel.files.table import HEAD_ROWS, find_header, has_label, read_header, rows_without_data
from exgrad.mislabel.files.text_file import TextFile, replaced
from exgrad.mislabel.files.token_labels import is_conll, labels_of_tokens
from exgrad.mislabel.findings import some

_PLAIN_NUMBER = re.compile(r"\s*(?!0\d)[-+]?\d+(\.\d+)?([eE][-+]?\d+)?\s*")  # 0143 is a code
_FRACTION = re.compile(r"\b0\.|\.(?!\d{3}\b)|[eE]")  # 36.159 may be a whole number
_SAMPLE_LINES = 1000
_CELLS_AT_ONCE = 2_000_000  # as strings, numbers take eight times their own memory


def read_delimited(path: Path, options: ReadOptions) -> DataFile:
    file = TextFile(path, options.encoding)
    if options.header and is_fasttext(file.text):
        return read_fasttext(file)
    if is_conll(file.text):
        raise labels_of_tokens(path)
    csv.field_size_limit(MAX_TABLE_BYTES)
    lines = file.lines()
    delimiter = _delimiter(lines[:_SAMPLE_LINES], options, path)
    quote = _quote(file.text, lines[:_SAMPLE_LINES], delimiter, path)
    records = _records(lines, delimiter, quote)
    head = list(islice(records, HEAD_ROWS))
    names, labels, start = read_header([cells for cells, *_ in head], options, path)
    width = sum(not name.startswith("Unnamed: ") for name in names[1:]) + 1
    numbers, spans, short = [], [], []

    def rows() -> Iterator[list[str]]:
        for cells, first, end in chain(head[start:], records):
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ExgradError(
                    f"Line {first + 1} of {path} has {len(cells)} values, but the table has {len(names)} "
                    "columns, so it is ambiguous which belongs where. Put double quotes around values that "
                    f"contain {delimiter!r}."
                )
            if len(cells) < width:
                short.append(first + 1)
            numbers.append(first + 1)
            spans.append((file.starts[first], file.starts[end]))
            yield cells[: len(names)] + [""] * (len(names) - len(cells))

    spelled = {fold(name) for name in (*labels, options.annotator, options.item) if name}
    may_be_numbers = [name for name in names if fold(name) not in spelled]
    table = _as_table(rows(), names, may_be_numbers if delimiter == "," and not options.as_text else [])
    if short:
        file.notes.append(f"These lines have too few values, and are taken to lack the last: {some(short)}.")
    void = rows_without_data(table, labels[0], options.header, file.notes)
    write = partial(file.write, spans, partial(_relabel, names, delimiter, quote))
    return DataFile(table, labels, write, file.notes, numbers, void, delimiter)


def _as_table(rows: Iterator[list[str]], names: list[str], may_be_numbers: list[str]) -> pd.DataFrame:
    """Plain numbers are converted here, many times faster than `interpret` reads all that is left as text."""
    parts: list[pd.DataFrame] = []
    while chunk := list(islice(rows, _CELLS_AT_ONCE // len(names) + 1)):
        cells = zip(names, np.array(chunk, dtype=object).T, strict=True)
        columns = {name: pd.Series(column, dtype=object, copy=True) for name, column in cells}
        for name in may_be_numbers:
            head = columns[name][:HEAD_ROWS].tolist()
            if all(map(_PLAIN_NUMBER.fullmatch, head)):
                with suppress(ValueError):
                    numbers = pd.to_numeric(columns[name])
                    if numbers.dtype.kind != "f" or any(map(_FRACTION.search, head)):
                        columns[name] = numbers
        parts.append(pd.concat(columns, axis=1))
    return pd.concat(parts, ignore_index=True)


def _records(lines: list[str], delimiter: str, quote: str = '"') -> Iterator[tuple[list[str], int, int]]:
    """The rows that are not blank, each with its first line and the line after it, from 0."""
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote or None, skipinitialspace=True)
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield cells, start, reader.line_num
        start = reader.line_num


def _delimiter(lines: list[str], options: ReadOptions, path: Path) -> str:
    """The one under which the header has the label, and the rows are as wide as the header."""
    if options.delimiter is not None:
        given = {"tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter)
        if len(given) != 1 or given in "\"'\r\n":
            raise ExgradError(f"--delimiter {given!r} cannot separate columns. Pass one character, or 'tab'.")
        return given
    merits = dict.fromkeys(",;\t|", (False, 0.0))
    for delimiter in merits:
        with suppress(csv.Error):
            head = [cells for cells, *_ in islice(_records(lines, delimiter), HEAD_ROWS)]
            header, *rows = head[find_header(head, options.label_column) :] if head else [[]]
            if len(header) > 1:
                even = sum(len(row) == len(header) for row in rows) / max(len(rows), 1)
                merits[delimiter] = (has_label(header, options.label_column), even)
    best = [delimiter for delimiter, merit in merits.items() if merit == max(merits.values())]
    if not options.header:
        # 1,5;2,5;cat splits evenly at commas too, but a semicolon is no decimal mark. UCI's files often have spaces.
        return best[-1] if any(merits[best[-1]]) else " "
    if len(best) > 1 and merits[best[0]][0]:
        raise ExgradError(
            f"{path} is ambiguous: its columns could be separated by any of {some(best)}. Pass --delimiter."
        )
    return best[0]


def _quote(text: str, sample: list[str], delimiter: str, path: Path) -> str:
    """The character that quotes cells, if any. An unclosed quote would swallow rows in silence."""

    def closes_until(quote: str) -> int:
        ends = f"{re.escape(delimiter)}\r\n"
        cell = f" *+(?:{quote}[^{quote}]*+(?:{quote}{quote}[^{quote}]*+)*+{quote} *?|(?!{quote})[^{ends}]*+)"
        match = re.match(rf"(?:{cell}(?:[{ends}]|\Z))*+", text) if quote in text else None
        return match.end() if match else len(text)

    def evenness(quote: str) -> int:
        widths = Counter(len(cells) for cells, *_ in _records(sample, delimiter, quote))
        return max(widths.values(), default=0)

    opens_a_cell = any(cell.startswith("'") for cells, *_ in _records(sample, delimiter) for cell in cells)
    helps = text.startswith("'") or (opens_a_cell and evenness("'") > evenness('"'))
    if helps and closes_until("'") == len(text):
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


def _relabel(names: list[str], delimiter: str, quote: str, record: str, column: str, value: Any) -> str:
    """The cell keeps its quotes and the spaces around it. A row that is too short gains empty cells."""
    in_quotes = r'(?:"[^"]*(?:""[^"]*)*")?'.replace('"', quote) if quote else ""
    pattern = f" *({in_quotes}[^{re.escape(delimiter)}]*?) *?{re.escape(delimiter)}"
    body = record.rstrip("\r\n")
    padded = body + delimiter * len(names)
    cell = next(islice(re.finditer(pattern, padded), names.index(column), None))
    new = str(value)
    if quote and (cell[1].startswith(quote) or any(mark in new for mark in f"{quote}\r\n{delimiter}")):
        new = quote + new.replace(quote, 2 * quote) + quote
    return replaced(padded[: max(len(body), cell.end(1))], cell.span(1), new) + record[len(body) :]
