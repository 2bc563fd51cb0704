"""Connections and transactions."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from json import JSONDecodeError
from typing import Any, Self

from pydantic import ValidationError
from sqlalchemy import URL, Connection, Engine, Table, exc, select
from sqlalchemy.dialects import postgresql, sqlite

from warptune.db.core import schema
from warptune.db.core.deadline import check_deadline
from warptune.db.core.records import DamagedRecord
from warptune.db.core.sqlite import SqliteFile
from warptune.db.core.urls import resolve_url, shown
from warptune.errors import InvalidInput, Unavailable

_DISK_FULL = ("SQLITE_FULL", "53100")
_DISK_MAYBE_FULL = tuple(f"SQLITE_IOERR_{step}" for step in ("WRITE", "FSYNC", "TRUNCATE", "SHMOPEN", "SHMSIZE"))
POOL_SIZE = 8
_POOL = {"pool_size": POOL_SIZE, "max_overflow": 24}


class Database:
    """An open database whose tables are up to date. Its faults are raised as `Unavailable`."""

    def __init__(self, url: str | None = None) -> None:
        self.url = resolve_url(url)
        self.name = shown(self.url)
        self.is_sqlite = self.url.drivername == "sqlite"
        self._file = SqliteFile(self.url, **_POOL) if self.is_sqlite else None
        self.engine = self._file.engine if self._file else _postgres_engine(self.url)
        self._writer = threading.Lock()
        self._guard: Callable[[Connection], None] | None = None
        try:
            self._bring_up_to_date()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A transaction that sees one moment of the database."""
        check_deadline()
        if self._file:
            self._file.check_present()
        with self.faults(), self.engine.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that is given up, and not committed late, once the caller's deadline has passed."""
        with self.faults(), self._turn_to_write(), self.engine.begin() as connection:
            if self.is_sqlite:
                # A transaction that began by reading fails, with no wait, if another writes first.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            if self._guard:
                self._guard(connection)
            yield connection
            check_deadline()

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
        except (ValidationError, JSONDecodeError) as error:
            raise DamagedRecord("a record", error) from error

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(select(schema.version))

    def fetch(self, statement: str, *values: object) -> list[Any]:
        """The rows of one statement with `?` for its values. SQLAlchemy's layers would double a lookup's time."""
        check_deadline()
        with self.faults():
            if self._file:
                return self._file.fetch(statement, values)
            with closing(self.engine.raw_connection()) as connection:
                cursor = connection.cursor()
                cursor.execute(statement.replace("?", "%s"), values)
                return list(cursor.fetchall())

    def close(self) -> None:
        self.engine.dispose()
        if self._file:
            self._file.close()

    @contextmanager
    def _turn_to_write(self) -> Iterator[None]:
        if self._file is None:
            yield
            return
        # SQLite's writers wait for each other by sleeping; threads do better in a queue.
        while not self._writer.acquire(timeout=0.1):
            check_deadline()
        try:
            self._file.check_present()
            yield
            self._file.check_present()
        finally:
            self._writer.release()

    def _bring_up_to_date(self) -> None:
        with self.faults():
            if self._file:
                self._file.prepare()
            with self.read() as connection:
                current = schema.is_current(connection, self.name)
            if not current:
                with self.write() as connection:
                    schema.upgrade(connection, self.name)
            if self._file:
                self._file.settle()


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that takes an `ON CONFLICT` clause."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def insert_row(connection: Connection, table: Table, row: Mapping[str, Any]) -> int:
    """Gives its id."""
    key: Any = connection.execute(table.insert().values(dict(row))).inserted_primary_key
    return int(key[0])


def _explained(name: str, error: BaseException) -> str:
    reason = " ".join(str(error).split())
    code = getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None)
    if code in _DISK_FULL:
        return f"the disk of the database {name} is full, so this was not stored. Make room and try again ({reason})"
    if code in _DISK_MAYBE_FULL:
        return f"the database {name} cannot be written: {reason}. See whether its disk is full, or a quota is reached"
    return f"the database {name} cannot be used: {reason}"


def _postgres_engine(url: URL) -> Engine:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise InvalidInput("PostgreSQL needs the psycopg driver: pip install 'warptune[postgres]'", "db") from None
    from warptune.db.core.postgres import postgres_engine

    return postgres_engine(url, **_POOL)
