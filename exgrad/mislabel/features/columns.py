"""A table's columns as numbers: scaled numbers, one-hot categories and compressed TF-IDF for text."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from exgrad.errors import ExgradError
from exgrad.mislabel.features.bookkeeping import bookkeeping
from exgrad.mislabel.findings import some
from exgrad.mislabel.labels import Labels

MAX_LEVELS = 100
TEXT_WIDTH = 256
_FIT_ROWS = 30_000
IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|idx|index|uuid|guid|key|row|rowid)$|^(id[\W_]|unnamed: |$))|[a-z]I[dD]$"
)
_TEXT_NAME = re.compile(
    r"(?i)(^|[\W_])(text|sentence|utterance|query|question|message|tweet|headline|phrase)s?\d*$"
)

TextEncoder = Callable[[list[str]], NDArray[Any]]


def useful_columns(
    table: pd.DataFrame, labels: Labels, *, needed: bool = True
) -> tuple[pd.DataFrame, list[str]]:
    """The table without the columns that would let a model look labels up, and notes that name them."""
    of_the_tool = bookkeeping(table.columns)
    if not needed or len(of_the_tool) < table.shape[1]:
        table = table.drop(columns=of_the_tool)
    else:
        of_the_tool = []
    identifiers = [
        name for name, column in table.items() if _is_identifier(name, column, name == table.columns[0])
    ]
    codes = labels.codes
    copies = [
        name
        for name, column in table.items()
        if (
            np.array_equal(column, labels.values)
            if labels.task == "regression"
            else _repeats_labels(column, codes)
        )
    ]
    copies += [] if copies else _other_classes(table.drop(columns=identifiers), labels)
    # Codes, such as web addresses, may be all there is.
    if needed and len(identifiers) + len(copies) == table.shape[1]:
        identifiers = [
            name for name in identifiers if IDENTIFIER.search(str(name)) or _is_number(table[name])
        ]
    reasons = {"a tool's bookkeeping": of_the_tool, "identifiers": identifiers, "copies of the label": copies}
    notes = [f"Left out as {reason}: {some(names, 30)}." for reason, names in reasons.items() if names]
    kept = table.drop(columns=identifiers + copies)
    if needed and kept.shape[1] == 0:
        raise ExgradError(
            " ".join(
                ["No column is left to judge the labels by.", *notes, "Add columns that describe the rows."]
            )
        )
    return kept, notes


def _is_number(column: pd.Series) -> bool:
    return bool(types.is_numeric_dtype(column))


def _is_identifier(name: Any, column: pd.Series, leads: bool) -> bool:
    values = column.dropna()
    if _is_number(column):
        numbers = values.to_numpy(np.float64)
        if len(numbers) < 10 or (numbers != numbers.round()).any():
            return False
        distinct = len(pd.unique(numbers))
        counts_rows = np.ptp(numbers) < len(numbers) or (leads and (np.diff(numbers) > 0).all())
        named = distinct > 0.9 * len(numbers) and IDENTIFIER.search(str(name))
        return bool(named or (counts_rows and distinct == len(numbers)))
    if types.is_datetime64_any_dtype(column):
        return False
    values = values.astype(str)
    if len(values) < 10 or values.nunique() <= 0.9 * len(values):
        return False
    return bool(IDENTIFIER.search(str(name)) or values.str.fullmatch(r"[!-~]*[0-9][!-~]*").mean() > 0.9)


def _repeats_labels(column: pd.Series, labels: NDArray[Any]) -> bool:
    """Whether the column is the label in other words, such as a class's name beside its number."""
    classes = int(labels.max()) + 1
    if 2 * classes > len(labels) or column.iloc[: 4 * classes].nunique() > classes:
        return False
    codes, levels = pd.factorize(column, use_na_sentinel=False)
    return len(levels) == classes == len(pd.unique(codes * classes + labels))


def _other_classes(table: pd.DataFrame, labels: Labels) -> list[Any]:
    """Columns of 0 and 1 that spell the label out: one for each class, or the rest of its one-hot group."""
    numbers = table.select_dtypes(["number", "bool"])
    marks = numbers.loc[:, numbers[:100].isin([0, 1]).all()]
    marks = marks.loc[:, marks.isin([0, 1]).all()].astype(bool)
    if labels.task != "classification" or marks.empty or len(table) < 50:
        return []
    counts = marks.groupby(labels.values).sum()
    within = marks.loc[:, (counts > 0).sum() == 1]  # of one class only
    owns = {
        label: within.loc[labels.values == label, counts.loc[label, within.columns] > 0]
        for label in counts.index
    }
    spelt = [own.columns for own in owns.values() if (own.sum(axis=1) == 1).all()]
    names = [name for columns in spelt for name in columns]
    return names if len(spelt) >= len(owns) - 1 and len(names) < table.shape[1] else []


