"""NumPy archives with the arrays X and y. A dropped row leaves every array that has one entry per row."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import DataFile, Edits, ReadOptions, answers_in
from exgrad.mislabel.files.names import find_name
from exgrad.mislabel.files.refusals import MAX_ARRAY_BYTES, reading, require_size

_SAVE = (
    "Save arrays of numbers or strings, as with numpy.savez(path, X=inputs, y=labels.astype(str)). Python objects "
    "are stored as a pickle, which is never loaded because it can run code."
)
_REMEDY = "Save it with numpy.savez(path, X=inputs, y=labels), or name the labels with --label."


def read_npz(path: Path, options: ReadOptions) -> DataFile:
    (_, inputs), (name, labels) = _load(path, "X", options.label or "y")
    has_marks = labels.ndim == 2 and labels.shape[1] > 1 and bool(np.isin(labels, (0, 1)).all())
    shape = labels.shape[:1] if has_marks else labels.shape
    if inputs.ndim == 0 or shape not in ((len(inputs),), (len(inputs), 1)):
        raise ExgradError(
            f"In {path}, X has shape {inputs.shape} and the labels {labels.shape}. Save one label per row of X."
        )
    stored = [np.flatnonzero(row).tolist() for row in labels] if has_marks else labels.ravel().tolist()
    return DataFile(
        inputs, [name], partial(_write, path, name, has_marks), answers=answers_in({name: stored})
    )


def _load(path: Path, *wanted: str) -> list[tuple[str, Any]]:
    """The wanted arrays with their names, or else all."""
    with reading(path, "read as an .npz", _SAVE):
        require_size(path, MAX_ARRAY_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            names = [find_name(arrays.files, name, path, _REMEDY, "array") for name in wanted] or arrays.files
            return [(name, np.asarray(arrays[name])) for name in names]


def _write(source: Path, name: str, has_marks: bool, target: Path, edits: Edits) -> None:
    arrays = dict(_load(source))
    old = arrays[name]
    values = old.reshape(len(old), -1).tolist()
    for row, _, value in edits.cells:
        values[row] = np.isin(range(old.shape[1]), value) if has_marks else [value]
    new = np.array(values).reshape(old.shape)  # of a type wide enough for every value
    with np.errstate(all="ignore"):
        fits = old.dtype.kind == "f" or (new.astype(old.dtype) == new).all()
    arrays[name] = new.astype(old.dtype) if fits else new
    for key, array in arrays.items():
        arrays[key] = np.delete(array, list(edits.dropped), 0) if array.shape[:1] == old.shape[:1] else array
    with target.open("wb") as file:
        np.savez_compressed(file, **arrays)
