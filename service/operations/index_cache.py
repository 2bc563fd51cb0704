"""A process's nearest-neighbour indexes: one for each family and device that was looked up, kept up to date."""

import threading
from functools import lru_cache
from typing import TYPE_CHECKING

from warptune.db.core.columns import digest
from warptune.db.core.database import Database
from warptune.db.feed import Cursor, newest_cursor, winners_since
from warptune.records import device_key

if TYPE_CHECKING:
    from warptune.kernels.lookup.index import FamilyIndex
    from warptune.kernels.lookup.query import Query

# Anyone may ask about families that have no results, so the least recently used make room.
_MOST_FAMILIES = 8192


class _Entry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.kernel: object = None
        self.cursor = Cursor()
        self.index: FamilyIndex | None = None


class IndexCache:
    def __init__(self) -> None:
        self._entry = lru_cache(_MOST_FAMILIES)(lambda family, device: _Entry())

    def current(self, database: Database, query: "Query") -> "FamilyIndex":
        """With every result that was committed before this call."""
        from warptune.kernels.lookup.index import FamilyIndex

        key = digest(query.kernel_name, query.family), device_key(query.device.name)
        entry, newest = self._entry(*key), newest_cursor(database)
        with entry.lock:
            # An index holds what one kernel's code made of its winners, so a reloaded kernel needs another.
            if entry.index is None or entry.kernel is not query.kernel:
                entry.kernel, entry.cursor, entry.index = query.kernel, Cursor(), FamilyIndex()
            if entry.cursor != newest:
                with winners_since(database, *key, entry.cursor) as (cursor, from_start, winners):
                    entry.index = (FamilyIndex() if from_start else entry.index).with_winners(winners, query)
                entry.cursor = cursor
            return entry.index
