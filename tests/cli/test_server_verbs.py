"""The verbs against a service, with neither torch nor Triton at hand."""

import csv
import gzip
import io
import json
import os
import pty
import re
import select
import shlex
import signal

import pytest
from support.services.command import finish
from support.services.server import wait_until

from warptune import Job

SLOW = ("paced", "n=8", "pause_ms=500")


@pytest.fixture(scope="module")
def tuned(service):
    job = service.client.tune("noisy", [{"n": 50, "note": "=1+[/x]"}, {"n": 90, "note": "=1+[/x]"}])
    return service.client.wait(job.id)


def newest_job(service):
    return next(service.client.jobs(), None)


def start_slow_job(command, service, **streams):
    before = newest_job(service)
    process = command.start("tune", *SLOW, **streams)

    def has_a_trial():
        job = newest_job(service)
        return job and job.id != getattr(before, "id", None) and job.progress[0].trials and job

    return process, wait_until(has_a_trial, "the first trial")


def test_tune_sends_every_option_and_prints_the_finished_job(remote):
    options = ["--trials=2", "--seconds=90", "--seed=5", "--trial-timeout=40", "--only=block=32,64"]
    job = Job(**remote.json("tune", "noisy", "n=10,20", "note=a,b", *options, '--config={"block": 64}'))
    assert job.state == "succeeded"
    assert [(p["n"], p["note"]) for p in job.problems] == [(10, "a"), (10, "b"), (20, "a"), (20, "b")]
    assert (job.trials, job.seconds, job.seed, job.trial_timeout_s) == (2, 90, 5, 40)
    assert (job.only, job.configs[0]["block"], len(job.results)) == ({"block": [32, 64]}, 64, 4)


def test_the_table_shows_each_result(remote, service):
    shown = remote("tune", "noisy", "--suite=pair", "note=[red]x").stdout
    job = newest_job(service)
    assert job.problems == [{"n": 40, "note": "[red]x"}, {"n": 70, "note": "[red]x"}]
    assert "Every problem: note=[red]x" in shown
    assert re.search(r"problem +time +TFLOP/s +GB/s +ratio +baseline +trials +config", shown)
    for result in job.results:
        assert re.search(rf"n={result.problem['n']} .*s .* 3 +block={result.config['block']} masked=true", shown)
    assert "proves correctness only" in shown


def test_bench_times_the_winner_or_the_configs_given(remote, tuned):
    (result,) = remote.json("bench", "noisy", "n=50", "note==1+[/x]")["results"]
    assert (result["config"], result["match"]) == (tuned.results[0].config, "exact")
    shown = remote("bench", "noisy", "n=50", '--config={"block": 32}', '--config={"block": 128}').stdout
    assert sorted(re.findall(r"given +block=(\d+)", shown)) == ["128", "32"]


def test_best_says_how_its_answer_matches(remote, tuned):
    answer = remote.json("best", "noisy", "n=50", "note==1+[/x]", "--device=CPU-Interpreter")
    assert (answer["match"], answer["config"]) == ("exact", tuned.results[0].config)
    assert re.search(r"match +nearest.*\nmeasured on +n=90", remote("best", "noisy", "n=99", "note==1+[/x]").stdout)


def test_a_failed_trial_shows_its_cause_and_a_line_that_repeats_it(remote, service, local):
    failed = remote("tune", "hostile", "n=64", "--only=behaviour=write_half", status=1)
    job = newest_job(service)
    (trial,) = service.client.trials(job.id)
    assert f"job {job.id} failed" in failed.stderr
    for shown in (failed.stdout, remote("jobs", job.id).stdout):
        assert trial.detail.splitlines()[0] in shown
        assert trial.command in shown
    assert remote.json("jobs", job.id)["failed_trials"][0]["status"] == "wrong"
    program, *words = shlex.split(trial.command)
    assert program == "warptune"
    assert re.search("status +wrong", local(*words, status=1).stdout)


def test_detach_cancel_and_wait(remote):
    job = remote.json("tune", *SLOW, "--detach")
    assert job["state"] in ("queued", "running")
    assert remote.json("cancel", job["id"])["state"] == "cancelled"
    assert remote.json("wait", job["id"], status=1)["state"] == "cancelled"
    assert [each["id"] for each in remote.json("jobs", "--limit=1")["items"]] == [job["id"]]
    assert re.search(rf"{job['id']} +cancelled +tune +paced", remote("jobs", "--state=cancelled").stdout)


def test_several_devices_give_a_list_and_an_unknown_one_leaves_no_job_running(remote, service):
    (job,) = remote.json("bench", "noisy", "n=8", "--device=cpu-interpreter", "--device=CPU-INTERPRETER")
    assert job["state"] == "succeeded"
    refused = remote("tune", *SLOW, "--device=cpu-interpreter", "--device=abacus", status=2)
    assert "abacus" in refused.stderr
    assert newest_job(service).state == "cancelled"


def read_until(screen, text):
    seen = bytearray()

    def is_shown():
        while select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 65536))
        return text in seen

    wait_until(is_shown, f"{text} on the terminal")


def test_a_terminal_shows_progress_and_ctrl_c_cancels(remote, service):
    screen, terminal = pty.openpty()
    remote.env = {"TERM": "xterm"}
    process, job = start_slow_job(remote, service, stderr=terminal)
    read_until(screen, b"best so far")
    process.send_signal(signal.SIGINT)
    read_until(screen, b"are kept")
    assert finish(process, 130).stdout == ""
    assert service.client.job(job.id).state == "cancelled"
    os.close(screen)
    os.close(terminal)


