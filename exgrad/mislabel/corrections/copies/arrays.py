"""NumPy archives. A dropped row leaves every array that has one entry per row."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.copies.edits import Edits, spelled
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.options import ReadOptions


def write_npz(source: Path, target: Path, options: ReadOptions, edits: Edits) -> None:
    try:
        with np.load(source, allow_pickle=False) as archive:
            arrays = dict(archive)
    except ValueError as error:
        raise ExgradError(
            f"{source} also holds Python objects as a pickle, which is never loaded and so cannot be copied. "
            "Save it without them."
        ) from error
    wanted = options.label or "y"
    name = wanted if wanted in arrays else next(name for name in arrays if fold(name) == fold(wanted))
    arrays[name] = _relabelled(arrays[name], edits.labels, options)
    size, dropped = len(arrays[name]), list(edits.dropped)
    kept = {key: np.delete(a, dropped, 0) if a.shape[:1] == (size,) else a for key, a in arrays.items()}
    with target.open("wb") as file:
        np.savez_compressed(file, **kept)


def _relabelled(old: NDArray[Any], labels: dict[int, Any], options: ReadOptions) -> NDArray[Any]:
    if old.ndim == 2 and old.shape[1] > 1:  # a column of zeros and ones per class
        for row, label in labels.items():
            old[row] = 0
            old[row, [int(name) for name in ([label] if isinstance(label, str) else label)]] = 1
        return old
    values = old.ravel().tolist()
    for row, cell in spelled(labels, values, options, None).items():
        values[row] = cell
    new = np.array(values).reshape(old.shape)  # of a type wide enough for every value
    with np.errstate(all="ignore"):
        fits = old.dtype.kind == "f" or (new.astype(old.dtype) == new).all()
    return new.astype(old.dtype) if fits else new
