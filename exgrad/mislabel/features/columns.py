"""A table's columns as numbers: scaled numbers, one-hot categories and compressed TF-IDF for text."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype, is_bool_dtype, is_numeric_dtype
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
Encoded = tuple[NDArray[Any], list[str | None]]  # features, and the user's column behind each, if any


def useful_columns(table: pd.DataFrame, labels: Labels, *, needed: bool) -> tuple[pd.DataFrame, list[str]]:
    """The table without the columns that would let a model look labels up, and notes that name them."""
    of_the_tool = bookkeeping(table.columns)
    of_the_tool = [] if needed and len(of_the_tool) == table.shape[1] else of_the_tool
    table = table.drop(columns=of_the_tool)
    identifiers = [
        name for name, column in table.items() if _is_identifier(name, column, name == table.columns[0])
    ]
    copies = _copies_of(labels, table) or _other_classes(table.drop(columns=identifiers), labels)
    # Codes, such as web addresses, may be all there is.
    if needed and len(identifiers) + len(copies) == table.shape[1]:
        identifiers = [
            name for name in identifiers if IDENTIFIER.search(str(name)) or is_numeric_dtype(table[name])
        ]
    reasons = {"a tool's bookkeeping": of_the_tool, "identifiers": identifiers, "copies of the label": copies}
    notes = [f"Left out as {reason}: {some(names, 30)}." for reason, names in reasons.items() if names]
    kept = table.drop(columns=identifiers + copies)
    if needed and kept.shape[1] == 0:
        advice = " ".join([*notes, "Add columns that describe the rows."])
        raise ExgradError(f"No column is left to judge the labels by. {advice}")
    return kept, notes


def _is_identifier(name: Any, column: pd.Series, leads: bool) -> bool:
    values = column.dropna()
    if is_numeric_dtype(column):
        numbers = values.to_numpy(np.float64)
        if len(numbers) < 10 or (numbers != numbers.round()).any():
            return False
        distinct = len(pd.unique(numbers))
        counts_rows = np.ptp(numbers) < len(numbers) or (leads and (np.diff(numbers) > 0).all())
        named = distinct > 0.9 * len(numbers) and IDENTIFIER.search(str(name))
        return bool(named or (counts_rows and distinct == len(numbers)))
    if column.dtype.kind == "M":
        return False
    values = values.astype(str)
    if len(values) < 10 or values.nunique() <= 0.9 * len(values):
        return False
    return bool(IDENTIFIER.search(str(name)) or values.str.fullmatch(r"[!-~]*[0-9][!-~]*").mean() > 0.9)


def _copies_of(labels: Labels, table: pd.DataFrame) -> list[Any]:
    """Columns that are the label in other words, such as a class's name beside its number."""
    if labels.task == "regression":
        return [name for name, column in table.items() if np.array_equal(column, labels.values)]
    given, copies = labels.codes, []
    classes = int(given.max()) + 1
    for name, column in table.items():
        if 2 * classes <= len(given) and column.iloc[: 4 * classes].nunique() <= classes:
            codes, levels = pd.factorize(column, use_na_sentinel=False)
            copies += [name] if len(levels) == classes == len(pd.unique(codes * classes + given)) else []
    return copies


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


def _is_text(name: Any, strings: pd.Series, *, alone: bool) -> bool:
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


def as_strings(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "").astype(str).str.strip()


def text_columns(table: pd.DataFrame) -> list[Any]:
    strings = [name for name, kind in table.dtypes.items() if kind.kind in "OSU"]
    return [name for name in strings if _is_text(name, as_strings(table[name]), alone=table.shape[1] == 1)]


def encode_table(table: pd.DataFrame, texts: list[str], encoder: TextEncoder | None, seed: int) -> Encoded:
    """Each column of `table` gets about unit variance, and `texts` weigh as much as they do together."""
    blocks: dict[str | None, NDArray[Any]] = {}
    for name, column in table.items():
        if column.dtype.kind in "mM":
            column = (column - column.min()).dt.total_seconds()
        if is_numeric_dtype(column) and not is_bool_dtype(column):
            blocks[str(name)] = _numbers(column.to_numpy(np.float64, na_value=np.nan))
        else:
            blocks[str(name)] = _categories(as_strings(column))
    if texts:
        varied = sum(bool(np.ptp(block, axis=0).any()) for block in blocks.values())
        block = encoder(texts) if encoder else compress(_tf_idf(texts), seed)
        blocks[None] = normalize(block - block.mean(0)) * np.sqrt(max(varied, 1))
    names = [name for name, block in blocks.items() for _ in range(block.shape[1])]
    return np.concatenate(list(blocks.values()), axis=1, dtype=np.float32), names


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


def plain_values(table: pd.DataFrame) -> pd.DataFrame:
    """Columns of vectors, such as embeddings, become one column per entry, and other objects strings."""
    parts = []
    for name, column in table.infer_objects().items():
        if column.dtype == object:
            if infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal"):
                column = pd.to_numeric(column).astype(np.float64)
            elif (vectors := _as_vectors(column)) is not None:
                column = vectors.add_prefix(f"{name}.")
            else:
                column = column.map(str, na_action="ignore")
        parts.append(column.reset_index(drop=True))
    return pd.concat(parts, axis=1) if parts else table


def _as_vectors(column: pd.Series) -> pd.DataFrame | None:
    known = column.reset_index(drop=True).dropna()
    if known.empty or not isinstance(known.iloc[0], list | tuple | np.ndarray):
        return None
    try:
        vectors = np.array(known.tolist(), dtype=np.float32).reshape(len(known), -1)
    except (ValueError, TypeError):  # of different lengths, or not of numbers
        return None
    return pd.DataFrame(vectors, index=known.index).reindex(range(len(column))) if vectors.size else None
