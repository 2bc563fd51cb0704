from datetime import timedelta

from support.cases.finished_jobs import keyed, run_job
from support.cases.stored import CARD

from warptune.db import pruning
from warptune.db.core.columns import now
from warptune.db.jobs import cancel_job, read_job
from warptune.db.pruning import prune_trials
from warptune.db.reports.counts import count
from warptune.db.results import winners_of
from warptune.db.scheduling.history import latest_trials, read_pasts
from warptune.db.trials import trials_of_task
from warptune.records import device_key


def blocks(database, held):
    return [trial.config["block"] for trial in trials_of_task(database, held.task_id)]


def test_old_jobs_keep_their_results_trial_and_a_sample_and_others_keep_all(database, monkeypatch):
    monkeypatch.setattr(pruning, "_TASKS_AT_ONCE", 1)
    monkeypatch.setattr(pruning, "_TRIALS_AT_ONCE", 5)
    running, cancelled = (run_job(database, n, 20, winner=None) for n in (1, 2))
    cancel_job(database, cancelled.job_id)
    old = run_job(database, 3, 20, winner=7)
    cutoff = now()
    recent = run_job(database, 4, 20)

    def all_but_trials():
        jobs = [read_job(database, held.job_id) for held in (running, cancelled, old, recent)]
        return jobs, count(database), winners_of(database, keyed(3), device_key(CARD.name))

    before = all_but_trials()
    assert prune_trials(database, cutoff - timedelta(hours=1), 6) == (0, 0)
    assert prune_trials(database, cutoff, 6, dry_run=True) == (27, 13)
    assert prune_trials(database, cutoff, 6) == (27, 13)
    assert prune_trials(database, cutoff, 6) == (0, 13)
    assert all_but_trials() == before
    assert blocks(database, running) == blocks(database, recent) == list(range(1, 21))
    assert len(blocks(database, cancelled)) == 6

    past = read_pasts(database, [old.problem_id], other_than_task=0)[old.problem_id, old.device]
    history = latest_trials(database, past.tasks)
    passed = sorted(trial["config"]["block"] for trial in history if trial["status"] == "ok")
    assert (len(history), passed[:3]) == (7, [1, 2, 3])
    assert 7 in passed
    assert passed[-1] > 10
    assert len(passed) < len(history)


def test_a_sample_goes_after_eight_later_jobs_unless_its_result_still_wins(database):
    still_winning = run_job(database, 1, 3, fingerprint="older code")
    superseded, *later = (run_job(database, 1, 3, winner=2, day=day) for day in range(9))
    assert prune_trials(database, now(), 32) == (2, 28)
    assert blocks(database, superseded) == [2]
    assert [blocks(database, held) for held in (still_winning, *later)] == [[1, 2, 3]] * 9
