"""What the scheduler may expect of any pool. Both are real, and their workers run kernels in the interpreter."""

import json
import math
import os
import threading
from contextlib import closing, contextmanager
from functools import partial
from unittest import mock

import joblib
import psutil
import pytest
from support.cases.recordings import sample_call, task_of, with_grid
from support.services.ray_cluster import Cluster, is_worker
from support.services.server import SUPPORT, still_alive, wait_until

from warptune import Result, Trial
from warptune.service.pools.local import LocalPool
from warptune.tuner.task import Task, TaskFailed, WorkerLost

PACED = [str(SUPPORT / "kernels/paced.py")]
QUICK = Task(kernel="paced", problem={"n": 64}, trials=3)
SLOW = Task(kernel="paced", problem={"n": 64, "pause_ms": 500}, trials=40)
SECRETS = {
    "WARPTUNE_TOKEN": "write-hush",
    "warptune_read_token": "read-hush",
    "WARPTUNE_CODE_TOKEN": "code-hush",
    "WARPTUNE_DB": "hush.db",
    "PGPASSWORD": "hush",
    "DATABASE_URL": "postgresql://me:hush@127.0.0.1/tuning",
    "COPY_OF_A_TOKEN": "Bearer write-hush",
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as running, running.joined():
        running.add_node("one", env=SECRETS)
        yield running


def ray_pool(kernels):
    from warptune.service.pools.ray import pool as ray_pool  # It imports Ray, which `cluster` must do first.

    return ray_pool.ray_pool(kernels)


@pytest.fixture(scope="module", params=["local", "ray"])
def factory_for(request):
    if request.param == "local":
        return lambda kernels: partial(LocalPool, kernels)
    request.getfixturevalue("cluster")
    return ray_pool


class Watched:
    """Reads the status only when the pool says that it has changed."""

    def __init__(self, factory):
        self._others = set(psutil.Process().children(recursive=True))
        self._changed = threading.Event()
        self.pool = factory(self._changed.set)

    def until(self, condition):
        while not condition(status := self.pool.status()):
            assert self._changed.wait(200), status
            self._changed.clear()
        return status

    def slot(self):
        [slot] = self.until(lambda status: status.slots).slots
        return slot

    def processes(self):
        return list(filter(is_worker, set(psutil.Process().children(recursive=True)) - self._others))

    def kill_worker(self):
        processes = self.processes()
        next(process for process in processes if process.parent() not in processes).kill()


@contextmanager
def watched(factory):
    subject = Watched(factory)
    with closing(subject.pool):
        yield subject


def kinds(events):
    return [type(event) for event in events]


class TestARunningPool:
    @pytest.fixture(scope="class")
    @staticmethod
    def subject(factory_for):
        with mock.patch.dict(os.environ, SECRETS), watched(factory_for(PACED)) as subject:
            assert subject.pool.status().starting
            yield subject

    def test_a_task_gives_trials_and_then_a_result(self, subject):
        slot = subject.slot()
        *trials, result = events = list(slot.runner.run(QUICK))
        assert kinds(events) == [Trial, Trial, Trial, Result]
        assert result.config in [trial.config for trial in trials]
        assert result.provenance.device == slot.device
        status = subject.pool.status()
        assert (slot.device.name, status.starting, status.fault) == ("cpu-interpreter", False, None)

    def test_resumed_trials_are_not_repeated(self, subject):
        runner = subject.slot().runner
        *earlier, _ = runner.run(QUICK)
        new, _ = runner.run(QUICK.model_copy(update={"trials": 4, "resumed": earlier}))
        assert new.config not in [trial.config for trial in earlier]

    def test_recorded_code_runs_in_children_that_get_no_secrets_and_end_with_the_task(self, subject, tmp_path):
        seen = "[os.getpid(), os.getppid(), [*os.environ], *(open(f'/proc/self/{f}').read() for f in FILES)]"
        report = f"print(json.dumps({seen}), file=open({str(tmp_path / 'seen')!r}, 'a'), flush=True)"
        archive = with_grid(sample_call(), f"import json, os; FILES = 'environ', 'cmdline'; {report}")
        *trials, result = subject.slot().runner.run(task_of(archive))
        assert [trial.status for trial in trials] == ["ok", "ok", "ok", "crashed", "wrong"]
        assert result.config["FAULT"] == ""
        text = (tmp_path / "seen").read_text()
        [worker] = subject.processes()
        assert {(psutil.pid_exists(pid), parent) for pid, parent, *_ in map(json.loads, text.splitlines())} == {
            (False, worker.pid)
        }
        assert "OMP_NUM_THREADS=1" in text
        assert [word for word in ("hush", "RAY_", *SECRETS) if word in text] == []

    def test_a_failed_task_spares_the_worker(self, subject):
        slot = subject.slot()
        with pytest.raises(TaskFailed, match="absent"):
            list(slot.runner.run(Task(kernel="absent", problem={})))
        assert kinds(slot.runner.run(QUICK))[-1] is Result

    def test_a_cancel_ends_its_task_and_never_the_next(self, subject):
        runner = subject.slot().runner
        events = runner.run(SLOW)
        next(events)
        runner.cancel()
        assert Result not in kinds(events)
        for _ in range(5):
            runner.cancel()
            assert kinds(runner.run(QUICK)) == [Trial, Trial, Trial, Result]

    def test_a_task_left_unread_does_not_leak_into_the_next(self, subject):
        runner = subject.slot().runner
        with closing(runner.run(SLOW)) as events:
            next(events)
        assert [event.problem["pause_ms"] for event in runner.run(QUICK)] == [0] * 4

    def test_a_lost_worker_says_so_and_is_replaced(self, subject):
        slot = subject.slot()
        events = slot.runner.run(SLOW)
        next(events)
        subject.kill_worker()
        with pytest.raises(WorkerLost, match="killed by signal 9"):
            list(events)
        subject.pool.replace(slot)
        assert slot not in subject.pool.status().slots
        assert kinds(subject.slot().runner.run(QUICK))[-1] is Result

    def test_an_idle_worker_that_died_is_replaced_unasked(self, subject):
        slot = subject.slot()
        subject.kill_worker()
        wait_until(lambda: slot not in subject.pool.status().slots, "the slot to go")
        assert subject.slot() is not slot

    def test_closing_ends_a_run_and_leaves_no_process(self, subject):
        events = subject.slot().runner.run(SLOW)
        next(events)
        processes = subject.processes()
        subject.pool.close()
        with pytest.raises(WorkerLost):
            list(events)
        assert processes
        wait_until(lambda: not still_alive(processes), "the workers to end")


def test_a_worker_that_cannot_start_gives_its_reason(factory_for, tmp_path):
    kernel = tmp_path / "licensed.py"
    kernel.write_text(
        "import os, runpy\n"
        f"assert os.getpid() == {psutil.Process().pid}, 'no licence file'\n"
        f"Paced = runpy.run_path({PACED[0]!r})['Paced']\n"
    )
    with watched(factory_for([str(kernel)])) as subject:
        status = subject.until(lambda status: "no licence file" in (status.fault or ""))
    assert (status.slots, status.starting) == ([], False)
    assert f"from {kernel}:" in status.fault


def test_closing_a_pool_that_is_starting_leaves_no_process(factory_for):
    with watched(factory_for([])) as subject:
        processes = wait_until(subject.processes, "a worker")
    assert subject.pool.status().slots == []
    wait_until(lambda: not still_alive(processes), "the worker to end")


def test_on_ray_each_gpu_gets_a_worker_once_it_is_free(cluster, monkeypatch):
    from ray import get, util

    def hold_a_gpu():
        get((group := util.placement_group([{"GPU": 1}])).ready())
        return group

    monkeypatch.setattr("warptune.service.pools.ray.worker._PLACEMENT_S", 0.5)
    of_one = hold_a_gpu()
    cluster.add_node("pair", gpus=2)
    of_pair = hold_a_gpu()
    with watched(ray_pool([])) as subject:
        assert subject.slot().node.name == "pair"
        assert "another Ray job may hold it" in subject.pool.status().fault
        util.remove_placement_group(of_pair)
        [device] = subject.until(lambda status: len(status.slots) == 2).attached(())
        assert [(node.name, node.workers) for node in device.nodes] == [("pair", 2)]
        settings = [worker.environ() for worker in cluster.workers()]
        assert len({each["CUDA_VISIBLE_DEVICES"] for each in settings}) == 2
        assert [int(each["LOKY_MAX_CPU_COUNT"]) for each in settings] == [math.ceil(joblib.cpu_count() / 2)] * 2
        cluster.kill_node("pair")
        cluster.kill_node("one")
        assert not subject.until(lambda status: status.fault == "no node of the Ray cluster has a GPU").slots
    util.remove_placement_group(of_one)
    cluster.add_node("one")
