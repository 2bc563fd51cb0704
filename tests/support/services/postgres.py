"""A private PostgreSQL, and fresh databases of both kinds."""

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def find_programs():
    on_path = shutil.which("initdb")
    found = [Path(on_path).resolve()] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].parent if found else None


class Postgres:
    """Listens on a unix socket only. PostgreSQL refuses to run as root, so root runs it as `nobody`."""

    def __init__(self, programs):
        self._programs = programs
        self._numbers = itertools.count()
        # Not pytest's folder: a socket's path must be short, and `nobody` must reach it.
        self.folder = Path(tempfile.mkdtemp(prefix="warptune-pg-", dir="/tmp"))
        self._identity = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._run("initdb", "--username=tester", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")

    def start(self):
        options = f"-c listen_addresses= -c unix_socket_directories={self.folder} -c port=5432 -c fsync=off"
        self._run("pg_ctl", "start", "--wait", f"--log={self.folder}/log", "--options", options)

    def stop(self, mode="fast"):
        """The mode `immediate` is a crash: the next start recovers from the log."""
        self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        with pytest.importorskip("psycopg").connect(
            host=str(self.folder), port=5432, user="tester", dbname="postgres", autocommit=True
        ) as db:
            db.execute(f"CREATE DATABASE {name}")
        return f"postgresql://tester@/{name}?host={self.folder}&port=5432"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self.folder / "data", *arguments]
        ended = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self._identity)
        if ended.returncode:
            raise RuntimeError(f"{program} failed: {ended.stdout}{ended.stderr}")


@contextmanager
def running_postgres(programs):
    server = Postgres(programs)
    try:
        server.start()
        try:
            yield server
        finally:
            server.stop()
    finally:
        shutil.rmtree(server.folder)


@pytest.fixture(scope="session")
def postgres():
    if (programs := find_programs()) is None:
        pytest.skip("needs PostgreSQL's server programs, and initdb was not found")
    with running_postgres(programs) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'warptune.db'}"
    return request.getfixturevalue("postgres").new_database()
