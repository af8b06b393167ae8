"""The dict that `Monitor.observe` returns while it waits for the backward pass."""

from collections.abc import Callable
from typing import Any


def _settling(name: str) -> Any:
    def method(self: "Readings", *arguments: Any, **keywords: Any) -> Any:
        for readings in (self, *arguments):
            if isinstance(readings, Readings):
                readings.settle()
        return getattr(dict, name)(self, *arguments, **keywords)

    return method


class Readings(dict[str, float]):
    """A dict that is filled when it is first looked at, and from then on is an ordinary one."""

    def __init__(self, known: dict[str, float], fill: Callable[[], None]) -> None:
        super().__init__(known)  # never empty, since `json` takes an empty one's word for it
        self._fill: Callable[[], None] | None = fill

    def settle(self) -> None:
        fill, self._fill = self._fill, None
        if fill is not None:
            fill()

    def __bool__(self) -> bool:
        return self._fill is not None or len(self) > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


# Python's own code, as in `{**readings}`, goes through these once `__iter__` is not that of dict.
for _name in (
    *("__contains__", "__delitem__", "__eq__", "__getitem__", "__ior__", "__iter__", "__len__", "__ne__"),
    *(
        "__or__",
        "__repr__",
        "__reversed__",
        "__ror__",
        "__setitem__",
        "clear",
        "copy",
        "get",
        "items",
        "keys",
    ),
    *("pop", "popitem", "setdefault", "update", "values"),
):
    setattr(Readings, _name, _settling(_name))
