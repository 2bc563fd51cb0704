"""The scheduler on the local pool's real worker processes."""

from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from sqlalchemy import select
from support.cases.stored import CARD, eventually, python_process
from support.services.server import still_alive

from warptune.db.core.tables import tasks
from warptune.service.operations import Operations
from warptune.service.pools.local import LocalPool
from warptune.service.scheduler.modes import serving, standalone
from warptune.tuner.process.worker import Worker
from warptune.tuner.task import WorkerInfo

PACED = [str(Path(__file__).parents[2] / "support/kernels/paced.py")]
SLOW = [{"n": 64, "pause_ms": 30}]
COMMAND = """
import sys
from warptune.service.scheduler.modes import standalone
with standalone(sys.argv[1], sys.argv[2:]) as operations:
    print(operations.scheduler.leading, "torch" in sys.modules, flush=True)
    operations.wait(operations.tune("paced", [{"n": 32, "pause_ms": 200}], trials=40).id)
"""


@pytest.fixture
def new_children():
    before = set(psutil.Process().children(recursive=True))
    return lambda: still_alive(set(psutil.Process().children(recursive=True)) - before)


def test_a_killed_worker_is_replaced_and_its_task_resumed(tmp_path, new_children):
    with serving(f"sqlite:///{tmp_path}/a.db", PACED) as operations:
        job = operations.tune("paced", SLOW, trials=20)
        assert job.device == "cpu-interpreter"
        before = eventually(lambda: list(operations.trials(job.id)))
        for child in new_children():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        assert operations.job_state(job.id) == "running"
        job = operations.wait(job.id, 200)
        trials = list(operations.trials(job.id))
        assert (job.state, len(trials), trials[: len(before)]) == ("succeeded", 20, before)
        assert operations.best("paced", SLOW[0]).result == job.results[0]
    eventually(lambda: not new_children())


def test_an_idle_worker_that_died_is_replaced_and_counts_against_no_task(tmp_path, new_children):
    with serving(f"sqlite:///{tmp_path}/a.db", PACED) as operations:
        eventually(operations.devices)
        for child in new_children():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        eventually(lambda: not operations.devices(wait=False)[0].workers, timeout=30)
        assert operations.wait(operations.tune("paced", [{"n": 64}], trials=2).id, 200).state == "succeeded"
        with operations.database.read() as connection:
            assert connection.execute(select(tasks.c.attempt, tasks.c.lost_workers)).all() == [(1, 0)]


def test_a_following_command_takes_over_from_a_killed_one(database_url):
    with python_process(COMMAND, database_url, *PACED) as holder:
        assert holder.stdout.readline() == "True False\n"
        with standalone(database_url, PACED) as operations:
            [theirs] = eventually(lambda: list(operations.jobs(state="running")))
            ours = operations.tune("paced", [{"n": 64}], trials=3)
            assert "runs only its own jobs" in ours.waiting
            orphans = psutil.Process(holder.pid).children(recursive=True)
            holder.kill()
            assert operations.wait(ours.id, 200).state == "succeeded"
            assert [problem.state for problem in operations.job(theirs.id).progress] == ["queued"]
            assert orphans
            assert not still_alive(orphans)
    with Operations(database_url) as reader:
        assert "no scheduler is running" in reader.job(theirs.id).waiting


def test_each_gpu_that_the_first_worker_counts_gets_a_worker(monkeypatch):
    def start(worker, kernels, gpu):
        worker.gpu = gpu

    closed = []
    monkeypatch.setattr(Worker, "__init__", start)
    monkeypatch.setattr(Worker, "ready", lambda _: WorkerInfo(device=CARD, gpu_count=3, triton="3.6.0"))
    monkeypatch.setattr(Worker, "has_died", False)
    monkeypatch.setattr(Worker, "close", lambda worker: closed.append(worker.gpu))
    pool = LocalPool([], lambda: None)
    eventually(lambda: not pool.status().starting)
    assert [slot.runner.gpu for slot in pool.status().slots] == [0, 1, 2]
    pool.close()
    assert sorted(closed) == [0, 1, 2]
