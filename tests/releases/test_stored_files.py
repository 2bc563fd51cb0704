"""What each release stored still opens whole. Its folder holds a database of one job, its export, and a snapshot."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.services.command import Command

from warptune.runtime.lookup.snapshot_file import read_snapshot
from warptune.service.operations import Operations

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/database.sql"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def exported(release):
    return [json.loads(line) for line in (release / "export.jsonl").read_text().splitlines()]


def check_lookups(url, release):
    """Today's kernel may have another fingerprint, and more parameters."""
    with Operations(url) as stored:
        for record in exported(release):
            answer = stored.best(record["kernel"], record["problem"], device=record["device"])
            assert answer.match in ("exact", "stale")
            assert record["config"].items() <= answer.config.items()
            assert answer.result.time_us == record["time_us"]


def test_its_database_opens(release, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.executescript((release / "database.sql").read_text())
        [(trials,)] = connection.execute("SELECT count(*) FROM trials")
    check_lookups(url := f"sqlite:///{tmp_path}/a.db", release)
    with Operations(url) as stored:
        assert stored.job(1).state == "succeeded"
        assert len(list(stored.trials(1))) == trials > 0


def test_its_export_is_imported(release, tmp_path):
    url = f"sqlite:///{tmp_path}/a.db"
    assert Command(tmp_path, f"--db={url}").json("import", release / "export.jsonl")["imported"] > 0
    check_lookups(url, release)


def test_its_snapshot_is_read(release):
    saved = json.loads((release / "snapshot.json").read_text())["answers"]
    answers = read_snapshot(release / "snapshot.json").answers
    assert [answer.config for answer in answers] == [each["config"] for each in saved]
