import os
import sqlite3
import sys
from contextlib import ExitStack, closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import CheckConstraint, inspect, select, update
from support.cases.stored import python_process

from warptune import InvalidInput, Unavailable
from warptune.db import default_url
from warptune.db.core import schema
from warptune.db.core.database import Database
from warptune.db.core.tables import metadata
from warptune.db.core.urls import resolve_url


def test_head_is_the_newest_migration():
    assert ScriptDirectory(str(schema.MIGRATIONS)).get_heads() == [schema.HEAD]


def test_the_migrations_make_the_declared_tables(database):
    with database.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.version.name})
        assert compare_metadata(context, metadata) == []
        for table in metadata.tables.values():
            made = {check["name"] for check in inspect(connection).get_check_constraints(table.name)}
            assert made == {rule.name for rule in table.constraints if isinstance(rule, CheckConstraint)}


def test_processes_may_start_together(database_url):
    code = (
        "import sys, alembic.command, psycopg; from warptune.db.core.database import Database\n"
        "print(flush=True); input(); Database(sys.argv[1]).ping()"
    )
    with ExitStack() as stack:
        starters = [stack.enter_context(python_process(code, database_url)) for _ in range(4)]
        for starter in starters:
            starter.stdout.readline()
        for starter in starters:
            print(file=starter.stdin, flush=True)
        assert [starter.wait() for starter in starters] == [0] * 4


def test_a_newer_database_is_refused(database, database_url):
    with database.write() as connection:
        connection.execute(update(schema.version).values(version_num="9999"))
    with pytest.raises(InvalidInput, match="newer warptune"):
        Database(database_url)
    with database.read() as connection:
        assert connection.scalar(select(schema.version)) == "9999"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE warptune_version (version_num); INSERT INTO warptune_version VALUES ('9999')", "newer"),
        ("CREATE TABLE jobs (title)", "another program"),
    ],
)
def test_a_refused_file_keeps_every_byte(tmp_path, script, message):
    path = tmp_path / "theirs.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    before = path.read_bytes()
    with pytest.raises(InvalidInput, match=message):
        Database(f"sqlite:///{path}")
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a?mode=memory", "a#b", "100%25 é", os.fsdecode(b"\xe9")])
def test_a_files_name_is_not_read_as_a_uri(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with closing(Database("sqlite:///a.db")) as database:
        database.ping()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / name, tmp_path / name / "a.db"]


def test_a_new_databases_connections_all_hold_its_log(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/a.db")) as database:
        assert database.engine.pool.checkedin() == 0


@pytest.mark.parametrize("emptied", [False, True])
def test_a_log_without_its_file_is_kept_until_that_is_back(tmp_path, emptied):
    file, away, url = tmp_path / "a.db", tmp_path / "away", f"sqlite:///{tmp_path}/a.db"
    with closing(Database(url)) as database:
        with database.write() as connection:
            connection.exec_driver_sql("CREATE TABLE kept AS SELECT 7")
        file.rename(away)
    if emptied:
        file.touch()
    with pytest.raises(InvalidInput, match=r"Put the file back, or delete .*a\.db-wal"):
        Database(url)
    away.replace(file)
    with closing(Database(url)) as database:
        assert database.fetch("SELECT * FROM kept") == [(7,)]


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes\n" * 100)
    with pytest.raises(Unavailable, match=r"notes\.txt.*not a database"):
        Database(f"sqlite:///{path}")
    assert path.read_text() == "my notes\n" * 100


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("results.db", "sqlite:///PATH"),
        ("postgresql://me:secret@127.0.0.1:port/db", "cannot be read"),
        ("mysql://me:secret@127.0.0.1/db", "'mysql' is not a supported"),
        ("sqlite://", "names a file"),
        ("sqlite:///:memory:", "names a file"),
        ("sqlite://results.db", "names a file"),
        ("sqlite:///TMP", "it is a folder"),
        ("sqlite:///TMP/absent/a.db", "does not exist"),
        ("sqlite:///TMP/a\0.db", "null"),
    ],
)
def test_a_bad_url_is_explained(tmp_path, url, message):
    with pytest.raises(InvalidInput, match=message) as caught:
        Database(url.replace("TMP", str(tmp_path)))
    assert "secret" not in str(caught.value)


def test_an_unwritable_folder_is_explained(tmp_path, monkeypatch):
    tmp_path.chmod(0o555)
    if os.geteuid() == 0:  # No mode keeps root out.
        monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    with pytest.raises(InvalidInput, match="is not writable"):
        Database(f"sqlite:///{tmp_path}/a.db")


def test_an_absent_server_is_named_without_its_password(tmp_path):
    with pytest.raises(Unavailable, match="cannot be used") as caught:
        Database(f"postgres://me:secret@/db?host={tmp_path}")
    assert "secret" not in str(caught.value)


def test_no_other_spelling_of_a_password_is_repeated(tmp_path):
    with pytest.raises(Unavailable) as caught:
        Database(f"postgresql://me@/db?host={tmp_path}&password=secret&sslpassword=secret")
    assert "secret" not in str(caught.value)
    for password in ("a@secret", "a@/secret", "a@?secret"):
        with pytest.raises(InvalidInput, match="%40") as caught:
            resolve_url(f"postgresql://me:{password}@localhost/db")
        assert "secret" not in str(caught.value)
    url = resolve_url("postgresql://me@team:a%40b@localhost/db")
    assert (url.username, url.password, url.host) == ("me@team", "a@b", "localhost")


def test_a_missing_driver_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InvalidInput, match=r"warptune\[postgres\]"):
        Database(f"postgresql:///db?host={tmp_path}")


def test_the_default_folder_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "my data"))
    Database(default_url()).close()
    assert (tmp_path / "my data/warptune/warptune.db").is_file()
