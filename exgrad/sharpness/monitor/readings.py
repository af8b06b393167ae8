"""What `Monitor.observe` returns while it waits for the backward pass."""

from collections import UserDict
from collections.abc import Callable
from functools import cached_property
from typing import Any


class Readings(UserDict[str, float], dict[str, float]):  # type: ignore[misc]
    """``found``, once ``fill()`` has completed it.

    A plain dict would not do, since it cannot tell that it is read before the pass. Nor would a plain mapping, which
    ``json`` and loggers refuse. ``UserDict`` leads every read through ``data``.
    """

    def __init__(self, found: dict[str, float], fill: Callable[[], None]) -> None:
        dict.__init__(self, found)
        self._found, self._fill = found, fill

    @cached_property
    def data(self) -> dict[str, float]:  # type: ignore[override]
        self._fill()
        dict.update(self, self._found)
        return self._found

    def __bool__(self) -> bool:
        return True

    def __or__(self, other: Any) -> Any:
        return self.data | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.data

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy
