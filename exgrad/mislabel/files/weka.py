"""ARFF, the format of Weka and OpenML."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import arff  # type: ignore[import-untyped]
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import DataFile, ReadOptions
from exgrad.mislabel.files.names import fold, label_text
from exgrad.mislabel.files.refusals import no_rows, reading
from exgrad.mislabel.files.table import column_names, label_columns
from exgrad.mislabel.files.text_file import TextFile, replaced

_TYPE = r"""(?i)(@attribute +('[^']*'|"[^"]*"|\S+) +)%s\b.*"""
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_OR_TAB = re.compile(rf"({_QUOTED}|\s*,\s*)| *\t\s*")
_CELL = re.compile(rf"\s*({_QUOTED}|[^,\s{{}}]*)\s*,?")
_SPARSE_ENTRY = re.compile(rf"\s*[{{,]\s*(\d+)\s+({_QUOTED}|[^,\s{{}}]*)")
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def read_arff(path: Path, options: ReadOptions) -> DataFile:
    file = TextFile(path, options.encoding)
    lines = [line.strip() for line in file.lines()]
    start = next((place for place, line in enumerate(lines) if line.lower().startswith("@data")), len(lines))
    # The library knows no dates and no tabs, and cuts off the fractions that Weka allows an integer.
    for place, line in enumerate(lines):
        if place < start:
            line = re.sub(_TYPE % "date", r"\1string", line.replace("\t", " "))
            lines[place] = re.sub(_TYPE % "integer", r"\1numeric", line)
        elif "\t" in line and not line.startswith("{"):
            lines[place] = _QUOTED_OR_TAB.sub(lambda found: found[1] or ",", line)
    with reading(path, "read as ARFF", "Check that the rows fit the @attribute lines."):
        try:
            content = arff.load(iter(lines))
        except arff.ArffException as error:  # its own message fails on a % in the line
            raise ValueError(f"{type(error).__name__} on line {error.line}") from error
    if not content["data"]:
        raise no_rows(path)
    names = column_names([name for name, _ in content["attributes"]])
    # By the format's custom, the class comes last.
    wanted = options.label or next((name for name in names if fold(name) in ("label", "class")), names[-1])
    places = [place for place in range(start + 1, len(lines)) if lines[place][:1] not in ("", "%")]
    spans = [(file.starts[place], file.starts[place + 1]) for place in places]
    write = partial(file.write, spans, partial(_relabel, names, [kind for _, kind in content["attributes"]]))
    table = pd.DataFrame(content["data"], columns=names, dtype=object)
    return DataFile(table, label_columns(names, wanted, path), write, file.notes, [at + 1 for at in places])


def _relabel(names: list[str], kinds: list[Any], record: str, column: str, value: Any) -> str:
    new, place = label_text(value), names.index(column)
    if isinstance(kinds[place], list) and new not in kinds[place]:
        raise ExgradError(
            f"The @attribute line of {column!r} lists its values, and {new!r} is not among them. "
            "Declare it as a string instead."
        )
    if not re.fullmatch(r"[^\s,'\"{}%\\?]+", new):
        new = f"'{new.translate(_ESCAPES)}'"
    if not record.lstrip().startswith("{"):
        return replaced(record, list(_CELL.finditer(record))[place].span(1), new)

    # A sparse row lists its entries by column, and leaves out zeros and first classes.
    end, comma = record.index("{") + 1, ""
    for entry in _SPARSE_ENTRY.finditer(record):
        if int(entry[1]) == place:
            return replaced(record, entry.span(2), new)
        if int(entry[1]) > place:
            return replaced(record, (entry.start(1), entry.start(1)), f"{place} {new},")
        end, comma = entry.end(), ","
    return replaced(record, (end, end), f"{comma}{place} {new}")
