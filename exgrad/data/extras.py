"""Lazy imports of optional dependencies."""

import importlib
from types import ModuleType

from exgrad.errors import ExgradError


def require(module: str, *, extra: str) -> ModuleType:
    """Import `module`, or raise an error that says how to install it. Its package has its first name.

    >>> require("math", extra="plot").sqrt(4)
    2.0
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ExgradError(
            f"{module} could not be imported ({error}): it is an optional dependency, of the {extra} extra. "
            f"Install it: pip install {module.partition('.')[0]}"
        ) from error
