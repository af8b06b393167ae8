"""NumPy archives with the arrays X and y."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.options import MAX_ARRAY_BYTES, ReadOptions, require_size
from exgrad.mislabel.files.table import label_text
from exgrad.mislabel.findings import some
from exgrad.mislabel.label_sets import join_labels


def read_npz(path: Path, options: ReadOptions) -> tuple[NDArray[Any], list[str]]:
    """X, and the labels as a table would spell them."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_ARRAY_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            inputs, labels = (_named(arrays, name, path) for name in ("X", options.label or "y"))
    except ExgradError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise ExgradError(
                f"{path} holds Python objects as a pickle, which is never loaded because it can run code. "
                "Save arrays of numbers or strings, as with y.astype(str)."
            ) from error
        raise ExgradError(f"{path} cannot be read as an .npz ({error}). Save it with numpy.savez.") from error
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        labels = np.array([join_labels([str(place) for place in np.flatnonzero(row)]) for row in labels])
        if options.task != "multilabel" and any(";" in label for label in labels):
            raise ExgradError(f"In {path}, rows have several labels. Pass --task multilabel.")
    if inputs.ndim == 0 or labels.shape not in ((len(inputs),), (len(inputs), 1)):
        raise ExgradError(
            f"In {path}, X has shape {inputs.shape} and the labels {labels.shape}. Save one label per row of "
            "X."
        )
    return inputs, [label_text(label) for label in labels.ravel().tolist()]


def _named(arrays: Any, wanted: str, path: Path) -> NDArray[Any]:
    names = [name for name in arrays if name == wanted] or [
        name for name in arrays if fold(name) == fold(wanted)
    ]
    if not names:
        raise ExgradError(
            f"{path} has no array {wanted!r}. Its arrays are {some(list(arrays), 30)}. "
            "Save it with numpy.savez(path, X=inputs, y=labels), or name the labels with --label."
        )
    return np.asarray(arrays[names[0]])
