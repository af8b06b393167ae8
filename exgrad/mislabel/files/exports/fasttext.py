"""fastText's lines, in which the words that begin with __label__ are the labels."""

import re
from itertools import accumulate

import pandas as pd

from exgrad.mislabel.files.table import TableFile, split_off_labels
from exgrad.mislabel.files.text_file import TextFile

LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_COMMENTS = re.compile(r"\s__comment__.*", re.DOTALL)  # doccano appends these


def is_fasttext(file: TextFile) -> bool:
    lines = [line for line in file.text[:100_000].splitlines() if line.strip()][:50]
    marked = [bool(LABEL.search(line)) for line in lines]
    is_header = bool(lines) and not marked[0] and bool(re.search(r"[,;\t|]\S", lines[0]))
    return 2 * sum(marked) > len(lines) and not is_header


def read_fasttext(file: TextFile) -> TableFile:
    lines = list(file.lines())
    places = [place for place, line in enumerate(lines) if line.strip()]
    offsets = [0, *accumulate(map(len, lines))]
    rows = [(LABEL.findall(lines[at]), LABEL.sub("", _COMMENTS.sub("", lines[at])).strip()) for at in places]
    return split_off_labels(
        "fasttext",
        pd.DataFrame(rows, columns=["label", "text"], dtype=object),
        0,
        file.notes,
        lines=[place + 1 for place in places],
        file=file,
        spans=[(offsets[place], offsets[place + 1]) for place in places],
    )
