"""CSV and TSV."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.options import MAX_TABLE_BYTES, ReadOptions
from exgrad.mislabel.files.table import (
    HEAD_ROWS,
    TableFile,
    column_names,
    find_header,
    fold,
    no_rows,
    read_header,
    repeats_header,
    split_off_labels,
)
from exgrad.mislabel.files.text_file import read_text
from exgrad.mislabel.findings import some

_DELIMITERS = ",;\t|"
# A number whose meaning does not depend on the decimal mark: 1.234 may be a thousand and more.
_PLAIN_NUMBER = re.compile(r"\s*(?![-+]?[1-9]\d{0,2}\.\d{3}\s*$)[-+]?\d+(\.\d+)?([eE][-+]?\d+)?\s*")


class _Record(NamedTuple):
    cells: list[str]
    first_line: int  # from 0
    end_line: int


def read_delimited(path: Path, options: ReadOptions, *, as_text: bool = False) -> TableFile:
    csv.field_size_limit(MAX_TABLE_BYTES)
    file = read_text(path, options.encoding)
    lines = list(file.lines())
    delimiter = _delimiter(lines, options, path)
    quoted = _is_quoted(lines, delimiter, path)
    head = [record.cells for record in islice(_records(lines, delimiter, quoted), HEAD_ROWS)]
    header, label_place, start = read_header(head, options, path)

    # The rows reach pandas rewritten in one plain dialect, so that it cannot count them differently.
    body = io.BytesIO()
    stream = io.TextIOWrapper(body, "utf-8", newline="")
    writer = csv.writer(stream)
    offsets = [0, *accumulate(map(len, lines))]
    labels, numbers, spans, short = [], [], [], []
    for cells, first, end in islice(_records(lines, delimiter, quoted), start, None):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ExgradError(
                f"Line {first + 1} of {path} has {len(cells)} values, but the table has {len(header)} "
                "columns, so it is ambiguous which belongs where. Put quotes around values that contain "
                f"{delimiter!r}."
            )
        if len(cells) < len(header) and any(name.strip() for name in header[len(cells) :]):
            short.append(first + 1)
        cells = cells[: len(header)] + [""] * (len(header) - len(cells))
        if options.header and repeats_header(cells, header, label_place):
            cells = [""] * len(header)
        writer.writerow(cells)
        labels.append(cells[label_place])
        numbers.append(first + 1)
        spans.append((offsets[first], offsets[end]))
    if not labels:
        raise no_rows(path)
    stream.flush()
    body.seek(0)

    names = column_names(header)
    plain = [all(_is_plain(row, place, delimiter) for row in head[start:]) for place in range(len(names))]
    texts = {name: object for name, numeric in zip(names, plain, strict=True) if as_text or not numeric}
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):  # mixed cells are fine
        table = pd.read_csv(body, names=names, dtype=texts, na_filter=False, skip_blank_lines=False)
    table[names[label_place]] = pd.Series(labels, dtype=object)
    notes = file.notes
    if short:
        notes.append(f"Lines with fewer values than the header, taken to lack the last ones: {some(short)}.")
    if start and header[label_place].strip() in map(str.strip, labels):
        notes.append(
            f"The label column's name, {names[label_place]!r}, is also one of its labels. If the first row "
            "is data, it was left out: pass --no-header."
        )

    layout = {"lines": numbers, "file": file, "spans": spans, "delimiter": delimiter, "quoted": quoted}
    return split_off_labels("delimited", table, label_place, notes, **layout)


def _is_plain(row: list[str], place: int, delimiter: str) -> bool:
    return delimiter == "," and place < len(row) and bool(_PLAIN_NUMBER.fullmatch(row[place]))


def _records(lines: list[str], delimiter: str, quoted: bool = True) -> Iterator[_Record]:
    """The rows that are not blank."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)  # type: ignore[arg-type]
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield _Record(cells, start, reader.line_num)
        start = reader.line_num


def _is_quoted(lines: list[str], delimiter: str, path: Path) -> bool:
    """An unclosed quote would swallow rows in silence. In a TSV, it shows that quotes are mere text."""
    if not any('"' in line for line in lines):
        return True
    # Spaces after a closing quote are harmless, but strict reading would refuse them.
    spaces = re.compile(f'" +(?={re.escape(delimiter)}|\r|$)')
    reader = csv.reader(
        (spaces.sub('"', line) for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    start = 0
    try:
        for _ in reader:
            start = reader.line_num
    except csv.Error as error:
        if delimiter == "\t":
            return False
        raise ExgradError(
            f"A quoted value on line {start + 1} of {path} does not close where its cell ends, so the rows "
            'cannot be told apart. Close it, and write a quote within it twice ("").'
        ) from error
    return True


def _delimiter(lines: list[str], options: ReadOptions, path: Path) -> str:
    """The one under which the header has the label, and the rows are as wide as the header."""
    if options.delimiter is not None:
        given = {"tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter)
        if len(given) != 1 or given in '"\r\n':
            raise ExgradError(f"--delimiter {given!r} cannot separate columns. Pass one character, or 'tab'.")
        return given
    merits = dict.fromkeys(_DELIMITERS, (False, 0.0))
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            head = [record.cells for record in islice(_records(lines[:1000], delimiter), HEAD_ROWS)]
            header, *rows = head[find_header(head, options.label_column) :] if head else [[]]
            if len(header) > 1:
                even = sum(len(row) == len(header) for row in rows) / max(len(rows), 1)
                merits[delimiter] = (fold(options.label_column) in map(fold, header), even)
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
