import threading
from contextlib import ExitStack

import pytest
from support.cases.stored import CARD, OTHER_CARD, eventually
from support.services.scripted_pool import TINY, ScriptedPool, scripted

from warptune import InvalidInput, Unavailable
from warptune.service.operations import Operations
from warptune.service.scheduler import loop
from warptune.service.scheduler.modes import scheduling
from warptune.service.scheduler.run import MOST_LOST_WORKERS
from warptune.tuner.task import TaskFailed, WorkerLost


def sizes(*values):
    return [{"n": n} for n in values]


def blocks(trials):
    return [trial.config["block"] for trial in trials]


def test_a_job_runs_and_its_trials_are_stored_as_they_arrive(database_url):
    with scripted(database_url) as (operations, pool):
        options = {"trials": 5, "seed": 3, "only": {"unroll": ["1"]}, "configs": [{"block": 4}]}
        job = operations.tune("tiny", [{"n": 8}, {"n": "8", "flavour": "plain"}], **options)
        assert (job.device, job.problems) == (CARD.name, [{"n": 8, "flavour": "plain"}])
        script = pool.next()
        assert (script.task.trials, script.task.seed, script.task.only) == (5, 3, {"unroll": [1]})
        assert script.task.configs == [{"block": 4, "unroll": 1}]
        script.trial(4)
        [(cursor, first)] = eventually(lambda: operations.trials_after(job.id))
        assert (operations.job(job.id).state, operations.job(job.id).waiting) == ("running", None)
        eventually(lambda: operations.devices()[0].busy == 1)
        script.finish(2)
        job = operations.wait(job.id, 60)
        assert (job.state, blocks(job.results), job.progress[0].best_time_us) == ("succeeded", [2], 2)
        assert blocks([first, *(trial for _, trial in operations.trials_after(job.id, cursor))]) == [4, 2]
        assert job.created_at <= job.started_at <= job.finished_at
        assert operations.cancel(job.id) == job
        assert operations.counts().jobs["succeeded"] == 1


def test_a_short_job_gets_between_a_long_ones_problems(database_url):
    with scripted(database_url) as (operations, pool):
        operations.tune("tiny", sizes(1, 2, 3))
        script = pool.next()
        waits = [operations.tune("tiny", sizes(n)).waiting for n in (10, 20)]
        assert waits == ["1 problem ahead on Test Card", "2 problems ahead on Test Card"]
        order = []
        for _ in range(4):
            script.finish()
            script = pool.next()
            order.append(script.task.problem["n"])
        assert order == [10, 20, 2, 3]


def test_a_sweep_spreads_over_its_own_device_and_no_problem_runs_twice_at_once(database_url):
    with scripted(database_url, [CARD, CARD, CARD, OTHER_CARD]) as (operations, pool):
        with pytest.raises(InvalidInput, match="several are attached: Other Card, Test Card"):
            operations.tune("tiny", sizes(1))
        operations.tune("tiny", sizes(1, 2), device="test_card")
        running = {script.task.problem["n"]: script for script in (pool.next(), pool.next())}
        twin = operations.tune("tiny", sizes(1, 3), device="TEST CARD")
        third = pool.next()
        assert {script.device.name for script in (*running.values(), third)} == {CARD.name}
        third.finish()
        eventually(lambda: operations.job(twin.id).results)
        operations.tune("tiny", sizes(1), device=OTHER_CARD.name)
        assert pool.next().device == OTHER_CARD
        assert [problem.state for problem in operations.job(twin.id).progress] == ["queued", "succeeded"]
        running[1].finish()
        assert pool.next().task.problem["n"] == 1


@pytest.mark.parametrize("error", [TaskFailed("no config passed"), KeyError("no config passed")])
def test_a_failed_problem_fails_the_job_and_keeps_the_other_results(database_url, error):
    with scripted(database_url) as (operations, pool):
        job = operations.tune("tiny", sizes(1, 2))
        pool.next().stop(error)
        pool.next().finish()
        job = operations.wait(job.id, 60)
        assert (job.state, [result.problem["n"] for result in job.results]) == ("failed", [2])
        assert "1 of 2 problems got no result:\nn=1 flavour=plain: " in job.error
        assert "no config passed" in job.error


