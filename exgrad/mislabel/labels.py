"""The labels of each task as arrays, and the checks that they suit it."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer
from torch import Tensor

from exgrad.errors import ExgradError
from exgrad.mislabel.arrays import to_array
from exgrad.mislabel.findings import some
from exgrad.mislabel.label_sets import split_labels
from exgrad.mislabel.votes import Votes

MIN_ROWS = 10
MAX_CLASSES = 2_000
MAX_ROWS = 2_000_000
MAX_ROWS_TIMES_CLASSES = 200_000_000
MAX_VOTES_TIMES_CLASSES = 30_000_000
_FEW = 20
_SET = (list, tuple, set, frozenset, np.ndarray)
_AMOUNT = re.compile(r"[^\w\[]{0,3}\d+([.,' ]\d+)*\s?(\W|[A-Z]{3})?")
_FOR_VALUES = "Pass --task regression (in Python, task='regression'), or use another column."
_FOR_SETS = "If a row can have several labels, pass --task multilabel (in Python, task='multilabel')."


class Labels(NamedTuple):
    values: NDArray[Any]  # class numbers, floats, or for multilabel one boolean column per class
    classes: NDArray[Any]  # empty for regression
    notes: list[str]
    task: str = "classification"
    votes: Votes | None = None  # `values` are then their majority, until the features have had their say

    @property
    def names(self) -> list[str]:
        return [str(value) for value in self.classes]

    @property
    def codes(self) -> NDArray[Any]:
        """One number per row, shared by the rows with the same label."""
        if self.task == "classification":
            return self.values
        return np.unique(self.values, axis=0, return_inverse=True)[1].ravel()


def as_labels(values: Any, task: str = "classification") -> Labels:
    require_task(task, DETECTOR_TASKS)
    if values is None:
        raise ExgradError("The detector requires y to be passed, but the target y is None. Pass the labels.")
    return DETECTOR_TASKS[task](values)


def as_votes(items: NDArray[Any], annotators: NDArray[Any], names: pd.Index, values: NDArray[Any]) -> Labels:
    """From an item's number, an annotator's place in `names` and a label for each vote."""
    _require_rows(len(np.unique(items)))
    labels = _as_classes(values)
    _require_size(len(values), len(labels.classes), "votes", MAX_VOTES_TIMES_CLASSES)
    votes = Votes(items, annotators, labels.values, names)
    is_full = len(values) == (items.max() + 1) * len(names)
    if is_full and "-1" in labels.names and np.mean(labels.values == labels.names.index("-1")) > 0.5:
        labels.notes.append("Most votes are -1, a class here. If it means no vote, leave those cells empty.")
    return labels._replace(values=votes.tally().argmax(1), votes=votes)


def as_vote_table(votes: Any) -> Labels:
    """From a row per item and a column per annotator."""
    try:
        table = pd.DataFrame(to_array(votes) if isinstance(votes, Tensor) else votes)
    except (ValueError, TypeError) as error:
        raise ExgradError(
            f"votes is no table ({error}). Pass a row per item and a column per annotator."
        ) from error
    given = (table.notna() & ~table.isin([""])).to_numpy()
    if not given.any(1).all():
        raise ExgradError(f"Row {given.any(1).argmin()} of votes has no vote to judge. Leave it out.")
    values = pd.Series(table.to_numpy()[given]).infer_objects()
    if values.dtype.kind == "f" and (values % 1 == 0).all():  # gaps turn whole numbers into floats
        values = values.astype(np.int64)
    items, annotators = np.nonzero(given)
    return as_votes(items, annotators, table.columns, values.to_numpy())


def require_task(task: Any, known: Collection[str]) -> None:
    if not isinstance(task, str) or task not in known:
        raise ExgradError(f"The task {task!r} is unknown here. Choose one of {some(list(known))}.")


def _vector(values: Any) -> NDArray[Any]:
    try:
        array: NDArray[Any] = to_array(values)
    except ValueError as error:
        raise ExgradError(f"y has rows of different lengths. {_FOR_SETS}") from error
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or (len(array) and isinstance(array[0], _SET)):
        raise ExgradError(
            f"y has shape {array.shape}, but not one label per row. Pass a vector; for one-hot rows, "
            f"y.argmax(1). {_FOR_SETS}"
        )
    if array.dtype.kind == "c":
        raise ExgradError(
            "Complex data not supported: y holds complex numbers. Pass classes or real numbers."
        )
    _require_rows(len(array))
    return array


def _as_numbers(values: Any) -> Labels:
    array = _vector(values)
    numbers = np.array(pd.to_numeric(pd.Series(array), errors="coerce"), np.float64)
    if not np.isfinite(numbers).all():
        row = int(np.isfinite(numbers).argmin())
        raise ExgradError(
            f"y is {str(array[row])[:60]!r} in row {row}, not a finite number as regression needs. Leave such rows out."
        )
    _require_variety(numbers, f"Every label is {numbers[0]:g}")
    _require_size(len(numbers), 1)
    return Labels(numbers, np.array([]), [], "regression")


def _as_sets(values: Any) -> Labels:
    """From one column of 0 and 1 per class, or from a list or a text like "cat;dog" per row."""
    names = values.columns.to_numpy() if isinstance(values, pd.DataFrame) else None
    values = values.toarray() if sparse.issparse(values) else values
    rows = list(values) if isinstance(values, list | tuple) else list(to_array(values))
    _require_rows(len(rows))
    widths = {len(row) if isinstance(row, list | tuple | np.ndarray) else 0 for row in rows}
    if len(widths) == 1 and max(widths) > 1 and np.isin(marks := np.array(rows), (0, 1)).all():
        marks, classes = marks.astype(bool), np.arange(marks.shape[1]) if names is None else names
    else:
        if names is not None and len(names) > 1:
            raise ExgradError(
                "y has a column per class, but not only 0 and 1 in them. Fill or round the others."
            )
        sets = [_members(row if names is None else row[0]) for row in rows]
        if len({len(row) for row in sets}) == 1 and len(sets[0]) > 2 and {*chain(*sets)} == {"0", "1"}:
            raise ExgradError("The labels are lists of 0 and 1. List the names of each row's labels instead.")
        found = sorted({*chain(*sets)}, key=lambda name: (_number(str(name)), str(name)))
        _require_size(len(rows), len(found))
        marks, classes = MultiLabelBinarizer(classes=found).fit_transform(sets).astype(bool), np.array(found)
    _require_size(*marks.shape)
    _require_variety(marks, "All rows have the same labels")
    return Labels(marks, classes, _spelling_notes([str(name) for name in classes]), "multilabel")


def _members(cell: Any) -> list[Any]:
    if isinstance(cell, _SET):
        return [item for item in cell if not pd.isna(item)]
    return split_labels(cell) if isinstance(cell, str) else [] if pd.isna(cell) else [cell]


def _as_classes(values: Any) -> Labels:
    array = _vector(values)
    codes, classes = pd.factorize(array, sort=True)
    if (codes < 0).any():
        raise ExgradError(f"y has no label in row {codes.argmin()} to judge. Leave such rows out.")
    names = [str(value) for value in classes]
    _require_variety(codes, f"There is only one class, {names[0]!r}")
    _check_classes(len(codes), names)
    if all(isinstance(value, str) for value in classes):  # the same classes, whether 10 is a number or a word
        order = sorted(range(len(names)), key=lambda place: (_number(names[place]), names[place]))
        codes, classes = np.argsort(order)[codes], classes[order]

    notes = _spelling_notes(names)
    if example := _joined_label(names):
        notes.insert(0, f"Labels such as {example!r} count as classes of their own. {_FOR_SETS}")
    return Labels(codes.astype(np.int64), classes, notes)


def _spelling_notes(names: list[str]) -> list[str]:
    spellings = defaultdict(list)
    for name in names:
        spellings[re.sub(r"\s|\.$", "", unicodedata.normalize("NFKC", name).casefold())].append(name)
    alike = [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]
    note = f"Labels that differ only by case, spaces or a period count as different classes: {'; '.join(alike[:30])}."
    return [note] if alike else []


def _joined_label(names: list[str]) -> str | None:
    """A label that lists others, or shares a part with another."""
    parts = {name: split_labels(name.replace("#", ";")) for name in names[: 5 * MAX_CLASSES]}
    uses = Counter(chain(*map(set, parts.values())))
    for name, own in parts.items():
        # 1,5 is a number, unless 1 and 5 are labels too.
        shared = set(own) <= parts.keys() if _AMOUNT.fullmatch(name) else any(uses[part] > 1 for part in own)
        if len(own) > 1 and shared:
            return name
    return None


def _number(name: str) -> float:
    return float(name.replace(",", ".")) if re.fullmatch(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?", name) else np.inf


def _require_rows(rows: int) -> None:
    if rows < MIN_ROWS:
        raise ExgradError(
            f"Only {rows} rows have a label (n_samples={rows}), too few to learn from. At least {MIN_ROWS} are needed."
        )


def _require_variety(labels: NDArray[Any], finding: str) -> None:
    if (labels == labels[0]).all():
        raise ExgradError(f"{finding}, so no label can be told from another. Use another column.")


def _check_classes(rows: int, names: list[str]) -> None:
    numbers = np.array([_number(name) for name in names[: 5 * MAX_CLASSES]])
    amounts = [bool(_AMOUNT.fullmatch(name)) for name in names[: len(numbers)]]
    numeric = np.mean(np.isfinite(numbers) | amounts) > 0.9
    thin = len(names) > min(max(_FEW, rows / 3), 0.6 * rows)
    if numeric and (thin or len(names) > (_FEW if (numbers != numbers.round()).any() else MAX_CLASSES)):
        raise ExgradError(
            f"The label looks continuous: {len(names):,} different numbers in {rows:,} rows "
            f"({some(names, 3)}). {_FOR_VALUES}"
        )
    if thin:
        raise ExgradError(
            f"The label has {len(names):,} different values in {rows:,} rows ({some(names, 3)}), too few "
            "rows per class to learn from. Check that this column holds the classes, not names or free text."
            + (f" {_FOR_SETS}" if _joined_label(names) else "")
        )
    _require_size(rows, len(names))


def _require_size(rows: int, classes: int, unit: str = "rows", product: int = MAX_ROWS_TIMES_CLASSES) -> None:
    if rows > MAX_ROWS or classes > MAX_CLASSES or rows * classes > product:
        raise ExgradError(
            f"{rows:,} {unit} in {classes:,} classes are past the size limit of {MAX_ROWS:,} {unit}, "
            f"{MAX_CLASSES:,} classes and {product:,} for their product. Check the data in parts."
        )


DETECTOR_TASKS = {"classification": _as_classes, "regression": _as_numbers, "multilabel": _as_sets}
