"""A process's index of winners: a shelf for each family and device that was asked about, kept up to date."""

import ctypes
import threading
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from warptune.db.core.columns import digest
from warptune.db.core.database import Database
from warptune.db.feed import Mark, changes_since, winners_since
from warptune.records import device_key

if TYPE_CHECKING:
    from warptune.kernels.lookup.index import Shelf
    from warptune.kernels.lookup.query import Question

# Anyone may ask about families that have no results, so the oldest make room.
_MOST_SHELVES = 8192
_M_MMAP_THRESHOLD = -3


class Place:
    """Where a shelf is kept. `changes` counts the times that it was found to be behind the database."""

    def __init__(self, family: str, device: str, kernel: object) -> None:
        self.kernel = kernel
        self.changes = 0
        self.is_followed = True  # Once it has been dropped, nothing tells it of changes.
        self._key = family, device
        self._loading = threading.Lock()
        self._shelf: Shelf | None = None
        self._loaded_changes, self._newest_id = -1, 0

    def is_unchanged_since(self, changes: object) -> bool:
        return self.is_followed and changes == self.changes

    def ready(self) -> "Shelf | None":
        return self._shelf if self._loaded_changes == self.changes else None

    def current(self, database: Database, question: "Question") -> "Shelf":
        from warptune.kernels.lookup.index import Shelf

        _give_back_large_blocks()
        with self._loading:
            if (shelf := self.ready()) is None:
                changes = self.changes
                with winners_since(database, *self._key, self._newest_id) as (newest_id, winners):
                    shelf = self._shelf = (self._shelf or Shelf()).with_winners(winners, question)
                self._loaded_changes, self._newest_id = changes, newest_id
            return shelf


class Shelves:
    def __init__(self) -> None:
        self.mark = Mark()  # Every place knows of the results up to this one.
        self._places: dict[tuple[str, str], Place] = {}
        self._following, self._changing = threading.Lock(), threading.Lock()

    def place_of(self, question: "Question") -> Place:
        key = _key(question.kernel.name, question.family, question.device.name)
        if (place := self._places.get(key)) is None or place.kernel is not question.kernel:
            with self._changing:
                # A shelf holds what one kernel's code made of its winners, so a reloaded kernel needs another.
                if key in self._places and self._places[key].kernel is not question.kernel:
                    self._places.pop(key).is_followed = False
                if len(self._places) >= _MOST_SHELVES:
                    self._places.pop(next(iter(self._places))).is_followed = False
                place = self._places.setdefault(key, Place(*key, question.kernel))
        return place

    def follow(self, database: Database) -> None:
        """Tells the places of all results that were committed before this call."""
        with self._following:
            newest, rewound, keys = changes_since(database, self.mark)
            with self._changing:
                for key in self._places if keys is None else keys & self._places.keys():
                    self._places[key].changes += 1
                if rewound:
                    for place in self._places.values():
                        place.is_followed = False
                    self._places = {}
            self.mark = newest


@cache
def _give_back_large_blocks() -> None:
    """Otherwise glibc keeps the room of a replaced shelf for each thread that has ever made one."""
    with suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


@lru_cache(maxsize=_MOST_SHELVES)
def _key(kernel: str, family: str, device: str) -> tuple[str, str]:
    return digest(kernel, family), device_key(device)
