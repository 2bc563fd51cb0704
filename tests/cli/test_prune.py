from support.cases.finished_jobs import run_job
from support.services.command import Command

from warptune.db.core.database import Database
from warptune.db.trials import trials_of_task


def test_it_counts_and_then_deletes(tmp_path):
    url = f"sqlite:///{tmp_path}/pruned.db"
    database = Database(url)
    held = run_job(database, 1, 40)
    prune = Command(tmp_path, f"--db={url}")
    assert prune.json("prune", "--older-than=1") == {"deleted": 0, "kept": 0, "recorded_calls": 0, "dry_run": False}
    assert "Would delete 39 of the old jobs' 40" in prune("prune", "--older-than=0", "--keep=0", "--dry-run").stdout
    assert "Deleted 7 of" in prune("prune", "--older-than=0").stdout
    assert len(trials_of_task(database, held.task_id)) == 33
    database.close()
    elsewhere = Command(tmp_path, env={"WARPTUNE_SERVER": "http://127.0.0.1:1"})
    assert "--db" in elsewhere("prune", "--older-than=0", status=2).stderr


def test_a_mistyped_path_is_refused_and_not_made(tmp_path):
    refused = Command(tmp_path, f"--db=sqlite:///{tmp_path}/typo.db")("prune", "--older-than=0", status=2)
    assert "there is no database at" in refused.stderr
    assert not (tmp_path / "typo.db").exists()
