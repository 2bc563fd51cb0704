"""Every result's few comparable figures as arrays in memory, at about 60 bytes each.

Pairing two sides of 100,000 results in SQL, and counting what each is made of, would take several times as long.
Results never change and commit in order, so only new ones are read.
"""

import threading
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import select

from warptune.db.core.database import Database
from warptune.db.core.records import parse, record_text
from warptune.db.core.tables import result_metrics, results
from warptune.records import Result

Rows = NDArray[np.void]

_NUMBERS = {"id": "i8", "problem_id": "i8", "served": "?", "ratio": "f8", "spread": "f8", "rivals": "u4"}
_NAMES = ("kernel", "device", "triton", "source")
_ROW = np.dtype([*_NUMBERS.items(), *((name, "i4") for name in _NAMES), ("measured_at", "f8")])
_BATCH = 5000


class Measurements:
    """`rows` are in the order of their ids. A ratio that is unknown is NaN, and a name is its place in `names`."""

    def __init__(self) -> None:
        self.rows: Rows = np.empty(0, _ROW)
        self._codes: dict[str, int] = {}
        self._baselines: dict[int, dict[str, float]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._codes)

    def code(self, name: str) -> int:
        return self._codes.get(name, -1)

    def read_new(self, database: Database) -> None:
        columns = result_metrics.c
        query = select(*(columns[name] for name in _ROW.names or ())).order_by(columns.id)
        query = query.where(columns.id > (int(self.rows["id"][-1]) if len(self.rows) else 0))
        parts = []
        with database.read() as connection:
            for batch in connection.execute(query).partitions(_BATCH):
                given = dict(zip(_ROW.names or (), zip(*batch, strict=True), strict=True))
                parts.append(part := np.empty(len(batch), _ROW))
                for name, kind in _NUMBERS.items():
                    part[name] = np.array(given[name], kind)
                for name in _NAMES:
                    part[name] = [self._codes.setdefault(text, len(self._codes)) for text in given[name]]
                part["measured_at"] = [moment.timestamp() for moment in given["measured_at"]]
        if parts:
            self.rows = np.concatenate([self.rows, *parts])

    def baselines(self, database: Database, ids: Sequence[int]) -> list[dict[str, float]]:
        """Each result's times by name. They are only in its record, so they are read when first needed."""
        unread = [result_id for result_id in ids if result_id not in self._baselines]
        query = select(results.c.id, record_text(results))
        with database.read() as connection:
            for start in range(0, len(unread), _BATCH):
                found = connection.execute(query.where(results.c.id.in_(unread[start : start + _BATCH])))
                self._baselines |= {row.id: parse(Result, row.record, row.id).baselines for row in found}
        return [self._baselines[result_id] for result_id in ids]


_known: WeakKeyDictionary[Database, Measurements] = WeakKeyDictionary()
_reading = threading.Lock()


def measurements(database: Database) -> Measurements:
    with _reading:
        known = _known.setdefault(database, Measurements())
        known.read_new(database)
    return known
