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
from sklearn.utils import check_array
from torch import Tensor

from exgrad.errors import ExgradError
from exgrad.mislabel.arrays import to_array
from exgrad.mislabel.features import duplicates
from exgrad.mislabel.features.cards import Card, numbered_card, table_cards
from exgrad.mislabel.features.columns import (
    Encoded,
    as_strings,
    compress,
    encode_table,
    plain_values,
    text_columns,
    useful_columns,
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

    @abstractmethod
    def _encode(self, encoder: Encoder | None, seed: int) -> Encoded: ...

    @abstractmethod
    def copies(self) -> NDArray[Any]:
        """One value per row, the same for rows that are equal, unless they may well be so by chance."""

    def nearly_equal(self, features: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
        """For each of `neighbours`, whether it is a copy of its row with small changes."""
        return duplicates.far_closer_than_chance(features, neighbours, np.arange(features.shape[1]))

    def features(self, encoder: Encoder | None, seed: int) -> Tensor:
        """Centred float32 rows of at most `MAX_WIDTH` entries, whose mean square is 1."""
        matrix, self.feature_columns = _standardised(*self._encode(encoder, seed), seed)
        return torch.from_numpy(matrix)


def _standardised(matrix: NDArray[Any], columns: list[str | None], seed: int) -> Encoded:
    varies = np.flatnonzero(np.ptp(matrix, axis=0) > 0)
    if not len(varies):
        raise ExgradError(
            "All rows look the same, so nothing tells the classes apart. Add columns that describe the rows."
        )
    matrix = matrix[:, varies]
    matrix -= matrix.mean(0, dtype=np.float64)
    if len(varies) > MAX_WIDTH:
        matrix, columns = compress(matrix, seed, MAX_WIDTH), []
    columns = [columns[place] for place in varies] if columns else [None] * matrix.shape[1]
    return np.ascontiguousarray(matrix / np.float32(matrix.std(dtype=np.float64))), columns


class Table(Examples):
    def __init__(self, shown: pd.DataFrame, used: pd.DataFrame, notes: Sequence[str]) -> None:
        super().__init__(notes)
        self.shown, self._used = shown, used

    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        return table_cards(self.shown, rows, marked)

    def _encode(self, encoder: Encoder | None, seed: int) -> Encoded:
        names = text_columns(self._used)
        if names:
            self.notes.append(f"Read as text, with {encoder.name if encoder else 'TF-IDF'}: {some(names)}.")
        elif encoder:
            raise encoder.nothing_to_embed()
        self._others = self._used.drop(columns=names)
        texts = zip(*(as_strings(self._used[name]) for name in names), strict=True)
        self.texts = [" ".join(parts).strip() for parts in texts]
        return encode_table(self._others, self.texts, encoder.embed_texts if encoder else None, seed)

    def copies(self) -> NDArray[Any]:
        def told_by(table: pd.DataFrame, otherwise: Any) -> NDArray[Any]:
            varied = table.loc[:, table.nunique(dropna=False) > 1]
            return duplicates.unless_by_chance(
                lambda columns: _hashes(varied.iloc[:, columns]), varied.shape[1], otherwise
            )

        # An identifier that recurs shows a copy even where the other columns cannot.
        copies = told_by(self._used, told_by(self.shown, np.arange(len(self.shown), dtype=np.uint64)))
        return np.where(self._has_wording(), _hashes(self._used), copies) if self.texts else copies

    def _has_wording(self) -> NDArray[Any]:
        """A name of a word or two beside other columns is just one more category."""
        return np.array([self._others.empty or len(text) >= _SHORT_TEXT for text in self.texts])

    def nearly_equal(self, features: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
        # Features draw far values in, which would make the rows of a remote class look alike.
        numbers = self._used.select_dtypes("number").iloc[:, :MAX_WIDTH].astype(float)
        numbers = numbers.where(np.isfinite(numbers))
        spread = numbers.quantile(0.75) - numbers.quantile(0.25)
        spread = spread.where(spread > 0, numbers.std())
        points = np.column_stack([features, ((numbers - numbers.median()) / spread).fillna(0)])
        names = [place if name is None else name for place, name in enumerate(self.feature_columns)]
        columns = pd.factorize(np.array([*names, *map(str, numbers.columns)], object))[0]
        if not self.texts:
            return duplicates.far_closer_than_chance(points, neighbours, columns)
        # Features cannot tell: they leave out rare words, and an encoder's are alike for a paraphrase.
        near: NDArray[Any] = (
            duplicates.share_their_wording(self.texts, neighbours) & self._has_wording()[:, None]
        )
        if not self._others.empty:
            others = _hashes(self._others)
            are_equal = others[neighbours] == others[:, None]
            near &= are_equal | duplicates.far_closer_than_chance(points, neighbours, columns)
        return near


def _hashes(table: pd.DataFrame) -> NDArray[Any]:
    return np.asarray(pd.util.hash_pandas_object(table, index=False))


class SparseRows(Examples):
    def __init__(self, matrix: Any) -> None:
        super().__init__()
        self._matrix = sparse.csr_matrix(matrix, dtype=np.float32)
        _require_finite(self._matrix.data, "The sparse matrix holds")

    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        return {row: numbered_card(self._matrix[row].indices, self._matrix[row].data) for row in rows}

    def _encode(self, encoder: Encoder | None, seed: int) -> Encoded:
        if encoder:
            raise encoder.nothing_to_embed()
        return compress(normalize(self._matrix), seed), []

    def copies(self) -> NDArray[Any]:
        def sums(columns: NDArray[Any]) -> NDArray[Any]:
            """Unequal rows have unequal sums under random weights."""
            matrix = self._matrix[:, columns].sorted_indices().astype(np.float64)
            return np.asarray(matrix @ np.random.default_rng(0).random(len(columns)))

        size, width = self._matrix.shape
        return duplicates.unless_by_chance(sums, width, np.arange(size) + 1e12)


class Pictures(Examples):
    """`pixels` may be small copies, if `original(row)` opens the real picture. `table` holds further columns."""

    def __init__(
        self,
        pixels: NDArray[Any],
        original: Callable[[int], Image.Image] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        _require_finite(pixels, "The pictures hold")
        self._pixels, self._names = pixels, names
        self._extent = float(pixels.min()), float(pixels.max())
        self._original = original or self._from_pixels
        self.table: Table | None = None

    def _from_pixels(self, row: int) -> Image.Image:
        return as_image(self._pixels[row], self._extent)

    def cards(self, rows: list[int], marked: Iterable[str] = ()) -> dict[int, Card]:
        cards = self.table.cards(rows, marked) if self.table else dict.fromkeys(rows, Card())
        for row, card in cards.items():
            text = "\n".join([*self._names[row : row + 1], card.text]).strip()
            cards[row] = card._replace(picture=thumbnail(self._original(row)), text=text)
        return cards

    def _encode(self, encoder: Encoder | None, seed: int) -> Encoded:
        if encoder:
            pictures = encoder.embed_pictures(self._original, self._pixels)
        else:
            pictures = compress(describe(self._pixels).numpy(), seed, _PICTURE_WIDTH)
        if self.table is None:
            return pictures, []
        pictures, nameless = _standardised(pictures, [], seed)
        columns, names = self.table._encode(None, seed)
        self.notes = self.table.notes
        # A picture weighs as much as all columns together, and at least as much as four.
        weight = max(4, columns.var(0).sum()) / pictures.shape[1]
        return np.hstack([pictures * np.sqrt(weight), columns], dtype=np.float32), nameless + names

    def copies(self) -> NDArray[Any]:
        return np.array([hashlib.sha1(picture.tobytes()).digest() for picture in self._pixels])

    def nearly_equal(self, features: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
        apart = duplicates.distances(miniatures(self._pixels), neighbours)
        near: NDArray[Any] = apart < np.minimum(_COPY_DISTANCE, _COPY_SHARE * apart.max(1, keepdims=True))
        return near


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
        return table_examples(data, labels)
    table = pd.DataFrame(data.reshape(len(data), -1), copy=False)
    if data.dtype.kind in "biuf":
        return _pictures_in(data, []) or Table(table, table, [])
    return table_examples(table.set_axis(["text"], axis=1) if data.ndim == 1 else table, labels)


def table_examples(
    table: pd.DataFrame, labels: Labels, cells: pd.DataFrame | None = None, pictures: Pictures | None = None
) -> Examples:
    """The columns that may say something, beside any `pictures`. Cards show `cells`, as a file spells them."""
    if not table.columns.is_unique:
        table = table.set_axis([f"{name} ({place})" for place, name in enumerate(table.columns)], axis=1)
    shown = plain_values(table)
    used, notes = useful_columns(shown, labels, needed=pictures is None)
    for name, spelled in [] if cells is None else cells.select_dtypes(exclude="number").items():
        if name in shown and all(map(pd.api.types.is_scalar, spelled)):
            shown[name] = spelled.to_numpy()
    if pictures is None:
        are_numbers = all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in used.dtypes)
        flat = _pictures_in(used.to_numpy(), notes) if are_numbers else None
        return flat or Table(shown, used, notes + leak_notes(used, labels))
    pictures.notes = notes
    if (used.nunique(dropna=False) > 1).any():
        pictures.table = Table(shown, used, notes + leak_notes(used, labels))
    return pictures


def _pictures_in(numbers: NDArray[Any], notes: list[str]) -> Pictures | None:
    if (pixels := as_pictures(numbers)) is None:
        return None
    pictures = Pictures(pixels)
    shape = "Each row was read as a picture of {} by {} pixels.".format(*pixels.shape[1:3])
    pictures.notes = [*notes, shape] if numbers.ndim == 2 else notes
    return pictures


def _as_array(data: Any) -> NDArray[Any]:
    try:
        has_text = isinstance(data, list | tuple) and any(isinstance(item, str) for item in data[:100])
        array = np.array(data, dtype=object) if has_text else to_array(data)
        if array.dtype.kind in "USV":  # NumPy turns the numbers in mixed rows into strings
            array = np.array(data.tolist() if isinstance(data, np.ndarray) else data, dtype=object)
        return np.asarray(
            check_array(array, dtype=None, ensure_all_finite=False, ensure_2d=False, allow_nd=True)
        )
    except (ValueError, TypeError) as error:
        raise ExgradError(
            f"X has no rows to compare, or rows of different shapes: {str(error).splitlines()[0]} Pass a table, an "
            "array of real numbers or of pictures of one size, or a list of texts."
        ) from error
