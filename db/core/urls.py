"""Which database a URL names."""

import os
import shutil
import socket
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import platformdirs
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from warptune.db.core.mounts import mount_of
from warptune.errors import InvalidInput

_DEFAULT_NAME = "warptune.db"
_FORMS = "Write sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME."
_SECRET_OPTIONS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")


def default_url() -> str:
    """An SQLite file in the user's data folder."""
    return URL.create("sqlite", database=str(_default_file())).render_as_string()


def resolve_url(text: str | None) -> URL:
    """Checks `text`, or else `WARPTUNE_DB` or the default, and picks its driver."""
    text = (text or os.environ.get("WARPTUNE_DB") or default_url()).strip()
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        # The text is not repeated, as it may hold a password.
        raise InvalidInput(f"the database's URL cannot be read. {_FORMS}", "db") from None
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        # The first @ ends the password. Its rest would pass for the host, which messages and the log name.
        if url.password is not None and text.partition("://")[2].partition(":")[2].count("@") > 1:
            raise InvalidInput("the database's URL has a second @. Write one inside a password as %40.", "db")
        return url.set(drivername="postgresql+psycopg")
    if url.drivername in ("sqlite", "sqlite+pysqlite"):
        return URL.create("sqlite", database=str(_sqlite_file(url)))
    raise InvalidInput(f"{url.drivername!r} is not a supported kind of database. {_FORMS}", "db")


def shown(url: URL) -> str:
    """The database's name for a message, with no password."""
    if url.drivername == "sqlite":
        return str(url.database)
    return url.set(drivername="postgresql").difference_update_query(_SECRET_OPTIONS).render_as_string()


def _default_file() -> Path:
    """Where a shared folder's locks do not reach other hosts, no file can be shared, so each host has its own."""
    file = platformdirs.user_data_path("warptune", appauthor=False) / _DEFAULT_NAME
    if mount_of(Path(os.path.realpath(file))).has_local_locks:
        return file.with_stem(f"warptune-{socket.gethostname()}")
    return file


def _start_as_copy(path: Path, earlier: Path) -> None:
    """SQLite opens only the copy, as with no locks it must not recover the original's journal."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        copy = Path(folder, path.name)
        for ending in ("", "-wal", "-journal"):
            with suppress(FileNotFoundError):
                shutil.copy(f"{earlier}{ending}", f"{copy}{ending}")
        with closing(sqlite3.connect(copy)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
        with suppress(FileExistsError):  # Another process of this host was first.
            os.link(copy, path)


def _refuse_orphaned_log(path: Path) -> None:
    """SQLite would delete it. The log is read first, as another process may be making both."""
    if _size(log := Path(f"{path}-wal")) and not _size(path):
        raise InvalidInput(
            f"the database {path} is missing or empty, but its log may hold its last writes. "
            f"Put the file back, or delete {log} to start anew.",
            "db",
        )


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _sqlite_file(url: URL) -> Path:
    if url.host or url.query or not url.database or url.database == ":memory:":
        raise InvalidInput(
            "an SQLite URL names a file, with no host or options: sqlite:///relative/path or sqlite:////absolute/path",
            "db",
        )
    try:
        # Links are resolved so that every name of one file leads to the same scheduler lock.
        path = Path(url.database).expanduser().resolve()
        _refuse_orphaned_log(path)
        if path == (default := _default_file()).resolve():
            path.parent.mkdir(parents=True, exist_ok=True)
            if default != (earlier := default.with_name(_DEFAULT_NAME)) and earlier.exists() and not path.exists():
                _start_as_copy(path, earlier.resolve())
        if path.is_dir():
            reason = "it is a folder"
        elif not path.parent.is_dir():
            reason = f"the folder {path.parent} does not exist"
        elif not os.access(path.parent, os.W_OK):
            reason = f"the folder {path.parent} is not writable"
        else:
            return path
    except (OSError, RuntimeError, ValueError, sqlite3.Error) as error:
        reason = str(error)
    raise InvalidInput(f"cannot keep a database at {url.database!r}: {reason}", "db")
