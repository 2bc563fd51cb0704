"""The scheduler's lock on PostgreSQL."""

import secrets
from contextlib import suppress

from sqlalchemy import Connection, exc, text

from warptune.db import schema
from warptune.db.database import Database
from warptune.errors import Unavailable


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
