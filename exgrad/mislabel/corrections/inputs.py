"""The forms in which Python may have had a file's rows, to recognise those of a report that was written there."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, combinations, islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from exgrad.mislabel import fingerprints
from exgrad.mislabel.files.dataset import Dataset

_EFFORT = (
    3_000_000  # an array does not name its columns, so choices of them are tried, fewer for a large table
)


def as_python_had_them(data: Dataset, named: list[str]) -> Iterator[NDArray[Any]]:
    """The rows' fingerprints in each form. `named` may hold the names of a DataFrame's columns, as JSON."""
    inputs = data.file.inputs
    if isinstance(inputs, np.ndarray):
        return _of_array(inputs)
    if isinstance(inputs, pd.Series):
        return iter([fingerprints.of_rows(map(Image.open, inputs))])
    labels = data.answers.drop_duplicates("row").set_index("row")["plain"]
    # A tracker's examples may hold the labels too.
    return _of_table(inputs, inputs.assign(**{data.file.label_names[0]: labels}), named)


def _of_table(table: pd.DataFrame, whole: pd.DataFrame, named: list[str]) -> Iterator[NDArray[Any]]:
    """Of some columns: as a DataFrame, as texts or lists, or as an array."""
    with suppress(ValueError, KeyError, IndexError):
        yield fingerprints.of_table(whole[json.loads(named[0])])
    yield fingerprints.of_table(whole)
    names = list(table.columns)
    numeric = [
        name for name in names if pd.to_numeric(table[name][:100].map(str), errors="coerce").notna().any()
    ]
    likely = [names, numeric, numeric[1:], names[1:], *([name] for name in names if name not in numeric)]
    sizes = sorted(range(len(names) - 1, 0, -1), key=lambda size: min(size, len(names) - size))
    others = (list(chosen) for size in sizes for chosen in combinations(names, size))
    tries = 12 + _EFFORT // (len(table) + 1000) // len(names)
    for chosen in islice(filter(None, chain(likely, others)), tries):
        part = table[chosen]
        yield fingerprints.of_table(part)
        if len(chosen) == 1:
            yield fingerprints.of_rows(cells := part.iloc[:, 0].tolist())
            part = pd.DataFrame(cells).fillna(0) if isinstance(cells[0], list | np.ndarray) else part
        with suppress(ValueError, TypeError):  # not numbers
            # Python reads a number exactly, and pandas may miss its last bit.
            for numbers in (part.where(part != "", np.nan), part.apply(pd.to_numeric)):
                yield from _of_array(numbers.to_numpy(np.float64))


def _of_array(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """As the detector's X and as a tracker's batches, in either precision."""
    for form in (array, array.astype(np.float32)) if array.dtype.kind in "biuf" else (array,):
        yield fingerprints.of_rows(form)
        if form.dtype.kind in "biuf":
            yield fingerprints.of_batch(torch.tensor(form), len(form))
