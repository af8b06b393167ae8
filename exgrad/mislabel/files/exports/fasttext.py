"""fastText's lines, in which the words that begin with __label__ are the labels, wherever they stand."""

import re
from functools import partial

import pandas as pd

from exgrad.mislabel.files.data_file import DataFile
from exgrad.mislabel.files.text_file import TextFile, replaced

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_COMMENTS = re.compile(r"\s__comment__.*", re.DOTALL)  # doccano appends these
_HEADER = re.compile(r"(?m)^(?! ).*[,;\t|].*[\r\n]")  # doccano's lines without a label begin with a space


def is_fasttext(text: str) -> bool:
    """A table may have such labels too, but below a header."""
    first = _LABEL.search(text, 0, 100_000)
    return first is not None and not _HEADER.search(text, 0, first.start())


def read_fasttext(file: TextFile) -> DataFile:
    lines = {place: _COMMENTS.sub("", line) for place, line in enumerate(file.lines()) if line.strip()}
    labels = [sorted(set(_LABEL.findall(line))) for line in lines.values()]
    table = pd.DataFrame({"label": labels, "text": [_LABEL.sub("", line).strip() for line in lines.values()]})
    write = partial(file.write, [(file.starts[place], file.starts[place + 1]) for place in lines], _relabel)
    void = {row for row, names in enumerate(labels) if not names}  # as fastText skips them
    return DataFile(table, ["label"], write, file.notes, [place + 1 for place in lines], void)


def _relabel(record: str, _: str, names: list[str]) -> str:
    found = list(_LABEL.finditer(record))
    for old in found[:0:-1]:
        record = replaced(record, (old.start() - 1, old.end()), "")
    new = " ".join(f"__label__{name}" for name in names)
    return replaced(record, found[0].span(), new) if found else f"{new} {record}"
