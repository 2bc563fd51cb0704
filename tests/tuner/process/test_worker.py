"""Whole tasks on a real worker."""

import shlex
import signal
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest
from support.kernels.hostile import STATUSES
from support.services.server import still_alive, wait_until

from warptune.tuner.pipeline import PATIENCE
from warptune.tuner.process.worker import Worker
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task, TaskFailed, WorkerLost

SMALL = {"n": 300}


def finished(worker, kernel, problem=SMALL, **options):
    *trials, result = worker.run(Task(kernel=kernel, problem=problem, **options))
    return trials, result


def failed(worker, kernel, message, problem=SMALL, **options):
    trials = []
    with pytest.raises(TaskFailed, match=message):
        trials.extend(worker.run(Task(kernel=kernel, problem=problem, **options)))
    return trials


def test_a_users_kernel_is_tuned_until_its_space_is_spent(interpreter):
    trials, result = finished(interpreter, "double", trials=100)
    assert len({tuple(trial.config.values()) for trial in trials}) == len(trials) == 9
    assert {trial.status for trial in trials} == {"ok"}
    assert (result.device, result.source, result.eligible) == ("cpu-interpreter", "tuned", True)
    assert {trial.fingerprint for trial in trials} == {result.provenance.fingerprint}
    assert "correctness only" in result.provenance.timing


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_the_in_place_example_passes_its_trials_and_its_race(interpreter, dtype):
    trials, result = finished(interpreter, "add_rmsnorm", {"rows": 5, "width": 200, "dtype": dtype}, trials=3)
    assert [trial.status for trial in trials] == ["ok"] * 3
    assert (result.notes, result.flops) == ([], 5000)


def test_each_hostile_config_gets_its_status_and_none_wins(interpreter, sources):
    trials, result = finished(interpreter, "hostile", trials=100, trial_timeout_s=3, seed=7)
    tried = {trial.config["behaviour"]: trial for trial in trials}
    assert {name: trial.status for name, trial in tried.items()} == STATUSES
    assert {name for name, trial in tried.items() if trial.time_us} == {"good", "good_too"}
    assert result.config["behaviour"] in ("good", "good_too")
    assert "signal 6" in tried["abort"].detail
    assert "hostile.py, line" in tried["raise"].detail
    assert "150 of 300 elements" in tried["write_half"].detail
    assert shlex.split(tried["nan"].command) == [
        *("warptune", "launch", "hostile", "n=300", "--config", '{"behaviour":"nan"}'),
        *("--seed", "7", "--kernels", sources[0]),
    ]


def test_there_is_no_result_if_no_config_passes(interpreter):
    failed(interpreter, "hostile", r"no config passed \(1 wrong\)", only={"behaviour": ["nan"]})


def test_a_fault_in_the_reference_fails_the_task_and_blames_no_config(interpreter):
    assert failed(interpreter, "bad_reference", r"bad_reference.reference failed.*samples.py, line") == []


def test_a_finalist_that_fails_when_run_again_leaves_the_race(interpreter):
    trials, result = finished(interpreter, "tiring")
    assert [trial.status for trial in trials] == ["ok", "ok", "wrong"]
    assert result.config == {"way": "steady"}
    assert '{"way":"tiring"} left the race (wrong)' in result.notes[0]


def test_a_config_that_is_wrong_now_and_then_does_not_win_and_is_reported(interpreter):
    trials, result = finished(interpreter, "racy")
    assert result.config == {"way": "steady"}
    assert (trials[-1].config, trials[-1].status) == ({"way": "racy"}, "wrong")
    assert "launches on the same inputs" in trials[-1].detail


def test_inputs_of_zeros_fail_the_task_before_any_trial(interpreter):
    assert failed(interpreter, "blank", "cannot tell a wrong config from a right one") == []


def test_a_first_launchs_cost_is_not_timed(interpreter):
    (trial,), _ = finished(interpreter, "cold_start", trials=1)
    assert trial.time_us < 1e6


def test_a_time_budget_ends_the_search_but_gives_a_result(interpreter):
    trials, result = finished(interpreter, "paced", seconds=1e-3)
    assert [trial.config for trial in trials] == [result.config]


