"""The verbs by themselves, with no service."""

import json
import os
import signal
import socket

import psutil
import pytest
from support.services.command import NOISY_KERNEL, Command, finish, without
from support.services.scripted_pool import scripted
from support.services.server import still_alive, wait_until

from warptune import __version__
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.service.operations import Operations


def test_tune_best_and_bench_share_a_database_and_json_is_all_they_print(local):
    tuned = local("tune", "noisy", "n=50", "--json")
    (result,) = json.loads(tuned.stdout)["results"]
    assert "noise at import" in tuned.stderr

    answer = local.json("best", "noisy", "n=50")
    assert (answer["match"], answer["config"]) == ("exact", result["config"])
    assert local.json("bench", "noisy", "n=50")["results"][0]["config"] == result["config"]
    assert [job["mode"] for job in local.json("jobs")["items"]] == ["bench", "tune"]
    assert local("export", "--format=space").stdout.startswith("block,masked,status,compile_s,time_us\n")


def test_wait_runs_a_detached_job_where_no_service_does(local):
    job = local.json("tune", "noisy", "n=8", "--detach")
    assert "no service is running" in job["waiting"]
    assert local.json("wait", job["id"])["state"] == "succeeded"
    assert "It had ended already" in local("cancel", job["id"]).stdout


def test_wait_takes_over_when_the_scheduler_goes_away(local):
    with scripted(local.env["WARPTUNE_DB"], [INTERPRETER_DEVICE], [str(NOISY_KERNEL)]) as (operations, _):
        operations.tune("noisy", [{"n": 9}])  # The only worker never ends this one.
        process = local.start("wait", operations.tune("noisy", [{"n": 8}]).id, "--json")
        assert "ahead" in process.stderr.readline()
    assert json.loads(finish(process).stdout)["state"] == "succeeded"


def test_ctrl_c_cancels_the_job_and_leaves_no_process(local):
    process = local.start("tune", "paced", "n=8", "pause_ms=500")
    with Operations(local.env["WARPTUNE_DB"]) as stored:
        wait_until(lambda: any(job.progress[0].trials for job in stored.jobs()), "the first trial")
        children = psutil.Process(process.pid).children(recursive=True)
        # A terminal signals the whole group.
        os.killpg(process.pid, signal.SIGINT)
        assert "Job 1: cancelled" in finish(process, 130).stderr
        assert stored.job(1).state == "cancelled"
    wait_until(lambda: not still_alive(children), "the workers to end", timeout=30)


def test_devices_lists_this_machine_and_the_default_database_is_in_the_data_folder(tmp_path):
    command = Command(tmp_path, env={"XDG_DATA_HOME": str(tmp_path / "data")})
    assert [device["name"] for device in command.json("devices")["items"]] == ["cpu-interpreter"]
    assert (tmp_path / "data/warptune/warptune.db").exists()


def test_best_on_a_new_database_answers_for_this_machine(local):
    answer = local.json("best", "noisy", "n=5")
    assert (answer["device"], answer["match"]) == ("cpu-interpreter", "default")


def test_kernels_lists_built_in_ones_and_the_users(local):
    assert {"matmul", "noisy"} <= {kernel["name"] for kernel in local.json("kernels")["items"]}


def test_launch_runs_the_config_given(local):
    launched = local("launch", "noisy", "n=70", '--config={"block": 64}', "--json")
    trial = json.loads(launched.stdout)
    assert (trial["status"], trial["config"]) == ("ok", {"block": 64, "masked": True})
    assert "noise at launch" in launched.stderr


@pytest.mark.parametrize(("target", "instruction"), [("sm_90", "wgmma"), ("gfx942", "v_mfma")])
def test_compile_needs_no_gpu(tmp_path, target, instruction):
    built = Command(tmp_path).json("compile", "matmul", "m=4096", "n=4096", "k=4096", "--target", target, "--asm=out.s")
    assert built["target"] == target
    assert built["shared_bytes"] > 0 < built["registers"]
    assert built["spills"] >= 0
    assert instruction in (tmp_path / "out.s").read_text()


def test_selftest_verifies_built_in_kernels_and_the_users(tmp_path):
    report = Command(tmp_path, "--kernels", NOISY_KERNEL).json("selftest")
    assert report["passed"]
    checked = {(check["kernel"], check["status"]) for check in report["items"]}
    assert {(name, "ok") for name in ("matmul", "scaled_matmul", "grouped_matmul", "noisy")} <= checked


@pytest.mark.parametrize(
    "words", ["serve", "tune matmul", "launch matmul", "compile matmul --target=sm_90", "selftest", "kernels"]
)
def test_without_triton_a_verb_says_what_it_needs(tmp_path, words):
    assert "Triton" in Command(tmp_path, program=without("torch", "triton"))(*words.split(), status=1).stderr


def test_help_and_version_need_only_the_clients_packages(tmp_path):
    command = Command(tmp_path, program=without("torch", "triton", "fastapi", "sqlalchemy"))
    assert command("--version").stdout == f"warptune {__version__}\n"
    assert "selftest" in command("--help").stdout
    assert "--tirals" in command("tune", "matmul", "--tirals=3", status=2).stderr


def test_a_service_that_is_down_is_a_failure_and_a_flag_wins_over_the_environment(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = Command(tmp_path, env={"WARPTUNE_SERVER": f"http://127.0.0.1:{closed.getsockname()[1]}"})
        assert "Is `warptune serve` running" in command("jobs", status=1).stderr
        assert command("jobs", "--db=sqlite:///own.db").stdout == "No jobs.\n"
