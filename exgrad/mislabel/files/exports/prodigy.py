"""Prodigy's JSON Lines: a task's `label`, or the options in `accept`, hold only if its `answer` accepts them."""

import pandas as pd

_ANSWERS = ["accept", "reject", "ignore"]


def is_export(table: pd.DataFrame) -> bool:
    return "answer" in table and bool(table["answer"].isin(_ANSWERS).any())


def label_column(table: pd.DataFrame) -> str:
    """Where every task asks about the same label, the answer is the class."""
    if "accept" in table:
        return "accept"
    return "answer" if "label" in table and table["label"].astype(str).nunique() == 1 else "label"


def without_label(table: pd.DataFrame, label: str) -> frozenset[int]:
    return frozenset(table.index[~table["answer"].isin(_ANSWERS[: 2 if label == "answer" else 1])])
