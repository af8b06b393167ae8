"""A bounded cache for what is worked out from a description, but built from the thing described."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Unlike ``lru_cache`` it keeps only the key, and not the arguments, which may hold tensors."""

    def __init__(self, size: int) -> None:
        self._entries: dict[Hashable, Value] = {}
        self._size = size

    def get(self, key: Hashable, make: Callable[..., Value], *arguments: Any) -> Value:
        value = self._entries.get(key)
        if value is None:
            if len(self._entries) >= self._size:
                self._entries = dict(list(self._entries.items())[self._size // 2 :])
            value = self._entries[key] = make(*arguments)
        return value

    def clear(self) -> None:
        self._entries = {}
