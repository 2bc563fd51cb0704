"""Connections and transactions."""

import copy
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any, Self

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, exc, select
from sqlalchemy.dialects import postgresql, sqlite

from warptune.db.core import schema
from warptune.db.core.urls import resolve_url, shown
from warptune.errors import InvalidInput, Unavailable

_BUSY_TIMEOUT_S = 30
_DISK_FULL = ("SQLITE_FULL", "53100")
_DISK_MAYBE_FULL = tuple(f"SQLITE_IOERR_{step}" for step in ("WRITE", "FSYNC", "TRUNCATE", "SHMOPEN", "SHMSIZE"))
POOL_SIZE = 8
_POOL = {"pool_size": POOL_SIZE, "max_overflow": 24}
# Keep-alives let both ends notice a dead peer within half a minute, which frees the scheduler's lock.
_POSTGRES_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "application_name": "warptune",
    "client_encoding": "utf8",
}


class Database:
    """An open database whose tables are up to date. Its faults are raised as `Unavailable`."""

    def __init__(self, url: str | None = None) -> None:
        self.url = resolve_url(url)
        self.name = shown(self.url)
        self.is_sqlite = self.url.drivername == "sqlite"
        self.engine = _sqlite_engine(self.url) if self.is_sqlite else _postgres_engine(self.url)
        # SQLite's writers wait for each other by sleeping; threads do better in a queue.
        self._writer = threading.Lock() if self.is_sqlite else nullcontext()
        self._guard: Callable[[Connection], None] | None = None
        try:
            self._bring_up_to_date()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A transaction that sees one moment of the database."""
        with self.faults(), self.engine.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self.faults(), self._writer, self.engine.begin() as connection:
            if self.is_sqlite:
                # A transaction that began by reading fails, with no wait, if another writes first.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            if self._guard:
                self._guard(connection)
            yield connection

    def guarded(self, guard: Callable[[Connection], None]) -> Self:
        """This database and its connections, with `guard` as the first step of each write."""
        twin = copy.copy(self)
        twin._guard = guard
        return twin

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except (exc.IntegrityError, exc.DataError):
            raise  # A broken rule is a bug, and trying again would not help.
        except (exc.DBAPIError, exc.TimeoutError, self.engine.dialect.loaded_dbapi.Error) as error:
            raise Unavailable(_explained(self.name, getattr(error, "orig", error))) from error

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(select(schema.version))

    def fetch(self, statement: str, *values: object) -> list[Any]:
        """The rows of one statement with `?` for its values. SQLAlchemy's layers would double a lookup's time."""
        with self.faults(), closing(self.engine.raw_connection()) as connection:
            cursor = connection.cursor()
            cursor.execute(statement if self.is_sqlite else statement.replace("?", "%s"), values)
            return list(cursor.fetchall())

    def close(self) -> None:
        self.engine.dispose()

    def _bring_up_to_date(self) -> None:
        with self.read() as connection:
            current = schema.is_current(connection, self.name)
        if not current:
            with self.write() as connection:
                schema.upgrade(connection, self.name)
        if self.is_sqlite:
            self._use_write_ahead_log()

    def _use_write_ahead_log(self) -> None:
        """Done last, as it changes the file. SQLite's busy timeout does not cover this switch."""
        deadline = time.monotonic() + _BUSY_TIMEOUT_S
        with self.faults(), closing(self.engine.raw_connection()) as connection:
            while True:
                try:
                    connection.cursor().execute("PRAGMA journal_mode = WAL")
                    return
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that takes an `ON CONFLICT` clause."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def insert_row(connection: Connection, table: Table, row: Mapping[str, Any]) -> int:
    """Gives its id."""
    return int(connection.execute(table.insert().values(dict(row))).inserted_primary_key_rows[0][0])


def _explained(name: str, error: BaseException) -> str:
    reason = " ".join(str(error).split())
    code = getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None)
    if code in _DISK_FULL:
        return f"the disk of the database {name} is full, so this was not stored. Make room and try again ({reason})"
    if code in _DISK_MAYBE_FULL:
        return f"the database {name} cannot be written: {reason}. See whether its disk is full, or a quota is reached"
    return f"the database {name} cannot be used: {reason}"


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}, **_POOL)

    @event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: sqlite3.Connection, _record: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _postgres_engine(url: URL) -> Engine:
    options = {name: value for name, value in _POSTGRES_DEFAULTS.items() if name not in url.query}
    try:
        return create_engine(url, connect_args=options, pool_pre_ping=True, **_POOL)
    except ImportError:
        raise InvalidInput("PostgreSQL needs the psycopg driver: pip install 'warptune[postgres]'", "db") from None
    except exc.ArgumentError as error:
        raise InvalidInput(f"the database's URL cannot be read: {error}", "db") from None
