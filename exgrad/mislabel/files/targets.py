"""From the label cells of a file to the labels of a task."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel.files.cells import interpret
from exgrad.mislabel.files.names import tidy
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.findings import some
from exgrad.mislabel.labels import Labels, as_labels


def read_labels(
    cells: list[str], options: ReadOptions, delimiter: str | None = None, void: Collection[int] = ()
) -> tuple[NDArray[Any], Labels, list[str]]:
    """The rows that have a label, their labels, and notes."""
    values, notes = np.array([tidy(cell) for cell in cells], dtype=object), []
    labelled = values != ""
    if options.task == "regression":
        numbers = read_numbers(cells, options.decimal, delimiter)
        if words := sorted(set(values[labelled & ~np.isfinite(numbers)])):
            notes.append(f"These labels are not finite numbers, and were read as missing: {some(words)}.")
        values, labelled = numbers, np.isfinite(numbers)
    elif options.task == "multilabel":
        labelled[:] = True  # an empty cell says that no label applies
    elif padded := sorted({cell for cell in set(cells) if cell.strip() and cell != cell.strip()}):
        notes.append(f"Some labels differ only by spaces around them, which were dropped: {some(padded)}.")
    labelled[list(void)] = False
    if unlabelled := np.flatnonzero(~labelled).tolist():
        notes.append(f"Rows without a label: {len(unlabelled):,}. They were not scored: {some(unlabelled)}.")
    return np.flatnonzero(labelled), as_labels(values[labelled], options.task), notes


def read_numbers(cells: list[str], decimal: str | None, delimiter: str | None) -> NDArray[Any]:
    """NaN where a cell holds none."""
    table, _ = interpret(pd.DataFrame({"label": cells}, dtype=object), decimal, delimiter)
    if "label" not in table or table["label"].dtype.kind != "f":
        raise ExgradError(
            f"The labels are not numbers ({some(sorted(set(cells)), 5)}), as --task regression needs. "
            "Name another column with --label, or another task."
        )
    return np.array(table["label"], np.float64)