def test_a_local_submit_and_cancel_need_no_poll(database_url, monkeypatch):
    monkeypatch.setattr(loop, "_POLL_S", 3600)
    with scripted(database_url) as (operations, pool):
        job = operations.tune("tiny", sizes(1, 2))
        script = pool.next()
        assert [problem.state for problem in operations.cancel(job.id).progress] == ["cancelled"] * 2
        eventually(lambda: script.ended)
        operations.tune("tiny", sizes(3))
        assert pool.next().task.problem["n"] == 3


def test_another_process_sees_the_devices_submits_and_cancels(database_url):
    with Operations(database_url, TINY) as other:
        with scripted(database_url) as (_, pool):
            assert [(device.name, device.workers) for device in other.devices()] == [(CARD.name, 1)]
            job = other.tune("tiny", sizes(1))
            script = pool.next()
            assert other.cancel(job.id).state == "cancelled"
            eventually(lambda: script.ended)
        assert other.devices()[0].workers == 0
        job = other.tune("tiny", sizes(1))
        assert "no scheduler is running" in job.waiting
        with scripted(database_url, [OTHER_CARD]) as (operations, _):
            operations.devices()
            assert other.job(job.id).waiting == "no worker for Test Card: attached are Other Card"


def test_a_lost_worker_is_replaced_until_its_problem_makes_no_headway(database_url):
    with scripted(database_url) as (operations, pool):
        job = operations.tune("tiny", sizes(8))
        for loss in range(3 + MOST_LOST_WORKERS):
            script, slot = pool.next(), pool.slots[0]
            assert len(script.task.resumed) == min(loss, 4)
            if loss < 4:
                script.trial(2**loss)
            script.stop(WorkerLost("it was killed"))
        job = operations.wait(job.id, 60)
        assert job.state == "failed"
        assert "lost 3 times, the last time because it was killed" in job.error
        assert pool.slots != [slot]


def test_a_waiting_scheduler_takes_over_and_resumes(database_url):
    with ExitStack() as leader:
        first, first_pool = leader.enter_context(scripted(database_url))
        with scripted(database_url) as (second, second_pool):
            job = second.tune("tiny", sizes(8))
            first_pool.next().trial(4)
            eventually(lambda: list(first.trials(job.id)))
            assert not second.scheduler.leading
            leader.close()
            script = second_pool.next()
            assert blocks(script.task.resumed) == [4]
            script.finish(2)
            assert second.wait(job.id, 60).state == "succeeded"
            assert blocks(second.trials(job.id)) == [4, 2]


def test_a_command_runs_only_its_own_jobs(database_url):
    with scripted(database_url, [OTHER_CARD]) as (operations, _):
        operations.devices()
    with scripted(database_url, own_jobs_only=True) as (command, pool), Operations(database_url, TINY) as other:
        foreign = other.tune("tiny", sizes(1))
        own = command.tune("tiny", sizes(2))
        assert "only its own" not in (own.waiting or "")
        pool.next().finish()
        assert command.wait(own.id, 60).state == "succeeded"
        assert "runs only its own jobs" in other.job(foreign.id).waiting
        with pytest.raises(InvalidInput, match="Other Card is not attached"):
            command.tune("tiny", sizes(1), device=OTHER_CARD.name)


def test_a_command_that_takes_over_fails_a_job_that_it_cannot_run(database_url):
    with ExitStack() as leader:
        leader.enter_context(scripted(database_url, [OTHER_CARD], own_jobs_only=True))
        with scripted(database_url, own_jobs_only=True) as (command, _):
            job = command.tune("tiny", sizes(1))
            leader.close()
            assert "this machine has only Test Card" in command.wait(job.id, 60).error


def test_a_kernel_that_the_scheduler_lacks_fails_the_job(database_url):
    with scripted(database_url, kernels=()), Operations(database_url, TINY) as other:
        job = other.wait(other.tune("tiny", sizes(1)).id, 60)
        assert job.state == "failed"
        assert "has not loaded the kernel" in job.error


