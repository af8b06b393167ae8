"""The kinds of data that the detector takes. Each can be turned into features, and shown."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import sparse
from sklearn.preprocessing import normalize
from torch import Tensor

from exgrad.errors import ExgradError
from exgrad.mislabel.arrays import to_array
from exgrad.mislabel.features.cards import MAX_FIELDS, Card, record_card, table_cards
from exgrad.mislabel.features.columns import compress, encode_table, useful_columns
from exgrad.mislabel.features.duplicates import (
    distances,
    far_closer_than_chance,
    share_their_wording,
    unless_by_chance,
)
from exgrad.mislabel.features.leaks import leak_notes
from exgrad.mislabel.features.pictures import as_image, as_pictures, describe, miniatures, thumbnail
from exgrad.mislabel.features.pretrained import Encoder
from exgrad.mislabel.findings import some
from exgrad.mislabel.labels import Labels, as_labels

MAX_WIDTH = 512
_PICTURE_WIDTH = 128
_SHORT_TEXT = 20  # characters
# A resized or recompressed copy's miniature is this near at most, and this share of the farthest neighbour's distance.
_COPY_DISTANCE, _COPY_SHARE = 0.12, 0.3


class Examples(ABC):
    """`notes` tell the user what was made of the data."""

    def __init__(self, notes: Sequence[str] = ()) -> None:
        self.notes = list(notes)
        # `features` sets these.
        self.feature_columns: list[str | None] = []  # the user's column behind each feature, if there is one
        self.texts: list[str] = []

    @property
    def has_own_columns(self) -> bool:
        """Whether the features are the user's columns, of which some may be noise."""
        return None not in self.feature_columns

    @abstractmethod
    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        """`marked` names the columns that matter most, if there are too many to show."""

    def show_cells(self, cells: pd.DataFrame) -> None:  # noqa: B027
        """Have the cards show these cells as a file spells them, and not the values that they were read as."""

    @abstractmethod
    def _encode(self, encoder: Encoder | None, seed: int) -> NDArray[Any]: ...

    @abstractmethod
    def contents(self) -> NDArray[Any]:
        """One value per row, the same for equal rows."""

    def copies(self) -> NDArray[Any]:
        """Like `contents`, but rows that may well be equal by chance differ."""
        return self.contents()

    def nearly_equal(self, features: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
        """For each of `neighbours`, whether it is a copy of its row with small changes."""
        return far_closer_than_chance(features, neighbours, np.arange(features.shape[1]))

    def features(self, encoder: Encoder | None, seed: int) -> Tensor:
        """Centred float32 rows of at most `MAX_WIDTH` entries, whose mean square is 1."""
        matrix = self._encode(encoder, seed)
        columns = (
            self.feature_columns if len(self.feature_columns) == matrix.shape[1] else [None] * matrix.shape[1]
        )
        varies = np.ptp(matrix, axis=0) > 0
        if not varies.any():
            raise ExgradError(
                "All rows look the same, so nothing tells the classes apart. Add columns that describe the "
                "rows."
            )
        matrix, self.feature_columns = matrix[:, varies], [columns[place] for place in np.flatnonzero(varies)]
        matrix -= matrix.mean(0, dtype=np.float64)
        if matrix.shape[1] > MAX_WIDTH:
            matrix = compress(matrix, seed, MAX_WIDTH)
            self.feature_columns = [None] * matrix.shape[1]
        return torch.from_numpy(np.ascontiguousarray(matrix / np.float32(matrix.std(dtype=np.float64))))


class Table(Examples):
    def __init__(self, shown: pd.DataFrame, used: pd.DataFrame, notes: Sequence[str]) -> None:
        super().__init__(notes)
        self.shown, self._used = shown, used

    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        return table_cards(self.shown, rows, marked)

    def show_cells(self, cells: pd.DataFrame) -> None:
        self.shown = self.shown.assign(
            **{name: cells[name].to_numpy() for name in cells if name in self.shown}
        )

    def _encode(self, encoder: Encoder | None, seed: int) -> NDArray[Any]:
        matrix, self.feature_columns, names, self.texts = encode_table(
            self._used, encoder.embed_texts if encoder else None, seed
        )
        if names:
            self.notes.append(f"Read as text, with {encoder.name if encoder else 'TF-IDF'}: {some(names)}.")
        elif encoder:
            raise encoder.nothing_to_embed()
        self._others = self._used.drop(columns=names)
        return matrix

    def contents(self) -> NDArray[Any]:
        return _hashes(self._used)

    def copies(self) -> NDArray[Any]:
        def told_by(table: pd.DataFrame, otherwise: Any) -> NDArray[Any]:
            varied = table.loc[:, table.nunique(dropna=False) > 1]
            return unless_by_chance(
                lambda columns: _hashes(varied.iloc[:, columns]), varied.shape[1], otherwise
            )

        # An identifier that recurs shows a copy even where the other columns cannot.
        copies = told_by(self._used, told_by(self.shown, np.arange(len(self.shown), dtype=np.uint64)))
        return np.where(self._has_wording(), self.contents(), copies) if self.texts else copies

    def _has_wording(self) -> NDArray[Any]:
        """A name of a word or two beside other columns is just one more category."""
        return np.array([self._others.empty or len(text) >= _SHORT_TEXT for text in self.texts])

    def nearly_equal(self, features: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
        # Features draw far values in, which would make the rows of a remote class look alike.
        numbers = (
            self._used.select_dtypes("number")
            .iloc[:, :MAX_WIDTH]
            .astype(float)
            .replace([np.inf, -np.inf], np.nan)
        )
        spread = (numbers.quantile(0.75) - numbers.quantile(0.25)).where(
            lambda width: width > 0, numbers.std()
        )
        points = np.column_stack([features, ((numbers - numbers.median()) / spread).fillna(0)])
        names = [place if name is None else name for place, name in enumerate(self.feature_columns)]
        columns = pd.factorize(np.array([*names, *map(str, numbers.columns)], object))[0]
        if self.texts:
            # Features cannot tell: they leave out rare words, and an encoder's are alike for a paraphrase.
            near = share_their_wording(self.texts, neighbours) & self._has_wording()[:, None]
            if self._others.shape[1]:
                others = _hashes(self._others)
                near &= (others[neighbours] == others[:, None]) | far_closer_than_chance(
                    points, neighbours, columns
                )
            return np.asarray(near)
        return far_closer_than_chance(points, neighbours, columns)


def _hashes(table: pd.DataFrame) -> NDArray[Any]:
    return np.asarray(pd.util.hash_pandas_object(table, index=False))


class SparseRows(Examples):
    def __init__(self, matrix: Any) -> None:
        super().__init__()
        self._matrix = sparse.csr_matrix(matrix, dtype=np.float32)
        _require_finite(self._matrix.data, "The sparse matrix holds")

    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        return {row: self._card(row) for row in rows}

    def _card(self, row: int) -> Card:
        entries = self._matrix[row]
        card = record_card(zip(entries.indices[:MAX_FIELDS], entries.data, strict=False))
        return card._replace(hidden_fields=max(0, entries.nnz - MAX_FIELDS))

    def _encode(self, encoder: Encoder | None, seed: int) -> NDArray[Any]:
        if encoder:
            raise encoder.nothing_to_embed()
        return compress(normalize(self._matrix), seed)

    def contents(self, columns: Any = slice(None)) -> NDArray[Any]:
        # Unequal rows have unequal sums under random weights.
        matrix = self._matrix[:, columns].sorted_indices().astype(np.float64)
        return np.asarray(matrix @ np.random.default_rng(0).random(matrix.shape[1]))

    def copies(self) -> NDArray[Any]:
        size, width = self._matrix.shape
        return unless_by_chance(self.contents, width, np.arange(size) + 1e12)


class Pictures(Examples):
    """`pixels` may be small copies, if `original(row)` opens the real picture."""

    def __init__(
        self,
        pixels: NDArray[Any],
        notes: Sequence[str] = (),
        *,
        original: Callable[[int], Image.Image] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        super().__init__(notes)
        _require_finite(pixels, "The pictures hold")
        self._pixels, self._names = pixels, names
        self._extent = float(pixels.min()), float(pixels.max())
        self._original = original or self._from_pixels

    def _from_pixels(self, row: int) -> Image.Image:
        return as_image(self._pixels[row], self._extent)

    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        return {
            row: Card(thumbnail(self._original(row)), self._names[row] if self._names else "") for row in rows
        }

    def _encode(self, encoder: Encoder | None, seed: int) -> NDArray[Any]:
        if encoder:
            return encoder.embed_pictures(self._original, self._pixels)
        return compress(describe(self._pixels).numpy(), seed, _PICTURE_WIDTH)

    def contents(self) -> NDArray[Any]:
        return np.array([hashlib.sha1(picture.tobytes()).digest() for picture in self._pixels])

    def nearly_equal(self, features: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
        apart = distances(miniatures(self._pixels), neighbours)
        near: NDArray[Any] = apart < np.minimum(_COPY_DISTANCE, _COPY_SHARE * apart.max(1, keepdims=True))
        return near


class PicturesWithColumns(Examples):
    def __init__(self, pictures: Pictures, table: Table) -> None:
        super().__init__(table.notes)
        self._pictures, self._table = pictures, table

    def show_cells(self, cells: pd.DataFrame) -> None:
        self._table.show_cells(cells)

    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        pictures = self._pictures.cards(rows)
        return {
            row: card._replace(
                picture=pictures[row].picture, text=f"{pictures[row].text}\n{card.text}".strip()
            )
            for row, card in self._table.cards(rows, marked).items()
        }

    def _encode(self, encoder: Encoder | None, seed: int) -> NDArray[Any]:
        pictures, columns = self._pictures.features(encoder, seed).numpy(), self._table._encode(None, seed)
        self.notes = self._table.notes
        self.feature_columns = [*[None] * pictures.shape[1], *self._table.feature_columns]
        # A picture weighs as much as all columns together, and at least as much as four.
        weight = max(4, columns.var(0).sum()) / pictures.shape[1]
        return np.concatenate([pictures * np.sqrt(weight), columns], axis=1, dtype=np.float32)

    def contents(self) -> NDArray[Any]:
        return self._pictures.contents()

    def nearly_equal(self, features: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
        return self._pictures.nearly_equal(features, neighbours)


def with_columns(pictures: Pictures, table: pd.DataFrame, labels: Labels) -> Examples:
    """The pictures, together with those columns that may say something."""
    shown = _with_plain_values(table)
    used, notes = useful_columns(shown, labels, needed=False)
    if not (used.nunique(dropna=False) > 1).any():
        pictures.notes += notes
        return pictures
    return PicturesWithColumns(pictures, Table(shown, used, notes + leak_notes(used, labels)))


def _require_finite(values: NDArray[Any], subject: str) -> None:
    if values.size and not np.isfinite([values.min(), values.max()]).all():
        raise ExgradError(
            f"{subject} NaN or infinity, which only a table can leave open. Fill those entries."
        )


def as_examples(data: Any, labels: Labels | NDArray[Any]) -> Examples:
    """Recognise a table, texts, a sparse matrix, or an array of numbers or of pictures."""
    labels = labels if isinstance(labels, Labels) else as_labels(labels)
    if not (sparse.issparse(data) or isinstance(data, pd.DataFrame)):
        data = _as_array(data)
    if data.shape[0] != len(labels.values):
        raise ExgradError(
            f"X has {data.shape[0]} rows but y has {len(labels.values)}. Pass one label per row."
        )
    if sparse.issparse(data):
        return SparseRows(data)
    if isinstance(data, pd.DataFrame):
        if not data.columns.is_unique:
            data = data.set_axis([f"{name} ({place})" for place, name in enumerate(data.columns)], axis=1)
        shown = _with_plain_values(data)
        used, notes = useful_columns(shown, labels)
        numbers = (
            used.to_numpy()
            if all(isinstance(t, np.dtype) and t.kind in "biuf" for t in used.dtypes)
            else None
        )
    elif data.dtype.kind in "biuf":
        shown = used = pd.DataFrame(data.reshape(len(data), -1), copy=False)
        numbers, notes = data, []
    else:
        table = pd.DataFrame(data.reshape(len(data), -1))
        return as_examples(table.set_axis(["text"], axis=1) if data.ndim == 1 else table, labels)
    pictures = None if numbers is None else as_pictures(numbers)
    if pictures is None:
        return Table(
            shown, used, notes + (leak_notes(used, labels) if isinstance(data, pd.DataFrame) else [])
        )
    if numbers is not None and numbers.ndim == 2:
        notes.append("Each row was read as a picture of {} by {} pixels.".format(*pictures.shape[1:3]))
    return Pictures(pictures, notes)


def _as_array(data: Any) -> NDArray[Any]:
    try:
        has_text = isinstance(data, list | tuple) and any(isinstance(item, str) for item in data[:100])
        array: NDArray[Any] = np.array(data, dtype=object) if has_text else to_array(data)
        if array.dtype.kind in "US" and array.ndim > 1:  # NumPy turns the numbers in mixed rows into strings
            array = np.array(data, dtype=object)
    except ValueError as error:
        raise ExgradError(f"X has rows of different shapes ({error}). Bring them to one size.") from error
    if array.dtype.kind == "c":
        raise ExgradError(
            "Complex data not supported: X holds complex numbers. Pass their two parts as columns."
        )
    if array.ndim == 2 and array.shape[1] == 0:
        raise ExgradError(
            f"X has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required. Add columns."
        )
    if array.ndim == 0 or array.size == 0 or array.dtype.kind == "V":
        raise ExgradError(
            f"X has shape {array.shape} and type {array.dtype}, which holds no rows to compare. "
            "Pass a table, an array of real numbers or pictures, or a list of texts."
        )
    return array


def _with_plain_values(table: pd.DataFrame) -> pd.DataFrame:
    """Columns of vectors, such as embeddings, become one column per entry, and other objects strings."""
    parts = []
    for name, column in table.infer_objects().items():
        if column.dtype == object:
            if pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal"):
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
    return pd.DataFrame(vectors, index=known.index).reindex(range(len(column)))
