"""Calls are recorded in one child, and tuned by a real worker."""

from contextlib import closing

import pytest
from support.cases import recorded_calls
from support.cases.recordings import repacked, sample_call, task_of, with_grid
from support.services.child import child_python

from warptune._recordings import header_of
from warptune.tuner.process.worker import Worker
from warptune.tuner.task import TaskFailed

SOUND = header_of(sample_call()).configs[:2]


@pytest.fixture(scope="module")
def worker():
    with closing(Worker()) as started:
        yield started


@pytest.fixture(scope="module")
def run():
    with child_python(TRITON_INTERPRET="1") as running:
        yield running


@pytest.mark.parametrize(
    "case",
    [
        recorded_calls.a_rebuilt_call_computes_the_same,
        recorded_calls.what_cannot_be_recorded_has_its_reason_and_still_runs,
        recorded_calls.a_key_is_recorded_again_until_a_call_has_data,
    ],
)
def test_calls(run, tmp_path, case):
    run(case, tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        recorded_calls.views_keep_their_layouts_and_indices_their_values,
        recorded_calls.floats_keep_their_distribution_and_not_their_values,
    ],
)
def test_tensors(run, case):
    run(case)


def test_resumed_trials_are_not_repeated_and_are_still_verified(worker):
    *trials, _ = worker.run(task_of(sample_call()))
    wrong, result = worker.run(task_of(sample_call(), resumed=trials[:4]))
    assert (wrong.status, wrong.config["FAULT"], result.config["FAULT"]) == ("wrong", "wrong", "")
    assert result.provenance.fingerprint == header_of(sample_call()).fingerprint


@pytest.mark.parametrize(("fault", "status"), [("os.abort()", "crashed"), ("time.sleep(600)", "timeout")])
def test_a_config_that_fails_only_in_the_final_round_costs_one_trial(worker, fault, status):
    is_late = "any(frame.name == 'conclude' for frame in traceback.extract_stack())"
    statements = f"import os, time, traceback\nif meta['BLOCK'] == 32 and {is_late}: {fault}"
    archive = repacked(with_grid(sample_call(), statements), configs=SOUND)
    *trials, result = worker.run(task_of(archive, trial_timeout_s=4 if status == "timeout" else None))
    assert [(trial.config["BLOCK"], trial.status) for trial in trials] == [(32, "ok"), (64, "ok"), (32, status)]
    assert result.config["BLOCK"] == 64


def test_a_space_is_searched_past_its_faults_and_resumed(worker, run, tmp_path):
    archive = run(recorded_calls.recorded_space, tmp_path)
    *events, result = worker.run(task_of(archive))
    trials = list({str(trial.config): trial for trial in events}.values())
    assert len(trials) >= 14
    expected = {"": "ok", "wrong": "wrong", "crash": "crashed"}
    assert {(trial.config["FAULT"], trial.status) for trial in trials} == set(expected.items())
    assert 256 not in [trial.config["BLOCK"] for trial in trials]
    assert result.config["FAULT"] == ""
    left_out = [trial for trial in trials if trial.status == "ok"][-2:]
    resumed = [trial for trial in trials if trial not in left_out]
    [new, result] = worker.run(task_of(archive, resumed=resumed, trials=len(resumed) + 1))
    assert new.config in [trial.config for trial in left_out]
    assert result.config["FAULT"] == ""


def test_a_tie_gives_no_result(worker):
    with pytest.raises(TaskFailed, match="disagree on out"):
        list(worker.run(task_of(repacked(sample_call(), configs=header_of(sample_call()).configs[1:3]))))


def test_a_worker_reads_only_plain_data_from_its_children(worker):
    statements = "import fractions, warptune.runtime.recording.children as c; c.RecordedRunner.trial = lambda *_: "
    with pytest.raises(TaskFailed, match=r"fractions\.Fraction, which is not plain data"):
        list(worker.run(task_of(with_grid(sample_call(), statements + "fractions.Fraction(1)"))))


@pytest.mark.parametrize("damage", [b"{", b'{"nodes": []}'])
def test_damage_inside_a_call_fails_its_task(worker, damage):
    with pytest.raises(TaskFailed, match="the recorded call is damaged"):
        list(worker.run(task_of(repacked(sample_call(), {"objects.json": damage}))))
