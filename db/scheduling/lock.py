"""Leader election: the lock that makes one process a database's scheduler, and is freed however that process ends.

It is a file lock on SQLite, and an advisory lock on PostgreSQL.
"""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from sqlalchemy import Connection, exc, text

from warptune.db.core import schema
from warptune.db.core.database import Database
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


def _key(name: bytes) -> str:
    """It has a table's id in it, so each schema has its own scheduler."""
    return f"{int.from_bytes(name)}, 'scheduler'::regclass::oid::int"


def _holders(key: str) -> str:
    return (
        "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2 "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
        f"AND (classid::int, objid::int) = ({key})"
    )


class AdvisoryLock:
    """Held by a connection of its own, while the holder's writes use other connections that may outlive it."""

    _LEAD, _WRITING = _key(b"warp"), _key(b"writ")
    # A restarted server gives out the same process ids again, so each holder also takes a lock of a random number.
    _TERM = f"{int.from_bytes(b'term')}, CAST(:term AS int)"
    _TAKE = text(f"SELECT pg_try_advisory_lock({_LEAD})")
    _BEGIN_TERM = text(f"SELECT pg_advisory_lock({_TERM})")
    _HOLDER = text(_holders(_LEAD))
    # A newer warptune may upgrade the tables while this one runs, or stands by. The lock is then for that one.
    _NOT_UPGRADED = f"(SELECT version_num = '{schema.HEAD}' FROM {schema.version.name})"
    _MAY_LEAD = text(f"SELECT {_NOT_UPGRADED}")
    _IS_OURS = text(f"SELECT EXISTS ({_holders(_LEAD)} INTERSECT {_holders(_TERM)}) AND {_NOT_UPGRADED}")
    _BEGIN_WRITE = text(f"SELECT pg_advisory_xact_lock_shared({_WRITING})")
    # A frozen or vanished predecessor would never end its transaction, nor free the rows that it has locked.
    _END_WRITES = text(f"SELECT pg_terminate_backend(pid) FROM ({_holders(_WRITING)}) AS writers")
    _AWAIT_WRITES = text(f"SELECT pg_advisory_xact_lock({_WRITING})")
    # The server then drops the lock of a machine that vanished without closing its connection.
    _SESSION = text(
        "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3; "
        "SET tcp_user_timeout = '25s'; SET lock_timeout = '5s'"
    )

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Connection | None = None
        self._term = 0

    def acquire(self) -> bool:
        with self._database.faults():
            connection = self._database.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
            try:
                if not connection.scalar(self._MAY_LEAD):
                    raise Unavailable(f"a newer warptune has upgraded the database {self._database.name}")
                if connection.scalar(self._TAKE):
                    self._connection, self._term = connection, secrets.randbits(31)
                    for step in (self._SESSION, self._END_WRITES, self._AWAIT_WRITES, self._BEGIN_TERM):
                        connection.execute(step, {"term": self._term})
                    return True
            except BaseException:
                self._connection = connection
                self.release()
                raise
            connection.close()
            return False

    def is_ours(self) -> bool:
        try:
            return self._connection is not None and self._is_ours(self._connection)
        except exc.SQLAlchemyError:
            return False

    def guard(self, connection: Connection) -> None:
        connection.execute(self._BEGIN_WRITE)
        if not self._is_ours(connection):
            raise Unavailable("this process has lost the scheduler's lock")

    def is_held(self, connection: Connection) -> bool:
        return connection.scalar(self._HOLDER) is not None

    def release(self) -> None:
        if self._connection is not None:
            with suppress(exc.SQLAlchemyError):
                self._connection.execute(text("SELECT pg_advisory_unlock_all()"))
            self._connection.invalidate()
            self._connection.close()
            self._connection = None

    def _is_ours(self, connection: Connection) -> bool:
        return bool(connection.scalar(self._IS_OURS, {"term": self._term}))
