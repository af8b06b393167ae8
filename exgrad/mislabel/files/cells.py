"""Numbers and dates from cells of text, as people write them."""

import re
import unicodedata
import warnings
from typing import Any

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.findings import some

_MISSING = re.compile(r"(?i:|na|n/a|n\.a\.|#n/a|<na>|nan|null|none|\\n)|[?.–—]|--?")
# What spreadsheets show for a failed formula, in any of their languages, or in too narrow a column.
_ERROR = re.compile(r"#[¡¿]?[^\sa-z#]{2,15}[!?]|#(N/?[ABDV]|Н/Д|NOME|GETTING_DATA)|#{3,}|Err:\d{3}")
_MOSTLY = 0.95  # a column is numeric despite so few other words
_SAMPLE = 1000  # rows, which show the file's decimal mark
_DECORATION = re.compile(r"[\s'’$€£¥%]|(?<![A-Za-z])(USD|EUR|GBP|CHF)(?![A-Za-z])")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?"
        r"|[-+]?(?i:inf|infinity)"
    )
    for mark, group in (".,", ",.")
}
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|(?P<unclear>\d\d?[-/.]\d\d?[-/.])(\d{4}|\d\d)"
    r"|(\d\d?[- ][A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?),?[- ](\d{4}|\d\d))([T ]\d.*)?"
)


def interpret(table: pd.DataFrame, mark: str | None, delimiter: str | None, notes: list[str]) -> pd.DataFrame:
    """Turn the columns of text that hold numbers or dates into such. `mark` is the decimal mark, if it is known."""
    mark, columns = mark or decimal_mark(table), dict(table.items())
    for name in _with_text(table):
        column = TextColumn(table[name], notes)
        values = column.numbers(mark, delimiter) if column.readings else column.dates()
        columns[name] = pd.Series(values, index=table.index)
    return pd.DataFrame(columns, index=table.index).dropna(axis=1, how="all")


def decimal_mark(table: pd.DataFrame) -> str | None:
    """Columns that make sense with one mark only show which one the file uses."""
    sample = table.iloc[:: max(1, len(table) // _SAMPLE)]
    readings = [TextColumn(sample[name], []).readings for name in _with_text(sample)]
    shown = {mark for marks in readings if len(marks) == 1 for mark in marks}
    shown |= {"."} if (sample.select_dtypes("float") % 1 > 0).any(axis=None) else set()
    return shown.pop() if len(shown) == 1 else None


def _with_text(table: pd.DataFrame) -> list[Any]:
    objects = [name for name, kind in table.dtypes.items() if pd.api.types.is_string_dtype(kind)]
    return [name for name in objects if any(isinstance(cell, str) for cell in table[name])]


class TextColumn:
    """Each distinct cell is read once. `readings` has them as numbers, by each mark that explains the most, if any."""

    def __init__(self, column: pd.Series, notes: list[str]) -> None:
        self._name, self._notes = column.name, notes
        plain = (cell if isinstance(cell, str | int | float) else str(cell) for cell in column)
        self._codes, distinct = pd.factorize(np.fromiter(plain, object), use_na_sentinel=False)
        self._cells = np.array([_cleaned(cell) for cell in distinct], dtype=object)
        failed = np.array([bool(_ERROR.fullmatch(str(cell))) for cell in self._cells], bool)
        if errors := self._cells[failed].tolist():
            notes.append(f"In {self._name!r}, a spreadsheet's errors were read as missing: {some(errors)}.")
            self._cells[failed] = None

        weights = np.bincount(self._codes) * pd.notna(self._cells)
        numbers = {mark: np.array([_number(cell, mark) for cell in self._cells]) for mark in ".,"}
        explained = {mark: weights[~np.isnan(values)].sum() for mark, values in numbers.items()}
        either = np.where(np.isnan(numbers["."]), numbers[","], numbers["."])
        is_numeric = weights[~np.isnan(either)].sum() >= _MOSTLY * weights.sum()
        best = [mark for mark in numbers if is_numeric and explained[mark] == max(explained.values())]
        self.readings = {mark: np.where(np.isnan(numbers[mark]), either, numbers[mark]) for mark in best}

    def numbers(self, mark: str | None, delimiter: str | None, *, scale_matters: bool = False) -> Any:
        values = self.readings.get(mark or ".", next(iter(self.readings.values())))
        known = np.isfinite(values) & (values != 0)
        differs = known & (values != self.readings.get(mark or ",", values))
        doubtful = self._cells[differs].tolist()
        # If every cell is affected alike, only the scale is in doubt. Those who separate by commas write no
        # decimal commas, but 36.159 beside 950 is odd even there.
        is_scale = (differs == known).all()
        is_usual = delimiter in (",", None) and (is_scale or all("," in cell for cell in doubtful))
        if doubtful and not is_usual and (scale_matters or not is_scale):
            raise ExgradError(
                f"The column {self._name!r} is ambiguous: {doubtful[0]!r} may be {values[differs][0]:g} or "
                f"{self.readings[','][differs][0]:g}. Name the decimal mark: --decimal . or --decimal ,"
            )
        if words := self._cells[~np.isfinite(values) & pd.notna(self._cells)].tolist():
            self._notes.append(
                f"In the numeric column {self._name!r}, these count as missing: {some(words)}."
            )
        return values[self._codes]

    def dates(self) -> Any:
        """Or else the cells, with None where one is missing."""
        known = [str(cell) for cell in self._cells if cell is not None]
        first, readings = _DATE.fullmatch(known[0]), []
        if first and all(map(_DATE.fullmatch, known)):
            style = None if first["unclear"] else "mixed"
            for day_first in (True, False) if first["unclear"] else (False,):
                with warnings.catch_warnings(action="ignore"):
                    dates = pd.to_datetime(
                        self._cells, format=style, dayfirst=day_first, utc=True, errors="coerce"
                    )
                if dates.notna().sum() == len(known):
                    readings.append(dates.tz_localize(None))
        if len(readings) == 2 and not readings[0].equals(readings[1]):
            self._notes.append(
                f"In {self._name!r}, ambiguous dates such as {known[0]!r} were read day first."
            )
        return (readings[0] if readings else self._cells)[self._codes]


def _cleaned(cell: Any) -> Any:
    cell = unicodedata.normalize("NFKC", cell).strip() if isinstance(cell, str) else cell
    return None if _MISSING.fullmatch(str(cell)) else cell


def _number(cell: Any, mark: str) -> float:
    if not isinstance(cell, str):
        return np.nan if cell is None else float(cell)
    if not _NUMBER[mark].fullmatch(cell):
        if len(cell) > 40:
            return np.nan
        cell = _DECORATION.sub("", cell).replace("−", "-").replace("–", "-")
        cell = re.sub(r"^\((.*)\)$|^([^-]+)-$", r"-\1\2", cell)  # as accountants write negative numbers
        if not _NUMBER[mark].fullmatch(cell):
            return np.nan
    return float(cell.replace("," if mark == "." else ".", "").replace(",", "."))
