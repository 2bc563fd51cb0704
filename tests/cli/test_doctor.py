"""`warptune doctor`, and what a machine with an unusable GPU is told."""

import os
import sqlite3
import threading
from contextlib import closing

import pynvml
import pytest
import torch
from support.services.command import Command

from warptune import WarptuneError
from warptune.cli import _checkups as checkups
from warptune.cli import doctor
from warptune.db.core.database import Database
from warptune.tuner.process.platform import gpu_count

NEEDED = int(torch.version.cuda.partition(".")[0])
OLD_DRIVER = f"""
nvmlInit = nvmlShutdown = lambda: None
nvmlSystemGetDriverVersion = lambda: "470.57"
nvmlSystemGetCudaDriverVersion = lambda: {NEEDED - 1}040
nvmlDeviceGetCount = lambda: 2
"""
# No machine has this GPU, so torch finds none even where the tests have one.
NO_SUCH_GPU = "GPU-00000000"


@pytest.fixture
def old_driver(monkeypatch):
    readings = {}
    exec(OLD_DRIVER, {}, readings)
    for name, reading in readings.items():
        monkeypatch.setattr(pynvml, name, reading)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def findings(report):
    return {item["check"]: (item["status"], item["detail"]) for item in report["items"]}


def test_a_driver_that_is_too_old_is_named_with_its_remedy(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "pynvml.py").write_text(f"exec(open({pynvml.__file__!r}).read()){OLD_DRIVER}")
    env = {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}", "CUDA_VISIBLE_DEVICES": NO_SUCH_GPU}
    warptune = Command(tmp_path, f"--db=sqlite:///{tmp_path}/new.db", env=env)
    status, detail = findings(warptune.json("doctor", status=1))["driver"]
    assert status == "failed"
    assert not (tmp_path / "new.db").exists()
    for said in detail, warptune("tune", "matmul", "m=4096", "n=4096", "k=4096", status=1).stderr.splitlines()[-1]:
        assert f"470.57, is too old: it runs CUDA up to {NEEDED - 1}.4" in said
        assert f"Update the driver to one for CUDA {NEEDED}" in said


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_mean_the_interpreter(old_driver, monkeypatch, hidden):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert gpu_count() == 0
    assert "hides 2 GPUs" in checkups.driver()[1]


def test_torch_for_cpus_means_the_interpreter(old_driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert gpu_count() == 0
    assert "torch is not built for CUDA" in checkups.driver()[1]


def test_other_faults_of_the_driver_are_named_too(old_driver, monkeypatch):
    def fail(error):
        raise error

    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: NEEDED * 1000)
    monkeypatch.setattr(torch.cuda, "init", lambda: fail(RuntimeError("Error 802: system not yet initialized")))
    with pytest.raises(WarptuneError, match=r"cannot start CUDA on driver 470\.57: Error 802"):
        gpu_count()
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)))
    with pytest.raises(WarptuneError, match="Restart the machine"):
        gpu_count()


def test_a_machine_with_only_the_command_checks_its_service(remote, service):
    service.client.devices()  # waits for the worker
    found = findings(remote.json("doctor"))
    assert [status for status, _ in found.values()] == ["ok", "skipped", "skipped", "skipped", "ok"]
    assert "1 worker for cpu-interpreter" in found["service"][1]


def test_a_url_that_is_no_service_fails(service):
    assert doctor._run(lambda: checkups.service(f"{service.url}/elsewhere"), 60)[0] == "failed"


def test_a_check_that_hangs_is_given_up():
    release = threading.Event()
    assert doctor._run(release.wait, 0.01) == ("failed", "no answer within 0.01 s")
    release.set()


@pytest.mark.parametrize(
    ("changed", "status", "said"),
    [
        ({}, "ok", f"torch {torch.__version__.partition('+')[0]}"),
        ({"numpy": "2.4.1"}, "failed", "and finds 2.4.1"),
        ({"httpx": None}, "failed", "and finds none"),
        ({"triton": "3.99.0"}, "warning", "torch wants triton=="),
    ],
)
def test_versions_are_held_against_what_the_packages_want(monkeypatch, changed, status, said):
    real = checkups._version_of
    monkeypatch.setattr(checkups, "_version_of", lambda name: changed.get(name, real(name)))
    found, detail = checkups.versions()
    assert (found, said in detail) == (status, True), detail


@pytest.mark.parametrize(("program", "said"), [("nothing-cc", "which is no program"), ("false", "cannot build")])
def test_a_bad_compiler_fails_only_where_there_is_a_gpu(monkeypatch, program, said):
    monkeypatch.setenv("CC", program)
    for gpus, expected in (0, "warning"), (1, "failed"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda gpus=gpus: gpus)
        status, detail = checkups.compiler()
        assert (status, said in detail) == (expected, True), detail


def test_the_compiler_builds_an_extension():
    assert checkups.compiler()[0] == "ok"


def test_a_database_is_read_and_left_as_it_is(database_url):
    for _ in range(2):
        assert "at its first use" in checkups.database(database_url, None)[1]
    Database(database_url).close()
    assert "is up to date" in checkups.database(database_url, None)[1]


def test_a_database_that_cannot_be_used_fails(tmp_path):
    (tmp_path / "text.db").write_text("This is no database. " * 100)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE jobs (id)")
    for name, said in ("text.db", "not a database"), ("other.db", "another program"), ("no/such.db", "does not exist"):
        status, detail = doctor._run(lambda name=name: checkups.database(f"sqlite:///{tmp_path}/{name}", None), 60)
        assert (status, said in detail) == ("failed", True), detail


@pytest.mark.gpu
def test_on_a_gpu_all_is_well(tmp_path):
    found = findings(Command(tmp_path, "--db=sqlite:///new.db").json("doctor"))
    assert (found["driver"][0], found["compiler"][0]) == ("ok", "ok")
