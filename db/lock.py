"""The lock that makes one process a database's scheduler. It is freed however that process ends."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from sqlalchemy import Connection, exc, text

from warptune.db.database import Database
from warptune.errors import Unavailable


class SchedulerLock(Protocol):
    def acquire(self) -> bool:
        """Takes the lock if it is free."""

    def is_ours(self) -> bool:
        """False once the lock is lost, as when the database restarts."""

    def is_held(self, connection: Connection) -> bool:
        """Whether any process holds it, this one included."""

    def release(self) -> None: ...


def scheduler_lock(database: Database) -> SchedulerLock:
    return _FileLock(Path(f"{database.url.database}-scheduler")) if database.is_sqlite else _AdvisoryLock(database)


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


class _AdvisoryLock:
    """Held by a connection of its own. Its key is a table's id, so each schema has its own scheduler."""

    _CLASS = int.from_bytes(b"warp")
    _TAKE = text(f"SELECT pg_try_advisory_lock({_CLASS}, 'scheduler'::regclass::oid::int)")
    _HOLDER = text(
        "SELECT pid = pg_backend_pid() FROM pg_locks WHERE locktype = 'advisory' AND granted "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
        f"AND classid = {_CLASS} AND objid = 'scheduler'::regclass::oid AND objsubid = 2"
    )
    # The server then drops the lock of a machine that vanished without closing its connection.
    _KEEP_ALIVE = text("SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3")

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Connection | None = None

    def acquire(self) -> bool:
        with self._database.faults():
            connection = self._database.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
            try:
                if connection.scalar(self._TAKE):
                    self._connection = connection
                    connection.execute(self._KEEP_ALIVE)
                    return True
            except BaseException:
                self._connection = connection
                self.release()
                raise
            connection.close()
            return False

    def is_ours(self) -> bool:
        try:
            return self._connection is not None and bool(self._connection.scalar(self._HOLDER))
        except exc.SQLAlchemyError:
            return False

    def is_held(self, connection: Connection) -> bool:
        return connection.scalar(self._HOLDER) is not None

    def release(self) -> None:
        if self._connection is not None:
            with suppress(exc.SQLAlchemyError):
                self._connection.execute(text("SELECT pg_advisory_unlock_all()"))
            self._connection.invalidate()
            self._connection.close()
            self._connection = None
