"""A cache whose reads cost no more than a dict's."""

import threading
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(dict[_Key, _Value]):
    """When it is full, `put` drops the oldest entry."""

    def __init__(self, most: int) -> None:
        self._most, self._writing = most, threading.Lock()

    def put(self, key: _Key, value: _Value) -> None:
        with self._writing:
            if len(self) >= self._most and key not in self:
                del self[next(iter(self))]
            self[key] = value

    def clear(self) -> None:
        with self._writing:
            super().clear()
