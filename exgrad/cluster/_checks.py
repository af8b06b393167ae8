"""Checks that several of the clustering tools make."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from exgrad.checks import require_format_version
from exgrad.errors import ExgradError

FORMAT_VERSION = 1
_ROWS_NAMED = 10


def check_finite(finite: Tensor, what: str) -> None:
    """Raise an error that names the rows where `finite` is false."""
    rows = (~finite).nonzero()[:, 0].tolist()
    if rows:
        more = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
        raise ExgradError(
            f"The {what} of rows {rows[:_ROWS_NAMED]}{more} are not finite. A few such rows point to NaN or "
            "infinity in the data: mend or drop them. If all are, training diverged: lower the learning rate."
        )


def check_state(state: Any, keys: set[str], owner: str) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    require_format_version(version, FORMAT_VERSION, f"This {owner} state")
    if version != FORMAT_VERSION or not keys <= state.keys():
        raise ExgradError(
            f"This is not the state of a {owner}: that has the keys {sorted({'format_version', *keys})}. "
            f"Pass what {owner}.state_dict() returned."
        )
