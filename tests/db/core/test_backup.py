"""The commands of docs/operations.md, as they are written there."""

import os
import shutil
import subprocess

import pytest
from sqlalchemy import select
from support.cases.finished_jobs import run_job
from support.cases.manual import code_blocks
from support.services.postgres import find_programs

from warptune.db.core.database import Database
from warptune.db.core.tables import metadata


def contents(database):
    with database.read() as connection:
        return {name: sorted(map(repr, connection.execute(select(table)))) for name, table in metadata.tables.items()}


def test_a_backup_of_a_database_in_use_is_restored_whole(database, database_url, request, tmp_path):
    if database.is_sqlite:
        if not shutil.which("sqlite3"):
            pytest.skip("needs sqlite3 on PATH")
        restored_url, names = database_url, {"FILE": database.url.database}
    else:
        restored_url = request.getfixturevalue("postgres").new_database()
        names = {"WARPTUNE_DB": database_url, "NEW_DB": restored_url, "PATH": f"{find_programs()}:{os.environ['PATH']}"}
    back_up, restore = code_blocks("operations.md", "SQLite" if database.is_sqlite else "PostgreSQL")

    def run(command):
        return subprocess.run(["sh", "-ec", command], cwd=tmp_path, env=os.environ | names).returncode

    run_job(database, 1, 12)
    unfinished = run_job(database, 2, 3, winner=None)
    saved = contents(database)
    assert run(restore) != 0
    with database.write() as connection:
        connection.execute(metadata.tables["trials"].delete())
        assert run(back_up) == 0
        connection.rollback()
    run_job(database, 3, 3)
    database.close()

    assert run(restore) == 0
    restored = Database(restored_url)
    assert contents(restored) == saved
    assert run_job(restored, 4, 3).job_id == unfinished.job_id + 1
    restored.close()
