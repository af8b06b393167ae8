"""The version of the states that the clustering tools save, and the check of one that is loaded."""

from collections.abc import Mapping
from typing import Any

from exgrad.checks import require_format_version
from exgrad.errors import ExgradError

FORMAT_VERSION = 1


def check_state(state: Any, keys: set[str], owner: str) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    require_format_version(version, FORMAT_VERSION, f"This {owner} state")
    if version != FORMAT_VERSION or not keys <= state.keys():
        raise ExgradError(
            f"This is not the state of a {owner}: that has the keys {sorted({'format_version', *keys})}. "
            f"Pass what {owner}.state_dict() returned."
        )
