"""ARFF, the format of Weka and OpenML."""

import re
from itertools import accumulate
from pathlib import Path

import arff  # type: ignore[import-untyped]
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.table import TableFile, column_names, find_label, no_rows, split_off_labels
from exgrad.mislabel.files.text_file import read_text

_TYPE = r"""(?i)(@attribute +('[^']*'|"[^"]*"|\S+) +)%s\b.*"""
_QUOTED_OR_TAB = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\s*,\s*)| *\t\s*""")


def read_arff(path: Path, options: ReadOptions) -> TableFile:
    file = read_text(path, options.encoding)
    lines = list(file.lines())
    plain = [line.strip() for line in lines]
    start = next((place for place, line in enumerate(plain) if line.lower().startswith("@data")), len(lines))
    # The library knows no dates and no tabs, and cuts off the fractions that Weka allows an integer.
    for place, line in enumerate(plain):
        if place < start:
            line = re.sub(_TYPE % "date", r"\1string", line.replace("\t", " "))
            plain[place] = re.sub(_TYPE % "integer", r"\1numeric", line)
        elif "\t" in line and not line.startswith("{"):
            plain[place] = _QUOTED_OR_TAB.sub(lambda found: found[1] or ",", line)
    try:
        content = arff.load(iter(plain))
    except (arff.ArffException, ValueError) as error:
        cause = f"{type(error).__name__} on line {error.line}" if hasattr(error, "line") else str(error)
        raise ExgradError(
            f"{path} cannot be read as ARFF ({cause}). Check that the rows fit the @attribute lines."
        ) from error
    if not content["data"]:
        raise no_rows(path)
    names = column_names([name for name, _ in content["attributes"]])
    # By the format's custom, the class comes last.
    wanted = options.label or next((name for name in names if fold(name) in ("label", "class")), names[-1])
    places = [place for place in range(start + 1, len(lines)) if plain[place][:1] not in ("", "%")]
    offsets = [0, *accumulate(map(len, lines))]
    return split_off_labels(
        "arff",
        pd.DataFrame(content["data"], columns=names, dtype=object),
        find_label(names, wanted, path),
        file.notes,
        lines=[place + 1 for place in places],
        file=file,
        spans=[(offsets[place], offsets[place + 1]) for place in places],
    )
