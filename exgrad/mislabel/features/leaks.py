"""Columns that give the label away. A model that reads one agrees with every label, right or wrong."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.mislabel.labels import Labels

_MAX_ROWS = 20_000
_EXCEPTIONS = 0.03  # of those that an unrelated column would have
_ENOUGH = 12  # exceptions that an unrelated column would have
_ADVICE = "If it was derived from the label, it hides wrong labels: leave it out with --ignore {!r}."


def leak_notes(table: pd.DataFrame, labels: Labels) -> list[str]:
    # In random order, since files are often sorted by label.
    rows = np.random.default_rng(0).permutation(len(table))[:_MAX_ROWS]
    values = labels.values[rows]
    key = pd.Series(values).rank().to_numpy() if labels.task == "regression" else labels.codes[rows]
    notes = []
    for name, column in table.iloc[rows].items():
        finding = None if labels.task == "regression" else _by_its_gaps(column, values, labels.names)
        if finding := finding or _by_its_values(column, key, ordered=labels.task == "regression"):
            notes.append(f"The column {name!r} gives the label away: {finding}. {_ADVICE.format(name)}")
    return notes[:10]


def _by_its_gaps(column: pd.Series, labels: NDArray[Any], names: list[str]) -> str | None:
    empty = (column.isna() | column.isin([""])).to_numpy()
    if not empty.any():
        return None

    def per_class(rows: NDArray[Any]) -> Any:
        return rows.sum(0) if rows.ndim == 2 else np.bincount(rows, minlength=len(names))

    sizes = per_class(labels)
    for state, rows in (("filled in", ~empty), ("empty", empty)):
        inside, by_chance = per_class(labels[rows]), rows.sum() * (1 - sizes / len(labels))
        tied = (
            (by_chance >= _ENOUGH) & (rows.sum() - inside <= _EXCEPTIONS * by_chance) & (4 * inside >= sizes)
        )
        if tied.any():
            return f"it is {state} only, or almost only, where the label is {names[tied.argmax()]!r}"
    return None


def _by_its_values(column: pd.Series, labels: NDArray[Any], *, ordered: bool) -> str | None:
    """Sorted by such a column, a row has the label of the next."""
    numeric = column.dtype.kind in "iufmM"
    codes, _ = pd.factorize(column, sort=numeric)
    order = codes.argsort(kind="stable")
    steps = np.diff(codes[order])
    compared = np.ones(len(steps), bool) if numeric else steps == 0

    def changes(labels: NDArray[Any]) -> Any:
        return np.abs(np.diff(labels)) if ordered else np.diff(labels) != 0

    found, by_chance = changes(labels[order])[compared].sum(), changes(labels).mean() * compared.sum()
    unavoidable = len(pd.unique(labels)) - 1 if numeric and not ordered else 0
    if (
        compared.mean() > 0.5
        and by_chance - unavoidable >= _ENOUGH
        and found - unavoidable <= _EXCEPTIONS * (by_chance - unavoidable)
    ):
        return "alone, it tells the label of almost every row"
    return None
