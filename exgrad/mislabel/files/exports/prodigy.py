"""Prodigy's JSON Lines: a task's `label`, or the options in `accept`, hold only if its `answer` accepts them."""

import pandas as pd

from exgrad.mislabel.files.names import fold

_ANSWERS = ["accept", "reject", "ignore"]


def is_export(table: pd.DataFrame) -> bool:
    """In other data, an answer may be "accept" too. Prodigy hashes its tasks, or has at least a label to accept."""
    if "answer" not in table or {"_input_hash", "accept", "label"}.isdisjoint(table):
        return False
    answers = set(table["answer"].dropna().map(fold))
    return "_input_hash" in table or (bool(answers) and answers <= set(_ANSWERS))


def read_answers(table: pd.DataFrame, label: str | None) -> tuple[str, set[int]]:
    """The labels' column, and the rows that it is void for. If all tasks ask the same, the answer is the class."""
    asks_the_same = table["label"].map(str).nunique() == 1 if "label" in table else "spans" not in table
    label = label or ("accept" if "accept" in table else "answer" if asks_the_same else "label")
    counted = _ANSWERS[:2] if fold(label) == "answer" else _ANSWERS[:1]
    return label, set(table.index[~table["answer"].map(fold).isin(counted)])
