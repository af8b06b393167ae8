"""The library's errors and warnings. Each message gives the finding, the cause and the remedy."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class ExgradError(ValueError):
    """The base of every error that exgrad raises."""


class SlowPathWarning(UserWarning):
    """A result is exact, but needs many backward passes."""


class ConvergenceWarning(UserWarning):
    """An iterative result did not reach its tolerance."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside exgrad, however deep the call went."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
