"""An SQLite file: its connections, its journal mode, and whether it is still there."""

import os
import random
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, NullPool, create_engine, exc

from warptune.db.core import schema
from warptune.db.core.mounts import mount_of
from warptune.errors import Unavailable

BUSY_TIMEOUT_S = 30


class SqliteFile:
    """On a local disk it has a write-ahead log (WAL). That needs shared memory, so a file that other hosts may open
    has a rollback journal instead.
    """

    def __init__(self, url: URL, **pool: Any) -> None:
        self._path = Path(str(url.database))
        self._anchor: sqlite3.Connection | None = None
        self._idle: list[sqlite3.Connection] = []
        self._most_idle = pool["pool_size"]
        self._opened: dict[Path, os.stat_result] = {}
        # The mark tells the host that exports the folder, to which it is a local disk.
        self._mark = Path(f"{self._path}-shared")
        self.is_shared = mount_of(self._path).is_shared or self._mark.exists()
        self.engine = create_engine(url, creator=self._connect, **pool)

    def prepare(self) -> None:
        """Before the first read."""
        if self.is_shared:
            with suppress(OSError):  # On a full disk the database can still be read.
                self._mark.touch()
            if not _when_not_busy(self._leave_wal):
                raise Unavailable(
                    f"the database {self._path} is shared between hosts, and another process keeps it locked, or open "
                    "with a write-ahead log, which is not safe there. Restart the warptune processes that use it."
                )

    def settle(self) -> None:
        """Once the tables are known to be ours, as this changes the file."""
        # While one connection is open, SQLite keeps the log's files, and the system cannot reuse their numbers.
        self._anchor = anchor = self._connect()
        self.is_shared |= self._mark.exists()
        if not (self.is_shared or _when_not_busy(lambda: anchor.execute("PRAGMA journal_mode = WAL").fetchall())):
            raise Unavailable(f"the database {self._path} cannot be used: it is locked")
        anchor.execute("PRAGMA schema_version").fetchall()
        files = [Path(f"{self._path}{ending}") for ending in (("",) if self.is_shared else ("", "-wal", "-shm"))]
        self._opened = {file: file.stat() for file in files if file.exists()}
        self.engine.dispose()  # Its connections may not have opened the log yet.

    def check_present(self) -> None:
        """SQLite goes on writing to a file that was deleted, and all of that is lost when the process ends."""
        for file, opened in self._opened.items():
            with suppress(OSError):
                if os.path.samestat(opened, file.stat()):
                    continue
            raise Unavailable(
                f"the database's file {file} was deleted, moved or replaced while in use. "
                "Put it back, or restart warptune."
            )

    def fetch(self, statement: str, values: Sequence[object]) -> list[Any]:
        """On connections of its own, as taking one from SQLAlchemy's pool costs more than an indexed read."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            return connection.execute(statement, values).fetchall()
        finally:
            if len(self._idle) < self._most_idle:
                self._idle.append(connection)
            else:
                connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._anchor:
            self._anchor.close()

    def _connect(self, timeout: float = BUSY_TIMEOUT_S) -> sqlite3.Connection:
        """It holds the files that `settle` saw, or is refused, even if one goes while it opens."""
        # Beside an empty file SQLite deletes the log, so none is made or read in place of ours.
        uri = f"{self._path.as_uri()}?mode={'rw' if self._opened else 'rwc'}"
        with ExitStack() as unless_sound:
            try:
                connection = sqlite3.connect(uri, timeout, isolation_level=None, check_same_thread=False, uri=True)
                unless_sound.callback(connection.close)
            finally:
                self.check_present()
            connection.execute("PRAGMA foreign_keys = ON")
            if self._opened and not self.is_shared:
                try:
                    connection.execute("PRAGMA schema_version").fetchall()  # The first read opens the log.
                finally:
                    self.check_present()
            unless_sound.pop_all()
        return connection

    def _leave_wal(self) -> None:
        """With exclusive locking SQLite reads a log without shared memory, and no other host opens it meanwhile."""
        # Such a connection keeps each lock until it closes, so two that waited for each other would deadlock.
        engine = create_engine("sqlite://", creator=lambda: self._connect(timeout=0), poolclass=NullPool)
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA locking_mode = EXCLUSIVE")
            schema.is_current(connection, str(self._path))
            connection.exec_driver_sql("PRAGMA journal_mode = DELETE").all()


def _when_not_busy(step: Callable[[], object]) -> bool:
    """SQLite's busy timeout does not cover a change of the journal mode."""
    deadline = time.monotonic() + BUSY_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            step()
            return True
        except (sqlite3.OperationalError, exc.OperationalError) as error:
            if getattr(getattr(error, "orig", error), "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                raise
        time.sleep(random.SystemRandom().uniform(0.005, 0.05))
    return False
