"""Text files. Only the characters of a label or of a dropped row are replaced, so all others stay as they are."""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.copies.edits import Edits, by_column
from exgrad.mislabel.files.exports import fasttext
from exgrad.mislabel.files.names import encodable, fold
from exgrad.mislabel.files.table import TableFile, label_text
from exgrad.mislabel.files.text_file import Span

_ARFF_VALUE = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s{}]*"""
_ARFF_CELL = re.compile(rf"\s*({_ARFF_VALUE})\s*,?")
_ARFF_ENTRY = re.compile(rf"\s*[{{,]\s*(\d+)\s+({_ARFF_VALUE})")
_JSON_GAP = re.compile(r"[\s,:]*")


def corrected_text(table: TableFile, edits: Edits) -> bytes:
    assert table.file is not None
    text = table.file.text
    writers = {"delimited": _relabel_delimited, "arff": _relabel_arff, "fasttext": _relabel_fasttext}
    records = {row: text[slice(*table.spans[row])] for row in edits.labels}
    for column, labels in by_column(table, edits):
        for row, label in labels.items():
            records[row] = writers.get(table.format, _relabel_json)(records[row], label, column)
    replacements = [(span, "") for span in _dropped_spans(table, edits.dropped)]
    replacements += [(table.spans[row], record) for row, record in records.items()]
    pieces, done = [], 0
    for (start, stop), new in sorted(replacements):
        pieces += [text[done:start], new]
        done = stop
    return table.file.encode("".join([*pieces, text[done:]]))


def _dropped_spans(table: TableFile, dropped: frozenset[int]) -> Iterator[Span]:
    """In a JSON array a row takes the comma after it along, or the one before it if no row is left to follow."""
    spans = table.spans
    last_kept = max(set(range(len(spans))) - dropped, default=0)
    for row in dropped:
        if table.format != "json_array":
            yield spans[row]
        elif row < last_kept:
            yield spans[row][0], spans[row + 1][0]
        else:
            yield spans[row - 1][1], spans[row][1]


def _with(record: str, span: Span, new: str) -> str:
    return record[: span[0]] + new + record[span[1] :]


@cache
def _cell_pattern(delimiter: str, quote: str) -> re.Pattern[str]:
    """A cell as the csv module reads it. The group is the cell without the spaces around it."""
    mark = re.escape(delimiter)
    in_quotes = r'(?:"[^"]*(?:""[^"]*)*")?'.replace('"', quote) if quote else ""
    return re.compile(rf" *({in_quotes}[^{mark}\r\n]*?) *?(?={mark}|\r|\n|\Z)")


def _relabel_delimited(record: str, label: Any, table: TableFile) -> str:
    delimiter = table.delimiter or ","
    pattern, end = _cell_pattern(delimiter, table.quote), len(record.rstrip("\r\n"))
    cell = next(pattern.finditer(record))
    for _ in range(table.label_place):
        if cell.end() == end:  # a short row
            record, end = _with(record, (end, end), delimiter), end + 1
        cell = next(pattern.finditer(record, cell.end() + 1))
    new, quote = str(label), table.quote
    if quote and (cell[1].startswith(quote) or any(mark in new for mark in f"{quote}\r\n{delimiter}")):
        new = quote + new.replace(quote, 2 * quote) + quote
    return _with(record, cell.span(1), new)


def _relabel_fasttext(record: str, label: Any, table: TableFile) -> str:
    found = list(fasttext.LABEL.finditer(record))
    for old in found[:0:-1]:
        record = _with(record, (old.start() - 1, old.end()), "")
    new = " ".join(f"__label__{name}" for name in label)
    return _with(record, found[0].span(), new) if found else f"{new} {record}"


def _relabel_json(record: str, label: Any, table: TableFile) -> str:
    assert table.file is not None
    text = table.file.text

    def dumped(value: Any) -> str:
        """With escapes, unless the file has these characters without."""
        plain = json.dumps(value, ensure_ascii=False)
        return plain if all(letter.isascii() or letter in text for letter in plain) else json.dumps(value)

    spans = dict(_json_values(record, record.index("{"), fold(table.label_name)))
    names = [name for name in spans if fold(name) == fold(table.label_name)]
    if names:
        exact = [name for name in names if name.strip() == table.label_name]
        return _with(record, spans[(exact or names)[0]], dumped(label))
    end = len(record[: record.rindex("}")].rstrip())
    comma = "" if record[end - 1] == "{" else ", "
    return _with(record, (end, end), f"{comma}{dumped(table.label_name)}: {dumped(label)}")


def _json_values(record: str, start: int, wanted: str, prefix: str = "") -> Iterator[tuple[str, Span]]:
    """The dotted name and the span of each value on the way to `wanted`, in the object or list at `start`."""
    decode = json.JSONDecoder(strict=False).raw_decode

    def skip(place: int) -> int:
        gap = _JSON_GAP.match(record, place)
        return gap.end() if gap else place

    place = skip(start + 1)
    for number in count():
        if record[place] in "}]":
            return
        key, place = decode(record, place) if record[start] == "{" else (number, place)
        value, stop = decode(record, place := skip(place))
        name = encodable(f"{prefix}{key}")
        yield name, (place, stop)
        if isinstance(value, dict | list) and wanted.startswith(fold(f"{name}.")):
            yield from _json_values(record, place, wanted, f"{name}.")
        place = skip(stop)


def _relabel_arff(record: str, label: Any, table: TableFile) -> str:
    new = label_text(label)
    if isinstance(label, str) and label not in table.label_values and _is_nominal(table):
        raise ExgradError(
            f"The @attribute line of {table.label_name!r} lists its values, and no row has {label!r}. "
            "Declare it as a string instead."
        )
    if not re.fullmatch(r"[^\s,'\"{}%\\?]+", new):
        escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
        new = f"'{new.translate(str.maketrans(escapes))}'"
    if not record.lstrip().startswith("{"):
        cells = list(_ARFF_CELL.finditer(record))
        return _with(record, cells[table.label_place].span(1), new)

    # A sparse row lists its entries by column, and leaves out zeros and first classes.
    end, comma = record.index("{") + 1, ""
    for entry in _ARFF_ENTRY.finditer(record):
        if int(entry[1]) == table.label_place:
            return _with(record, entry.span(2), new)
        if int(entry[1]) > table.label_place:
            return _with(record, (entry.start(1), entry.start(1)), f"{table.label_place} {new},")
        end, comma = entry.end(), ","
    return _with(record, (end, end), f"{comma}{table.label_place} {new}")


def _is_nominal(table: TableFile) -> bool:
    assert table.file is not None
    declarations = re.findall(
        r"(?i)(?:^|[\r\n])\s*@attribute([^\r\n]*)", table.file.text[: table.spans[0][0]]
    )
    return str(declarations[table.label_place]).rstrip().endswith("}")
