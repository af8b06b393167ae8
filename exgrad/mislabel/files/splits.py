"""The parts of a data set, such as train and test: as folders, or as a column."""

import re
from collections.abc import Iterable

import pandas as pd

_SPLIT = re.compile(
    r"(.*[\W_])?(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?|holdout)([\W_].*|set|\d+)?", re.I
)
_UNLABELLED = re.compile(r"(.*[\W_])?(pred(ict(ion)?)?|unlabell?ed|unsup(ervised)?)", re.I)


def are_splits(names: Iterable[str]) -> bool:
    others = [name for name in names if not _UNLABELLED.fullmatch(name)]
    return bool(others) and all(map(_SPLIT.fullmatch, others))


def split_column(table: pd.DataFrame) -> str | None:
    for name, column in table.select_dtypes(exclude="number").items():
        if all(isinstance(cell, str) for cell in column.dropna()):
            values = [value.strip() for value in column.dropna().unique()[:11]]
            if 2 <= len(values) <= 10 and are_splits(values):
                return str(name)
    return None
