"""Columns that give the label away. A model that reads one agrees with every label, right or wrong."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.mislabel.features.columns import text_columns
from exgrad.mislabel.findings import some
from exgrad.mislabel.labels import Labels

_MAX_ROWS = 20_000
_EXCEPTIONS = 0.03  # of those that an unrelated column would have
_ENOUGH = 12  # exceptions that an unrelated column would have
_JOINT_ROWS = 3_000
_JOINT_COLUMNS = 100
_ADVICE = "If it was derived from the label, it hides wrong labels: leave it out with --ignore {!r}."


def leak_notes(table: pd.DataFrame, labels: Labels) -> list[str]:
    # In random order, since files are often sorted by label.
    rows = np.random.default_rng(0).permutation(len(table))[:_MAX_ROWS]
    values = labels.values[rows]
    key = pd.Series(values).rank().to_numpy() if labels.task == "regression" else labels.codes[rows]
    notes, table = [], table.iloc[rows]
    texts = text_columns(table)
    for name, column in table.items():
        finding = None if labels.task == "regression" else _by_its_gaps(column, values, labels.names)
        if not finding and name not in texts:  # a text that recurs should have the same label
            finding = _by_its_values(column, key, ordered=labels.task == "regression")
        if finding:
            notes.append(f"The column {name!r} gives the label away: {finding}. {_ADVICE.format(name)}")
    part = table.drop(columns=texts).iloc[:_JOINT_ROWS, :_JOINT_COLUMNS]
    names = [] if notes else _together(part, values[: len(part)], key[: len(part)], labels.task)
    if names:
        notes.append(
            f"The columns {some(names)} give the label away together. If they were derived from it, they hide wrong "
            f"labels: leave them out with --ignore {','.join(map(str, names))!r}."
        )
    return notes[:10]


def _together(table: pd.DataFrame, values: NDArray[Any], key: NDArray[Any], task: str) -> list[Any]:
    """Columns of which the label is a sum or a product, or two categories whose combination tells it."""
    numbers = table.select_dtypes(["number", "bool"]).astype(np.float64)
    numbers = numbers.loc[:, np.isfinite(numbers).all() & (numbers.std() > 0)]
    if task != "multilabel" and len(table) > 10 * numbers.shape[1] > 0:
        forms = [(numbers, values)]
        if task == "regression" and (values > 0).all():
            forms.append((np.log(numbers.loc[:, (numbers > 0).all()]), np.log(values)))
        for names in (_terms(*form) for form in forms):
            if len(names) > 1:
                return names
    codes = {name: pd.factorize(column)[0] + 1 for name, column in table.items() if column.nunique() <= 12}
    for first, second in combinations(list(codes)[:25], 2):
        pairs = pd.Series(13 * codes[first] + codes[second], dtype=object)
        if _by_its_values(pairs, key, ordered=task == "regression"):
            return [first, second]
    return []


def _terms(numbers: pd.DataFrame, values: NDArray[Any]) -> list[Any]:
    """The columns of a linear formula that gives almost every value, and those of almost every rare one."""
    inputs = np.column_stack([(numbers - numbers.mean()) / numbers.std(), np.ones(len(values))])
    weights, rounding = np.ones(len(values)), 1e-3 * values.std()
    for _ in range(8):  # least absolute errors, so that the exceptions do not count
        slopes = np.linalg.lstsq(inputs * weights[:, None], values * weights, rcond=1e-9)[0]
        errors = np.abs(values - inputs @ slopes)
        weights = 1 / np.sqrt(errors + rounding / 100 + 1e-300)
    unusual = np.abs(values - np.median(values)) > rounding
    exact = unusual.sum() >= _ENOUGH and (errors > rounding).sum() <= 3 * _EXCEPTIONS * unusual.sum()
    return list(numbers.columns[np.abs(slopes[:-1]) > 10 * rounding]) if exact else []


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
