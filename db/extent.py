"""What the stored results cover. Results are never deleted and commit in order, so only new ones are read."""

import threading
from copy import deepcopy
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from sqlalchemy import func, select

from warptune.db.database import Database
from warptune.db.tables import figures


@dataclass
class Extent:
    """Devices are given by their keys. The speeds are the highest of any result or baseline, or 0."""

    last_id: int = 0
    tritons: set[str] = field(default_factory=set)
    tflops: dict[tuple[str, str], float] = field(default_factory=dict)  # For each kernel too: FP8 has a higher roof.
    gigabytes_per_s: dict[str, float] = field(default_factory=dict)

    @property
    def measured(self) -> set[tuple[str, str]]:
        """Kernel and device."""
        return set(self.tflops)

    @property
    def kernels(self) -> list[str]:
        return sorted({kernel for kernel, _ in self.measured})


_known: WeakKeyDictionary[Database, Extent] = WeakKeyDictionary()
_reading = threading.Lock()


def extent(database: Database) -> Extent:
    columns = figures.c
    groups = (columns.kernel, columns.device, columns.triton)
    query = select(*groups, *map(func.max, (columns.id, columns.best_tflops, columns.best_gigabytes_per_s)))
    with _reading:
        known = _known.setdefault(database, Extent())
        with database.read() as connection:
            rows = connection.execute(query.where(columns.id > known.last_id).group_by(*groups)).all()
        if rows:
            # Other threads may still be reading the old one.
            known = _known[database] = deepcopy(known)
        for kernel, device, triton, last_id, tflops, gigabytes_per_s in rows:
            known.last_id = max(known.last_id, last_id)
            known.tritons.add(triton)
            known.tflops[kernel, device] = max(known.tflops.get((kernel, device), 0.0), tflops or 0.0)
            known.gigabytes_per_s[device] = max(known.gigabytes_per_s.get(device, 0.0), gigabytes_per_s or 0.0)
    return known