def is_text(name: Any, strings: pd.Series, *, alone: bool = False) -> bool:
    """Text shares words between its values, as categories do not. How often a value recurs says nothing."""
    values = pd.Series(strings[strings != ""].unique(), dtype=object)
    if len(values) > max(20, min(5 * MAX_LEVELS, len(strings) / 3)):
        return True
    is_meant = _TEXT_NAME.search(str(name)) or (alone and values.str.contains(r"\d").mean() < 0.5)
    if len(values) <= 20:
        return bool(is_meant and values.str.contains(" ").mean() > 0.5)
    words = values.str.casefold().str.split().explode()
    shares_words = words.duplicated(keep=False).mean() > 0.6 and len(words) >= 1.8 * len(values)
    return bool(is_meant or shares_words or len(words) >= 4 * len(values))


class Encoded(NamedTuple):
    matrix: NDArray[Any]  # float32, in which each column of the table has about unit variance
    columns: list[str | None]  # where each feature came from; None for the texts'
    text_columns: list[Any]
    texts: list[str]  # those columns, joined


def encode_table(table: pd.DataFrame, encoder: TextEncoder | None, seed: int) -> Encoded:
    blocks: dict[str | None, NDArray[Any]] = {}
    texts, joined = [], []
    for name, column in table.items():
        if column.dtype.kind in "mM":
            column = (column - column.min()).dt.total_seconds()
        if _is_number(column) and not types.is_bool_dtype(column):
            blocks[str(name)] = _numbers(column.to_numpy(np.float64, na_value=np.nan))
            continue
        strings = column.astype(object).where(column.notna(), "").astype(str).str.strip()
        if is_text(name, strings, alone=table.shape[1] == 1):
            texts.append((name, strings))
        else:
            blocks[str(name)] = _categories(strings)
    varied = sum(bool(np.ptp(block, axis=0).any()) for block in blocks.values())
    if texts:
        joined = [" ".join(parts).strip() for parts in zip(*(strings for _, strings in texts), strict=True)]
        block = encoder(joined) if encoder else compress(_tf_idf(joined), seed)
        # The text weighs as much as all other columns together.
        blocks[None] = normalize(block - block.mean(0)) * np.sqrt(max(varied, 1))
    return Encoded(
        np.concatenate(list(blocks.values()), axis=1, dtype=np.float32),
        [name for name, block in blocks.items() for _ in range(block.shape[1])],
        [name for name, _ in texts],
        joined,
    )


def _numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Scaled by the bulk of the values, with tails drawn in, and a mark where a value is missing."""
    known = np.isfinite(values)
    if not known.any():
        return np.zeros((len(values), 0), np.float32)
    values = values / (np.abs(values[known]).max() or 1)
    low, middle, high = np.quantile(values[known], [0.05, 0.5, 0.95])
    scale = (high - low) / 3.3 or 2 * values[known].std() or 1
    scaled = np.clip(2 * np.arcsinh((np.where(known, values, middle) - middle) / (2 * scale)), -6, 6)
    return np.column_stack([scaled] if known.all() else [scaled, ~known]).astype(np.float32)


def _categories(strings: pd.Series) -> NDArray[Any]:
    codes, _ = pd.factorize(strings.str.casefold())
    counts = np.bincount(codes)
    common = np.argsort(-counts, kind="stable")[:MAX_LEVELS]
    one_hot: NDArray[Any] = (codes[:, None] == common[counts[common] > 1]).astype(np.float32)
    return one_hot


def _tf_idf(texts: list[str]) -> Any:
    """By words, or by runs of letters for names, codes and scripts that leave no spaces."""
    by_words = np.mean([len(text.split()) for text in texts[:_FIT_ROWS]]) >= 3
    units = {"token_pattern": r"\w+"} if by_words else {"analyzer": "char_wb", "ngram_range": (1, 4)}
    vectorizer = TfidfVectorizer(sublinear_tf=True, min_df=2, max_features=50_000, dtype=np.float32, **units)
    try:
        return vectorizer.fit_transform(texts)
    except ValueError:  # no word occurs twice
        return np.zeros((len(texts), 1), np.float32)


def compress(matrix: Any, seed: int, width: int = TEXT_WIDTH) -> NDArray[Any]:
    """A dense or sparse matrix along its leading singular directions."""
    sample = matrix
    if matrix.shape[0] > _FIT_ROWS:
        sample = matrix[np.random.default_rng(seed).choice(matrix.shape[0], _FIT_ROWS, replace=False)]
    _, _, directions = randomized_svd(sample, min(width, *sample.shape), n_iter=4, random_state=seed)
    return np.asarray(matrix @ directions.T, dtype=np.float32)
