"""`--probabilities`: the user's own held-out predictions, as an array or a table."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from exgrad.data import require
from exgrad.errors import ExgradError
from exgrad.mislabel.files.cells import interpret
from exgrad.mislabel.files.options import MAX_ARRAY_BYTES, ReadOptions, require_size
from exgrad.mislabel.files.text_file import read_text


def read_probabilities(path: Path, options: ReadOptions, rows: Any, total: int) -> Any:
    """Those of `rows`. The file has a row for each of the data's `total` rows, or for each labelled one."""
    if not path.is_file():
        raise ExgradError(f"{path} does not exist. Check the path after --probabilities.")
    require_size(path, path.stat().st_size, MAX_ARRAY_BYTES)
    try:
        values = _read(path, options, (len(rows), total))
    except ExgradError:
        raise
    except Exception as error:  # NumPy, zipfile, pandas and Arrow each have errors of their own
        raise ExgradError(
            f"{path} cannot be read as probabilities ({str(error).strip()[:200]}). Save them with numpy.save, or as "
            "a CSV with one column per class."
        ) from error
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
        return require("pyarrow.parquet", extra="files").read_table(path).to_pandas()
    text = read_text(path, options.encoding).text.strip("\r\n")
    delimiter = next((mark for mark in "\t;," if mark in text.splitlines()[-1]), r"\s+")
    table = pd.read_csv(io.StringIO(text), sep=delimiter, header=None, dtype=object, na_filter=False)
    table = table[(table != "").any(axis=1)]
    # Classes are often named by numbers, so only the count of rows shows whether there is a header.
    if len(table) - 1 in sizes and (len(table) not in sizes or not _holds_chances(table.iloc[0])):
        table = table.iloc[1:].set_axis(table.iloc[0].str.strip(), axis=1).drop(columns="", errors="ignore")
        return interpret(table, options.decimal, delimiter)[0]
    return interpret(table, options.decimal, delimiter)[0].to_numpy()


def _holds_chances(row: pd.Series) -> bool:
    return bool(row.str.fullmatch(r"\s*-?\d*[.,]\d+([eE][-+]?\d+)?\s*").any())
