"""Earlier replies to lookups, up to a limit in bytes."""

from collections import OrderedDict
from typing import NamedTuple

from warptune.db.feed import Mark
from warptune.records import Device
from warptune.service.operations.shelves import Place

_MOST_BYTES = 24 * 2**20
_BOOKKEEPING_BYTES = 500
_Key = tuple[str, bytes, int]


class Kept(NamedTuple):
    """It holds while the device's name means the same and its place has no more changes.

    With no place, it holds until any result arrives.
    """

    body: bytes
    device_name: str | None
    device: Device
    place: Place | None
    as_of: int | Mark


class KeptReplies:
    """By kernel, query string and the catalog's edition. The oldest make room."""

    def __init__(self) -> None:
        self._replies: OrderedDict[_Key, Kept] = OrderedDict()
        self._bytes = 0
        self.get = self._replies.get

    def keep(self, key: _Key, kept: Kept) -> None:
        if (former := self._replies.pop(key, None)) is not None:
            self._bytes -= _size(key, former)
        self._replies[key] = kept
        self._bytes += _size(key, kept)
        while self._bytes > _MOST_BYTES:
            self._bytes -= _size(*self._replies.popitem(last=False))


def _size(key: _Key, kept: Kept) -> int:
    return len(key[1]) + len(kept.body) + _BOOKKEEPING_BYTES
