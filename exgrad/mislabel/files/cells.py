"""Numbers and dates from cells of text, as people write them."""

import re
import unicodedata
import warnings
from typing import Any

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.findings import some

_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "?", ".", "-", "--", "–", "—", "\\n"}
# What spreadsheets show for a failed formula, in any of their languages, or in too narrow a column.
_ERROR = re.compile(r"#[¡¿]?[^\sa-z#]{2,15}[!?]|#(N/?[ABDV]|Н/Д|NOME|GETTING_DATA)|#{3,}|Err:\d{3}")
_MOSTLY = 0.95  # a column is numeric despite so few other words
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


def interpret(
    table: pd.DataFrame, decimal: str | None, delimiter: str | None
) -> tuple[pd.DataFrame, list[str]]:
    """Turn the columns of text that hold numbers or dates into such. Each distinct cell is read once."""
    if decimal not in (None, ".", ","):
        raise ExgradError(f"--decimal {decimal!r} is not a decimal mark. Pass '.' or ','.")
    texts = {name: _distinct(column) for name, column in table.items() if _holds_text(column)}
    notes = []
    for name, (codes, cells) in texts.items():
        failed = np.array([isinstance(cell, str) and bool(_ERROR.fullmatch(cell)) for cell in cells], bool)
        if failed.any():
            notes.append(
                f"In {name!r}, {failed[codes].sum():,} cells hold a spreadsheet's error, and were read as "
                f"missing: {some(cells[failed].tolist())}."
            )
            cells[failed] = None
    readings = {name: _readings(*cells) for name, cells in texts.items()}
    # Columns that make sense with one mark only show which one the file uses.
    shown = {next(iter(options)) for options in readings.values() if len(options) == 1}
    usual = decimal or (shown.pop() if len(shown) == 1 else None)

    columns = dict(table.items())
    for name, (codes, cells) in texts.items():
        values: Any = cells
        if readings[name]:
            values = _choose(name, cells, readings[name], usual, delimiter)
            if words := cells[np.isnan(values) & pd.notna(cells)].tolist():
                notes.append(f"In the numeric column {name!r}, these were read as missing: {some(words)}.")
        elif (dates := _dates(name, cells, notes)) is not None:
            values = dates
        columns[name] = pd.Series(values[codes], index=table.index)
    return pd.DataFrame(columns, index=table.index).dropna(axis=1, how="all"), notes


def _holds_text(column: pd.Series) -> bool:
    if column.dtype != object:
        return isinstance(column.dtype, pd.StringDtype)
    return any(isinstance(cell, str) for cell in column)


def _distinct(column: pd.Series) -> tuple[Any, Any]:
    """Codes, and the cells that they stand for: stripped text, a number, or None where missing."""
    plain = (
        cell if isinstance(cell, str | int | float) else None if cell is None or cell is pd.NA else str(cell)
        for cell in column
    )
    codes, cells = pd.factorize(np.fromiter(plain, object), use_na_sentinel=False)
    cleaned = [
        unicodedata.normalize("NFKC", cell).strip() if isinstance(cell, str) else cell for cell in cells
    ]
    return codes, np.array(
        [None if str(cell).lower() in _MISSING else cell for cell in cleaned], dtype=object
    )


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


def _readings(codes: Any, cells: Any) -> dict[str, Any]:
    """The cells as numbers, under each decimal mark that explains the most of them."""
    weights = np.bincount(codes) * pd.notna(cells)
    readings = {mark: np.array([_number(cell, mark) for cell in cells]) for mark in ".,"}
    explained = {mark: weights[~np.isnan(values)].sum() for mark, values in readings.items()}
    either = np.where(np.isnan(readings["."]), readings[","], readings["."])
    if weights[~np.isnan(either)].sum() < _MOSTLY * weights.sum():
        return {}
    return {
        mark: np.where(np.isnan(values), either, values)
        for mark, values in readings.items()
        if explained[mark] == max(explained.values())
    }


def _choose(name: Any, cells: Any, readings: dict[str, Any], usual: str | None, delimiter: str | None) -> Any:
    if len(readings) == 1:
        return next(iter(readings.values()))
    if usual:
        return readings[usual]
    known = np.isfinite(readings["."]) & (readings["."] != 0)
    differs = known & (readings["."] != readings[","])
    # If every cell is affected alike, only the column's scale is in doubt, and that changes nothing.
    if delimiter in (",", None) or not differs.any() or (differs == known).all():
        return readings["."]
    raise ExgradError(
        f"The column {name!r} is ambiguous: {cells[differs][0]!r} may be {readings['.'][differs][0]:g} or "
        f"{readings[','][differs][0]:g}. Name the decimal mark: --decimal . or --decimal ,"
    )


def _dates(name: Any, cells: Any, notes: list[str]) -> Any:
    known = [str(cell) for cell in cells if cell is not None]
    first = _DATE.fullmatch(known[0])
    if not (first and all(_DATE.fullmatch(cell) for cell in known)):
        return None
    readings = []
    for day_first in (True, False) if first["unclear"] else (False,):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            style = None if first["unclear"] else "mixed"
            dates = pd.to_datetime(cells, format=style, dayfirst=day_first, utc=True, errors="coerce")
        if dates.notna().sum() == len(known):
            readings.append(dates.tz_localize(None))
    if len(readings) == 2 and not readings[0].equals(readings[1]):
        notes.append(f"The dates in {name!r}, such as {known[0]!r}, are ambiguous, and were read day first.")
    return readings[0] if readings else None
