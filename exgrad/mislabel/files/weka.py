"""ARFF, the format of Weka and OpenML."""

import re
from itertools import accumulate
from pathlib import Path

import arff  # type: ignore[import-untyped]
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.table import TableFile, column_names, find_label, fold, no_rows, split_off_labels
from exgrad.mislabel.files.text_file import read_text

_DATE = re.compile(r"""(@attribute +('[^']*'|"[^"]*"|\S+) +)date\b.*""", re.IGNORECASE)


def read_arff(path: Path, options: ReadOptions) -> TableFile:
    file = read_text(path, options.encoding)
    lines = list(file.lines())
    plain = [line.strip() for line in lines]
    start = next((place for place, line in enumerate(plain) if line.lower().startswith("@data")), len(lines))
    # The library knows no dates, and no tabs in declarations. Dates are recognised later, as in any table.
    plain[:start] = [_DATE.sub(r"\1string", line.replace("\t", " ")) for line in plain[:start]]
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
