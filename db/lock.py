"""The lock that makes one process a database's scheduler. It is freed however that process ends."""

import os
import time
from pathlib import Path
from typing import Protocol

from sqlalchemy import Connection

from warptune.db.advisory_lock import AdvisoryLock
from warptune.db.database import Database
from warptune.errors import Unavailable


class SchedulerLock(Protocol):
    def acquire(self) -> bool:
        """Takes the lock if it is free."""

    def is_ours(self) -> bool:
        """False once the lock is lost, as when the database restarts."""

    def guard(self, connection: Connection) -> None:
        """Begins each write of a scheduler, and raises `Unavailable` unless the lock is ours.

        A write that passes has ended before the next holder's `acquire` returns.
        """

    def is_held(self, connection: Connection) -> bool:
        """Whether any process holds it, this one included."""

    def release(self) -> None: ...


def scheduler_lock(database: Database) -> SchedulerLock:
    return _FileLock(Path(f"{database.url.database}-scheduler")) if database.is_sqlite else AdvisoryLock(database)


class _FileLock:
    """The holder has an exclusive flock. Onlookers take a shared one for an instant."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        # Only an onlooker can refuse an exclusive lock while a shared one is granted, so that is tried again.
        for _ in range(50):
            self._descriptor = self._lock(exclusive=True)
            if self._descriptor is not None or self._is_held():
                break
            time.sleep(0.001)
        return self._descriptor is not None

    def is_ours(self) -> bool:
        try:
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except OSError:
            return False

    def guard(self, connection: Connection) -> None:
        # SQLite has one writer at a time, so the next holder's first write waits for this one.
        if not self.is_ours():
            raise Unavailable(f"the scheduler's lock {self._path} is no longer this process's")

    def is_held(self, connection: Connection) -> bool:
        return self._is_held()

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _is_held(self) -> bool:
        if not self._path.exists():
            return False
        if (descriptor := self._lock(exclusive=False)) is None:
            return True
        os.close(descriptor)
        return False

    def _lock(self, exclusive: bool) -> int | None:
        import fcntl  # Windows lacks it, and never has a scheduler.

        descriptor = None
        try:
            descriptor = os.open(self._path, (os.O_RDWR if exclusive else os.O_RDONLY) | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise Unavailable(f"the scheduler's lock {self._path} cannot be used: {error.strerror}") from error
        return descriptor