def test_ctrl_c_in_wait_leaves_the_job_running(remote, service):
    blocker, job = (service.client.tune("paced", [{"n": 8, "pause_ms": 500}]) for _ in range(2))
    screen, terminal = pty.openpty()
    remote.env = {"TERM": "xterm"}
    process = remote.start("wait", job.id, stderr=terminal)
    read_until(screen, b"paced")
    process.send_signal(signal.SIGINT)
    read_until(screen, b"not cancelled")
    finish(process, 130)
    assert not service.client.job(job.id).finished
    for each in (job, blocker):
        service.client.cancel(each.id)
    os.close(screen)
    os.close(terminal)


def test_devices_and_kernels(remote):
    assert [(d["name"], d["workers"]) for d in remote.json("devices")["items"]] == [("cpu-interpreter", 1)]
    assert "cpu-interpreter (proves correctness only)" in remote("devices").stdout
    assert re.search(r"noisy +n +pair +Doubles \[bold\]a vector\[/oops\]", remote("kernels").stdout)
    shown = remote("kernels", "matmul").stdout
    assert re.search(r"\nm +integer +required", shown)
    assert re.search(r"\n  num_warps +\d[\d, ]+Warps in each program", shown)
    assert "compiled, not run on hardware" in shown
    assert re.search(r"\nkv_heads +integer +– +A divisor of `heads`", remote("kernels", "attention").stdout)


def test_problems_come_from_a_file_and_a_bad_one_is_named_by_its_line(remote, tmp_path):
    (tmp_path / "shapes.csv").write_text("My shapes\n\nN;Note\n12;a\n\n0;b\n", encoding="utf-16")
    assert "shapes.csv, line 6: n " in remote("bench", "noisy", "--problems=shapes.csv", status=2).stderr
    job = remote.json("bench", "noisy", "--problems=-", input='{"n": 12}\n{"n": 13, "note": "b"}\n')
    assert job["problems"] == [{"n": 12, "note": "none"}, {"n": 13, "note": "b"}]


def test_export_as_csv_is_safe_in_a_spreadsheet(remote, tuned):
    rows = list(csv.DictReader(io.StringIO(remote("export", "--format=csv", f"--job={tuned.id}").stdout)))
    assert [row["problem.note"] for row in rows] == ["'=1+[/x]"] * 2
    assert [float(row["time_us"]) for row in rows] == [result.time_us for result in tuned.results]


def test_export_as_spaces_writes_a_file_for_each_problem(remote, tuned, tmp_path):
    assert "--dir" in remote("export", "--format=space", f"--job={tuned.id}", status=2).stderr
    written = remote.json("export", "--format=space", f"--job={tuned.id}", "--dir=spaces")
    assert sorted(written["files"]) == ["spaces/noisy_50.csv.gz", "spaces/noisy_90.csv.gz"]
    header, *rows = gzip.decompress((tmp_path / "spaces/noisy_50.csv.gz").read_bytes()).decode().splitlines()
    assert header == "block,masked,status,compile_s,time_us"
    assert sorted(row.rsplit(",", 2)[0] for row in rows) == ["128,1,ok", "32,1,ok", "64,1,ok"]


def test_export_refuses_a_filter_that_its_job_does_not_pass(remote, tuned):
    assert "is of noisy" in remote("export", f"--job={tuned.id}", "--kernel=matmul", status=2).stderr


def test_an_export_is_imported_whole_and_bad_records_are_named(remote, local, tuned):
    lines = remote("export", "--kernel=noisy").stdout.splitlines()
    first = json.loads(lines[0])
    bad = [json.dumps(first | {"time_us": -1}), '{"kernel": ', json.dumps(first | {"config": {"block": 7}})]
    bad.append(json.dumps(first | {"warptune_export": 3}))
    (local.folder / "results.jsonl").write_text("\r\n".join([*bad, "", *lines]), encoding="utf-8-sig")

    imported = local("import", "results.jsonl", "--json", status=2)
    assert re.findall(r"results.jsonl, line (\d+): ", imported.stderr) == ["1", "2", "3", "4"]
    assert json.loads(imported.stdout)["imported"] == len(lines) >= 2

    def records(lines):
        return sorted(json.dumps(json.loads(line) | {"source": None}, sort_keys=True) for line in lines)

    assert records(local("export").stdout.splitlines()) == records(lines)
    again = remote.json("import", "-", input="\n".join(lines))
    assert (again["imported"], again["already_stored"]) == (0, len(lines))


@pytest.mark.parametrize("words", [["jobs"], ["export"], ["kernels", "--json"]])
def test_a_closed_pipe_is_quiet(remote, tuned, words):
    reader, writer = os.pipe()
    os.close(reader)
    assert finish(remote.start(*words, stdout=writer), 1).stderr == ""
    os.close(writer)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tune", "matmull", "m=1"], "Did you mean 'matmul'"),
        (["tune", "matmul", "m=0", "n=1", "k=1"], "error: m "),
        (["tune", "noisy", "--suite=pear"], "Did you mean 'pair'"),
        (["tune", "noisy", "n=1", "--trials=0"], "trials"),
        (["tune", "noisy", "n=1", "--seconds=nan"], "seconds"),
        (["tune", "noisy", "--problems=absent.csv"], "cannot read absent.csv"),
        (["best", "noisy", "n=1,2"], "takes one problem"),
        (["tune", "noisy", "n=1", "--only=block=7"], "(for n=1)"),
        (["jobs", "--kernel=noisey"], "Did you mean 'noisy'"),
        (["export", "--kernel=noisey"], "Did you mean 'noisy'"),
        (["export", "--format=space", "--dir=out", "--device=cpu-interpretor"], "Did you mean 'cpu-interpreter'"),
        (["wait", "999999"], "999999"),
        (["jobs", "--db=sqlite:///x.db"], "not both"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(remote, words, message):
    refused = remote(*words, "--json", status=2)
    assert message in refused.stderr
    assert refused.stdout == ""