def test_a_submit_waits_for_starting_workers(database_url):
    pool = ScriptedPool([CARD])
    pool.starting = True
    with scheduling(database_url, TINY, lambda on_change: pool) as operations:
        operations.catalog.load()
        threading.Timer(0.3, setattr, (pool, "starting", False)).start()
        assert operations.tune("tiny", sizes(1)).device == CARD.name


def test_a_submit_says_why_no_worker_started(database_url):
    pool = ScriptedPool([])
    pool.fault = "the driver is too old"
    with scheduling(database_url, TINY, lambda on_change: pool) as operations:  # noqa: SIM117
        with pytest.raises(Unavailable, match="no device is attached: the driver is too old"):
            operations.tune("tiny", sizes(1))


def test_a_job_outlives_a_restart_of_postgres(postgres, caplog):
    with scripted(postgres.new_database()) as (operations, pool):
        job = operations.tune("tiny", sizes(8))
        pool.next().trial(4)
        eventually(lambda: list(operations.trials(job.id)))
        postgres.stop()
        try:
            eventually(lambda: "the scheduler will try again" in caplog.text)
            with pytest.raises(Unavailable):
                operations.job(job.id)
        finally:
            postgres.start()
        script = pool.next()
        assert blocks(script.task.resumed) == [4]
        script.finish(2)
        assert operations.wait(job.id, 60).state == "succeeded"


def test_a_trial_waits_out_a_fault_of_the_database(database_url, caplog):
    with scripted(database_url) as (operations, pool):
        job = operations.tune("tiny", sizes(8))
        script = pool.next()
        with operations.database.write() as connection:
            connection.exec_driver_sql("ALTER TABLE tallies RENAME TO hidden")
        script.trial(4)
        eventually(lambda: "waits for the database" in caplog.text)
        with Operations(database_url) as other:
            eventually(lambda: all("tallies" in (each.job(job.id).waiting or "") for each in (operations, other)))
        with operations.database.write() as connection:
            connection.exec_driver_sql("ALTER TABLE hidden RENAME TO tallies")
        eventually(lambda: operations.job(job.id).waiting is None)
        script.finish(2)
        assert operations.wait(job.id, 60).state == "succeeded"
        assert blocks(operations.trials(job.id)) == [4, 2]


def test_a_job_that_cannot_be_started_for_a_failing_write_says_so(tmp_path):
    with scripted(f"sqlite:///{tmp_path}/a.db") as (operations, pool):
        with operations.database.write() as connection:
            connection.exec_driver_sql("CREATE TRIGGER faulty BEFORE UPDATE ON tasks BEGIN DELETE FROM gone; END")
        job = operations.tune("tiny", sizes(8))
        eventually(lambda: "no such table" in operations.job(job.id).waiting)
        with operations.database.write() as connection:
            connection.exec_driver_sql("DROP TRIGGER faulty")
        pool.next().finish()
        assert operations.wait(job.id, 60).state == "succeeded"


def test_trials_that_arrive_together_are_stored_once_and_a_bad_one_fails_only_its_problem(database_url):
    with scripted(database_url, [CARD] * 4) as (operations, pool):
        jobs = [operations.tune("tiny", sizes(n)) for n in (8, 16, 24, 32)]
        scripts = sorted((pool.next() for _ in jobs), key=lambda script: script.task.problem["n"])
        operations.cancel(jobs[3].id)
        for block in [*range(100, 200), 100]:
            for place, script in enumerate(scripts):
                script.trial(1e301 if (place, block) == (2, 190) else block)
        for script in scripts:
            script.finish()
        jobs = [operations.wait(job.id, 60) for job in jobs]
        assert [job.state for job in jobs] == ["succeeded", "succeeded", "failed", "cancelled"]
        assert [blocks(operations.trials(job.id)) for job in jobs[:2]] == [[*range(100, 200), 1]] * 2
        assert [job.progress[0].trials for job in (*jobs[:2], jobs[3])] == [101, 101, 0]
