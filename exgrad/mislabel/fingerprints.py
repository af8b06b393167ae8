"""A name for each row's content, to which decisions are tied.

Users store these names in browsers and in decisions.csv, so the way that they are computed must not change.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from exgrad.data.batch import leaves
from exgrad.mislabel.arrays import to_array

LENGTH = 12  # letters only, which no spreadsheet takes for a number or a date: 56 bits
BY_CHANCE = 0.01  # how often a decision may fit other data
_ABRIDGED = 60
_NOISY_BITS = np.uint64(8)  # parsers round a number's last bits differently
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")
_DATE = re.compile(r"(\d{4}([-/.]\d\d?){2}|(\d\d?[-/.]){2}\d{4})([T ]\d\d?(:\d\d){1,2})?", re.ASCII)
_ROW_COUNTER = "unnamed: 0"  # pandas' index, which is a position and not content


def of_table(table: pd.DataFrame, label_name: str = "label") -> NDArray[Any]:
    """Regardless of the columns' order, of empty cells, and of how numbers and dates are spelled.

    The label's name counts, as the same texts may be labelled 0 or 1 for different questions.
    """
    total = np.full(len(table), digest(_folded(label_name)))
    for name, column in table.items():
        if _folded(name) != _ROW_COUNTER or table.shape[1] == 1:
            cells = _cell_digests(column)
            total += np.where(cells == 0, cells, _scramble(cells ^ digest(_folded(name))))
    return _as_letters(total)


def of_rows(rows: Iterable[Any]) -> NDArray[Any]:
    """Of texts, bytes, arrays or Pillow images."""
    return _as_letters(np.fromiter(map(digest, rows), np.uint64))


def of_inputs(inputs: Any) -> NDArray[Any]:
    """Of whatever the detector takes as X, or the tracker as examples."""
    if isinstance(inputs, pd.DataFrame):
        return of_table(inputs)
    if sparse.issparse(inputs):
        matrix = sparse.csr_array(inputs).sorted_indices()
        entries = np.column_stack([matrix.indices, matrix.data])
        return of_rows(np.split(entries, matrix.indptr[1:-1]))
    if isinstance(inputs, list | tuple) or not hasattr(inputs, "__array__"):
        return of_rows(inputs[row] for row in range(len(inputs)))
    return of_rows(to_array(inputs))


def of_batch(inputs: Any, count: int) -> NDArray[Any]:
    """Padding depends on the batch, so zeros at the end and what an attention mask hides do not count."""
    if isinstance(inputs, list | tuple) and [type(item) for item in inputs] == [str] * count:
        return of_rows(inputs)
    tensors = [leaf for leaf in leaves(inputs) if isinstance(leaf, Tensor) and leaf.shape[:1] == (count,)]
    arrays = [to_array(tensor.to_dense()) for tensor in tensors]
    mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
    real = None if mask is None else to_array(mask) != 0

    def content(array: NDArray[Any], row: int) -> NDArray[Any]:
        entries = array[row][real[row]] if real is not None and array.shape == real.shape else array[row]
        return np.trim_zeros(np.ravel(entries), "b")

    return of_rows("/".join(str(digest(content(array, row))) for array in arrays) for row in range(count))


def of_data(rows: Iterable[str]) -> str:
    """Of all rows' fingerprints, in their order."""
    return str(of_rows(["".join(rows)])[0])


def repeated_share(rows: NDArray[Any]) -> float:
    """The share of rows that are not unique. About so often, a row of other such data equals one of these."""
    return float(pd.Series(rows).duplicated(keep=False).mean())


def abridged(targets: list[str]) -> str:
    """A sequence's targets as one label, which changes whenever one of them does."""
    text = ";".join(targets)
    return text if len(text) <= _ABRIDGED else f"{text[: _ABRIDGED - LENGTH]}…{of_rows([text])[0]}"


def digest(value: Any) -> np.uint64:
    if not isinstance(value, str | bytes):
        try:
            value = (to_array(value).astype(np.float64, casting="same_kind") + 0.0).tobytes()
        except (TypeError, ValueError):  # not numbers, or not of one shape
            is_list = isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) > 0
            value = "/".join(str(digest(item)) for item in value) if is_list else str(value)
    content = value.encode(errors="replace") if isinstance(value, str) else value
    return np.uint64(int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()))


def _folded(name: Any) -> str:
    return " ".join(str(name).casefold().split())


def _cell_digests(column: pd.Series) -> NDArray[Any]:
    """Zero for an empty cell. A cell's digest does not depend on the type that its column was given."""
    if column.dtype.kind in "iuf":
        return _number_digests(column.to_numpy(np.float64, na_value=np.nan))
    cells = column.to_numpy(object)
    if pd.api.types.infer_dtype(cells) != "string":  # lists cannot be factorised, and True would pass for 1
        cells = np.fromiter(map(_cell_text, cells), object, len(cells))
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    texts = np.fromiter(map(_cell_text, distinct), object, len(distinct))
    numbers = pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce").to_numpy(np.float64)
    digests = _number_digests(numbers)
    words = np.isnan(numbers) & (texts != "")
    digests[words] = np.fromiter(map(digest, texts[words]), np.uint64)
    return np.asarray(digests[codes])


def _cell_text(cell: Any) -> str:
    if isinstance(cell, bytes | list | tuple | np.ndarray):
        return f"#{digest(cell)}"
    if not isinstance(cell, str) and pd.isna(cell) is True:
        return ""
    text = str(cell).strip().replace("\r\n", "\n")
    text = text if text.isascii() else unicodedata.normalize("NFC", text.encode(errors="replace").decode())
    return _respelled(text) if len(text) <= 24 else text


def _respelled(text: str) -> str:
    """One spelling for those that a spreadsheet exchanges on saving. A cell does not tell day from month."""
    if _DECIMAL_COMMA.fullmatch(text):
        return text.replace(",", ".")
    if _DATE.fullmatch(text):
        numbers = [int(digits) for digits in re.findall(r"\d+", text)]
        return repr((sorted(numbers[:3]), [*numbers[3:], 0, 0, 0][:3]))
    return text.lower() if text.lower() in ("true", "false") else text


def _number_digests(numbers: NDArray[Any]) -> NDArray[Any]:
    bits = (numbers + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
    rounded = (bits + (np.uint64(1) << (_NOISY_BITS - np.uint64(1)))) >> _NOISY_BITS
    return np.where(np.isnan(numbers), np.uint64(0), _scramble(rounded + np.uint64(1)))


def _scramble(bits: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser: a one-to-one map in which every bit affects every other."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def _as_letters(digests: NDArray[Any]) -> NDArray[Any]:
    letters = np.empty((len(digests), LENGTH), np.uint8)
    for place in range(LENGTH):
        digests, letters[:, place] = np.divmod(digests, np.uint64(26))
    return (letters + np.uint8(ord("a"))).view(f"S{LENGTH}")[:, 0].astype(str)