def test_a_time_budget_also_ends_a_search_in_which_nothing_passes(interpreter):
    assert len(failed(interpreter, "hopeless", "no config passed", seconds=1e-3)) == PATIENCE


def test_a_resumed_task_repeats_nothing_and_keeps_its_budget(interpreter):
    before, _ = finished(interpreter, "paced", trials=4)
    after, _ = finished(interpreter, "paced", trials=7, resumed=before)
    assert len(after) == 3
    assert not any(new.config == old.config for new in after for old in before)
    assert after[0].elapsed_s > before[-1].elapsed_s
    nothing, result = finished(interpreter, "paced", trials=4, resumed=before)
    assert nothing == []
    assert result.config in [trial.config for trial in before]


def test_an_illegal_incumbent_is_neither_tried_nor_served(interpreter):
    illegal = {"block": 8, "unroll": 1}
    trials, result = finished(interpreter, "tiny", {"n": 4}, incumbent=illegal, incumbent_match="exact")
    assert illegal not in [each.config for each in (*trials, result, *result.runners_up)]


def test_a_bench_times_the_stored_answer_and_cannot_become_the_winner(interpreter):
    stored = {"block": 1024, "num_warps": 8}
    (trial,), result = finished(interpreter, "double", mode="bench", incumbent=stored, incumbent_match="nearest")
    assert trial.config == result.config == stored
    assert (result.source, result.eligible, result.match) == ("bench", False, "nearest")


def test_verifying_keeps_the_process_that_holds_the_device(interpreter):
    def verify(*behaviours):
        task = Task(kernel="hostile", problem=SMALL, mode="bench", configs=[{"behaviour": b} for b in behaviours])
        return [trial.status for trial in verified(interpreter, task)]

    assert verify("nan") == ["wrong"]
    assert verify("good") == ["ok"]
    before = psutil.Process(interpreter._process.pid).children()
    assert [verify("good"), verify("good")] == [["ok"], ["ok"]]
    assert psutil.Process(interpreter._process.pid).children() == before != []


def test_cancel_stops_a_hung_candidate_and_a_late_cancel_is_harmless(interpreter):
    configs = [{"behaviour": "good"}, {"behaviour": "hang"}]
    events = interpreter.run(Task(kernel="hostile", problem=SMALL, configs=configs, trial_timeout_s=3600))
    assert next(events).status == "ok"
    threading.Timer(0.2, interpreter.cancel).start()
    assert list(events) == []
    interpreter.cancel()
    assert len(finished(interpreter, "double", trials=2)[0]) == 2


def test_closing_the_events_early_cancels_the_task(interpreter):
    with closing(interpreter.run(Task(kernel="paced", problem={"n": 8, "pause_ms": 50}, trials=40))) as events:
        next(events)
    assert finished(interpreter, "double", trials=1)[1].kernel == "double"


def test_a_worker_that_cannot_start_says_why():
    with closing(Worker(["missing.py"])) as worker, pytest.raises(WorkerLost, match=r"missing.py: there is no such"):
        worker.ready()


OWNER = """
import sys
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task
from warptune.tuner.process.worker import Worker
configs = [{"behaviour": "good"}, {"behaviour": "hang"}]
for trial in Worker(sys.argv[1:]).run(Task(kernel="hostile", problem={"n": 8}, configs=configs)):
    print(trial.status, flush=True)
"""


def test_no_child_outlives_an_owner_that_is_killed(sources):
    with subprocess.Popen([sys.executable, "-c", OWNER, sources[0]], stdout=subprocess.PIPE, text=True) as owner:
        try:
            assert owner.stdout.readline() == "ok\n"
            children = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.send_signal(signal.SIGKILL)
    assert len(children) == 2
    wait_until(lambda: not still_alive(children), "the worker and its child to end", timeout=30)


def test_a_wrong_configs_state_does_not_fail_the_next(interpreter):
    trials, _ = finished(interpreter, "spoiling", trials=2)
    assert [(trial.config["behaviour"], trial.status) for trial in trials] == [("spoiler", "wrong"), ("good", "ok")]
