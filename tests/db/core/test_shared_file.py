"""A database in a folder that several hosts mount. The table of mounts is made up; the files and locks are real."""

import socket
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from support.cases.samples import foreign_result
from support.cases.stored import python_process

from warptune import InvalidInput, Unavailable
from warptune.db.core import mounts, sqlite
from warptune.db.core.database import Database
from warptune.db.core.mounts import Mount, mount_of
from warptune.service.operations import Operations

# It stores results, and keeps the database open until it is killed.
PUBLISHER = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from support.cases.samples import foreign_result
from warptune.db.core import mounts
from warptune.db.core.database import Database
from warptune.db.problems import KeyedProblem
from warptune.db.results import publish_results
mounts.MOUNTS = pathlib.Path(sys.argv[2])
print(flush=True)
input()
database = Database()
for size in map(int, sys.argv[3:]):
    problem = KeyedProblem("triton:model.scale", {"size": size}, str(size), str(size), {})
    publish_results(database, [(problem, foreign_result(size=size))], lambda result: 0)
print("stored", flush=True)
input()
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    mount(tmp_path / "home", "ext4")
    return tmp_path / "home"


def mount(home, kind, options="rw"):
    mounts.MOUNTS.write_text(f"/dev/sda1 / ext4 rw 0 0\nfiles:/home {home} {kind} {options} 0 0\n")


def publish_together(stack, *sizes_of_each):
    tests = Path(__file__).parents[2]
    started = [stack.enter_context(python_process(PUBLISHER, tests, mounts.MOUNTS, *each)) for each in sizes_of_each]
    for process in started:
        process.stdout.readline()
    for process in started:
        print(file=process.stdin, flush=True)
    assert [process.stdout.readline() for process in started] == ["stored\n"] * len(started)


def leave_a_result_in_the_log(home):
    with ExitStack() as stack:
        publish_together(stack, [1])
    assert (home / "warptune/warptune.db-wal").stat().st_size > 0


def stored():
    with Operations() as operations:
        [(mode,)] = operations.database.fetch("PRAGMA journal_mode")
        assert operations.database.fetch("PRAGMA integrity_check") == [("ok",)]
        return mode, sorted(result.problem["size"] for result in operations.results())


def test_the_deepest_and_latest_mount_decides(home):
    mounts.MOUNTS.write_text(
        "/dev/sda1 / xfs rw 0 0\n"
        "auto /my\\040home autofs rw 0 0\n"
        "files:/home /my\\040home nfs rw,nolock 0 0\n"
        "tmpfs /my\\040home/fast tmpfs rw 0 0\n"
        "files:/a /a nfs4 rw,local_lock=none 0 0\n"
        "weka /b wekafs rw 0 0\n"
    )
    assert mount_of(Path("/my home/a.db")) == Mount(is_shared=True, has_local_locks=True)
    assert mount_of(Path("/a/a.db")) == mount_of(Path("/b/a.db")) == Mount(is_shared=True)
    assert mount_of(Path("/my home/fast/a.db")) == mount_of(Path("/ab/a.db")) == Mount(is_shared=False)


def test_hosts_that_start_together_keep_what_the_log_held_and_share_no_memory(home):
    leave_a_result_in_the_log(home)
    mount(home, "nfs4")
    index = home / "warptune/warptune.db-shm"
    index.write_bytes(b"as another host's cache may have it")
    with ExitStack() as stack:
        publish_together(stack, range(2, 12), range(12, 22), range(22, 32))
        assert not (home / "warptune/warptune.db-wal").exists()
        assert index.read_bytes() == b"as another host's cache may have it"
    assert stored() == ("delete", list(range(1, 32)))


def test_the_host_that_exports_the_folder_follows_the_others(home, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_S", 0.2)
    with ExitStack() as stack:
        publish_together(stack, [1])
        mount(home, "nfs4")
        with pytest.raises(Unavailable, match=r"shared between hosts.*Restart"):
            Database()
    mount(home, "ext4")
    assert stored() == ("delete", [1])


def test_without_shared_locks_each_host_starts_from_a_copy(home, monkeypatch):
    leave_a_result_in_the_log(home)
    earlier = {file: file.read_bytes() for file in (home / "warptune").iterdir()}
    mount(home, "nfs", "rw,nolock,local_lock=all")
    for host, size in (("node-a", 2), ("node-b", 3)):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        with Operations() as operations:
            operations.publish(foreign_result(size=size))
        assert stored() == ("delete", [1, size])
    assert {file: file.read_bytes() for file in earlier} == earlier


def test_another_programs_file_keeps_its_journal_mode(home):
    mount(home, "nfs4")
    home.mkdir()
    with closing(sqlite3.connect(home / "theirs.db")) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE jobs (title)")
    before = (home / "theirs.db").read_bytes()
    with pytest.raises(InvalidInput, match="another program"):
        Database(f"sqlite:///{home}/theirs.db")
    assert (home / "theirs.db").read_bytes() == before
