"""The decorator's trials on a service: as jobs, on the dashboard, and as history for another process."""

import json
import sys

import pytest
from support.cases.stored import CARD, result_for
from support.services.command import Command

from warptune import InvalidInput
from warptune.records import NoResult, Trial, Tuning
from warptune.service.operations import Operations

PROGRAM = """
import json, torch, triton, triton.language as tl
from contextlib import suppress
from warptune import WarptuneError
from warptune.runtime import autotune
from warptune.runtime.autotuning.history import history_for
from warptune.kernels.core.targets import INTERPRETER_DEVICE

@triton.jit
def double(x, n, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, 2 * tl.load(x + at, at < n) + (B == 16), at < n)

listed = autotune([triton.Config({"B": size}) for size in (16, 32, 64)], ["n"])(double)
searched = autotune(space={"B": [32, 64, 128], "num_warps": [1, 2, 4, 8]}, key=["n"], trials=10)(double)
for kernel, n in (listed, 10), (searched, 100):
    kernel[lambda meta: (triton.cdiv(n, meta["B"]),)](torch.randn(n), n)
for configs, n, reference in [
    (listed.configs[:2], 11, None),
    (listed.configs, 12, lambda args: {"x": args["x"]}),
]:
    with suppress(WarptuneError):
        autotune(configs, ["n"], reference=reference)(double)[1,](torch.randn(n), n)
listed[0,](torch.randn(13), 13)
history = history_for(listed, "triton:trials.double", {"n": 90, "x:dtype": "float32"}, INTERPRETER_DEVICE)
print(json.dumps([[each.problem["n"], len(each.observations)] for each in history]))
"""


def test_lists_and_searches_become_jobs_with_pages_and_history(server, tmp_path):
    (tmp_path / "trials.py").write_text(PROGRAM)
    env = {"TRITON_INTERPRET": "1", "WARPTUNE_TIMEOUT": "60", "WARPTUNE_SERVER": server.url}
    assert json.loads(Command(tmp_path, program=[sys.executable], env=env)("trials.py").stdout) == [[100, 10], [10, 3]]
    idle, refuted, tied, searched, listed = server.client.jobs(kernel="triton:trials.double")
    for job, reason, statuses in [
        (idle, "no config changed its tensors", ["ok"] * 3),
        (refuted, "agrees with its reference", ["wrong"] * 3),
        (tied, "nothing tells which is right", ["ok"] * 2),
    ]:
        assert (job.state, job.results, reason in job.error) == ("failed", [], True), job.error
        assert [each.status for each in server.client.trials(job.id)] == statuses
        assert reason in server.http.get(f"/jobs/{job.id}").text
    assert [(each.config["B"], each.status) for each in server.client.trials(listed.id)] == [
        (16, "wrong"),
        (32, "ok"),
        (64, "ok"),
    ]
    assert server.client.best("triton:trials.double", searched.problems[0]).config == searched.results[0].config
    for path in "/", "/jobs", f"/jobs/{listed.id}", f"/jobs/{searched.id}", f"/jobs/{searched.id}/parameters":
        page = server.http.get(path)
        assert page.status_code == 200, path
        assert ("num_warps" if path.startswith("/jobs/") else "trials.double") in page.text, path


def tuning(day, kernel="triton:a.b", **trial):
    result = result_for({"n": 1}, {"BLOCK": day}, kernel=kernel, fingerprint="autotune-2:f:g", day=day)
    fields = {"problem": {}, "config": result.config, "status": "ok", "time_us": 5.0, "fingerprint": "f"}
    tried = [Trial(**fields | trial), Trial(**fields | {"config": {}, "status": "wrong", "time_us": None})]
    return Tuning(result=result, trials=tried, elapsed_s=2)


def test_a_tuning_is_stored_once_and_the_first_winner_stands(database_url):
    with Operations(database_url) as operations:
        first, second = (operations.publish_tuning(tuning(day)) for day in (1, 2))
        assert operations.publish_tuning(tuning(1)).id == first.id != second.id
        assert (first.state, first.progress[0].trials, first.progress[0].failed_trials) == ("succeeded", 2, 1)
        assert operations.best("triton:a.b", {"n": 1}, device="Test Card").config == {"BLOCK": 1}
        assert not operations.wrong_configs_page().items
        subject = {"kernel": "triton:a.b", "problem": {"n": 1}, "device": CARD, "ended_at": first.finished_at}
        failure = NoResult(**subject, reason="a tie")

        def failed(**fields):
            return tuning(3).model_copy(update={"result": None, "failure": failure.model_copy(update=fields)})

        assert operations.publish_tuning(failed()) == operations.publish_tuning(failed())
        assert operations.best("triton:a.b", {"n": 1}, device="Test Card").config == {"BLOCK": 1}
        for bad, message in [
            (failed(kernel="matmul"), "only the `triton:` kernels"),
            (failed(kernel="triton:a/b"), "must not contain '/'"),
            (failed().model_copy(update={"failure": None}), "either a result or a failure"),
            (tuning(3, kernel="matmul"), "only the `triton:` kernels"),
            (tuning(3, time_us=None), "must have a time_us"),
            (tuning(3, time_us=1e305), "must have a time_us"),
            (tuning(3, config={"BLOCK": 9}), "one of the result's config"),
            (tuning(3, detail="\ud800"), "not valid Unicode"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                operations.publish_tuning(bad)
