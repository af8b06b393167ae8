"""`--probabilities`: the user's own held-out predictions, as an array or a table."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.cells import interpret
from exgrad.mislabel.files.data_file import ReadOptions
from exgrad.mislabel.files.parquet import load_parquet
from exgrad.mislabel.files.refusals import MAX_ARRAY_BYTES, reading, require_size
from exgrad.mislabel.files.text_file import TextFile

_CHANCE = r"\s*-?\d*[.,]\d+([eE][-+]?\d+)?\s*"


def read_probabilities(path: Path, options: ReadOptions, rows: Any, total: int) -> Any:
    """Those of `rows`. The file has a row for each of the data's `total` rows, or for each labelled one."""
    with reading(path, "read as probabilities", "Use numpy.save, or a CSV with one column per class."):
        require_size(path, MAX_ARRAY_BYTES, path.stat().st_size)
        values = _read(path, options, (len(rows), total))
    if np.shape(values)[:1] not in ((total,), (len(rows),)):
        raise ExgradError(
            f"{path} has shape {np.shape(values)}, but the data has {total:,} rows. Save one row of "
            "probabilities for each, in the same order."
        )
    return values.take(rows, axis=0) if len(values) == total else values


def _read(path: Path, options: ReadOptions, sizes: tuple[int, int]) -> Any:
    if path.suffix.lower() == ".npy":
        return np.load(path, allow_pickle=False)
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            (name,) = ["probabilities"] if "probabilities" in arrays else arrays
            return arrays[name]
    if path.suffix.lower() in (".parquet", ".pq"):
        return load_parquet(path).to_pandas()
    text = TextFile(path, options.encoding).text.strip("\r\n")
    delimiter = next((mark for mark in "\t;," if mark in text.splitlines()[-1]), r"\s+")
    table = pd.read_csv(io.StringIO(text), sep=delimiter, header=None, dtype=object, na_filter=False)
    table = table[(table != "").any(axis=1)]
    # Classes are often named by numbers, so only the count of rows shows whether there is a header.
    begins_with_chances = table.iloc[0].str.fullmatch(_CHANCE).any()
    if len(table) - 1 in sizes and not (len(table) in sizes and begins_with_chances):
        table = table.iloc[1:].set_axis(table.iloc[0].str.strip(), axis=1).drop(columns="", errors="ignore")
        return interpret(table, options.decimal, delimiter, [])
    return interpret(table, options.decimal, delimiter, []).to_numpy()
