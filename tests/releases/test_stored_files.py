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


def exported(release, key):
    records = map(json.loads, (release / "export.jsonl").read_text().splitlines())
    return [record for record in records if key in record]


def check_wrong_configs(found, release):
    saved = [record["wrong_config"] for record in exported(release, "wrong_config")]
    assert [each.model_dump(mode="json") for each in found] == saved


def check_lookups(url, release):
    """Today's kernel may have another fingerprint, and more parameters."""
    with Operations(url) as stored:
        check_wrong_configs(stored.wrong_configs(), release)
        for record in exported(release, "config"):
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
    answers, wrong, choices = read_snapshot(release / "snapshot.json")
    assert [choice.ours for choice in choices] == ([] if release.name == "0.1.0" else [True])
    check_wrong_configs(wrong, release)
    assert [answer.config for answer in answers] == [each["config"] for each in saved]


def test_its_export_lists_the_problems_of_its_results(release, tmp_path):
    run = Command(tmp_path, f"--db=sqlite:///{tmp_path}/a.db")
    job = run.json("bench", "matmul", "--problems", release / "export.jsonl")
    assert [each["problem"]["m"] for each in job["progress"]] == [
        record["problem"]["m"] for record in exported(release, "config")
    ]
