"""The library's errors and warnings. Each message gives the finding, the cause and the remedy."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class ExgradError(ValueError):
    """The base of every error that exgrad raises. The model and all state are as they were before the call.

    >>> import exgrad, torch
    >>> exgrad.gradients(torch.ones(()), torch.nn.Linear(1, 1))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    exgrad.errors.ExgradError: losses has shape (), expected (N,): the batch was already averaged...
    """


class SlowPathWarning(UserWarning):
    """A result is exact, but takes a pass per example. It names the parameters, the operation and the remedy.

    >>> warnings.filterwarnings("error", category=SlowPathWarning)  # to raise instead
    """


class ConvergenceWarning(UserWarning):
    """An iterative result did not reach its tolerance.

    >>> warnings.filterwarnings("error", category=ConvergenceWarning)  # to raise instead
    """


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside exgrad, however deep the call went."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
