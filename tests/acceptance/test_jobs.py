"""A job's whole way, on the interpreter: submit over REST, tune, store, fetch."""

import pytest
from support.services.server import wait_until

from warptune import InvalidInput

STATUSES = {
    "good": "ok",
    "good_too": "ok",
    "abort": "crashed",
    "hang": "timeout",
    "raise": "crashed",
    "write_nothing": "wrong",
    "write_half": "wrong",
    "write_past": "wrong",
    "nan": "wrong",
    "change_input": "wrong",
}


def check_that_the_next_job_runs(client):
    job = client.wait(client.tune("paced", [{"n": 401}], trials=2).id)
    assert job.state == "succeeded", job.error


def test_a_small_matmul_is_tuned_and_served(server):
    client, problem = server.client, {"m": 64, "n": 64, "k": 64}
    job = client.wait(client.tune("matmul", [problem], trials=4).id)
    assert job.state == "succeeded", job.error
    [result] = job.results
    assert result.device == "cpu-interpreter"
    assert result.problem.items() >= {**problem, "dtype": "bfloat16"}.items()
    trials = list(client.trials(job.id))
    assert [trial.status for trial in trials] == ["ok"] * 4
    assert result.config in [trial.config for trial in trials]

    answer = client.best("matmul", {**problem, "dtype": "bf16"})
    assert (answer.match, answer.config, answer.result) == ("exact", result.config, result)
    assert client.best("matmul", {**problem, "m": 128}).match == "nearest"
    assert client.best("matmul", {**problem, "dtype": "fp32", "layout": "tn"}).match == "default"
    assert "correctness only" in server.http.get("/results?kernel=matmul&device=cpu-interpreter").text


def test_a_large_problem_is_refused_at_once_with_the_limit(server):
    before = [job.id for job in server.client.jobs()]
    with pytest.raises(InvalidInput, match=r"limit\D*\d") as refusal:
        server.client.tune("matmul", [{"m": 16, "n": 16, "k": 16}, {"m": 8192, "n": 8192, "k": 8192}])
    assert "cpu-interpreter" in str(refusal.value)
    assert refusal.value.field == "problems[1]"
    assert [job.id for job in server.client.jobs()] == before


def test_hostile_configs_get_their_status_and_none_wins(server):
    client = server.client
    job = client.wait(client.tune("hostile", [{"n": 512}], trials=20, trial_timeout_s=3).id)
    assert job.state == "succeeded", job.error
    trials = list(client.trials(job.id))
    assert sorted((trial.config["behaviour"], trial.status) for trial in trials) == sorted(STATUSES.items())
    for trial in trials:
        if trial.status == "ok":
            assert trial.time_us > 0
        else:
            assert trial.time_us is None
            assert trial.detail
            assert trial.command.startswith("warptune launch hostile n=512")
    [result] = job.results
    assert {entry.config["behaviour"] for entry in (result, *result.runners_up)} <= {"good", "good_too"}
    check_that_the_next_job_runs(client)


def test_a_job_with_no_correct_config_fails_and_says_why(server):
    client = server.client
    job = client.wait(client.tune("hostile", [{"n": 402}], only={"behaviour": ["nan", "write_half"]}).id)
    assert (job.state, job.results) == ("failed", [])
    assert "n=402" in job.error
    assert client.best("hostile", {"n": 402}).match != "exact"


def test_cancel_stops_a_running_job_and_a_queued_one(server):
    client = server.client
    running = client.tune("paced", [{"n": 403, "pause_ms": 200}], trials=40)
    seen = wait_until(lambda: list(client.trials(running.id)), "the first trial")
    queued = client.tune("paced", [{"n": 404}])
    assert client.cancel(queued.id).state == "cancelled"
    assert client.cancel(running.id).state == "cancelled"
    kept = list(client.trials(running.id))
    assert kept[: len(seen)] == seen

    check_that_the_next_job_runs(client)
    assert list(client.trials(running.id)) == kept
    assert list(client.trials(queued.id)) == []
    assert [(job.state, job.results) for job in map(client.job, (running.id, queued.id))] == [("cancelled", [])] * 2
