"""The whole service on a real GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.services.server import SUPPORT, TEST_KERNELS, Server

from warptune import InvalidInput

pytestmark = pytest.mark.gpu
EXAMPLE = SUPPORT.parents[1] / "examples" / "add_rmsnorm.py"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    kernels = (*TEST_KERNELS, SUPPORT / "kernels/faulting.py", EXAMPLE)
    with Server(tmp_path_factory.mktemp("gpu"), kernels=kernels) as running:
        yield running


def tuned(service, kernel, problem, **options):
    job = service.client.wait(service.client.tune(kernel, [problem], **options).id)
    assert job.state == "succeeded", job.error
    return job.results[0], list(service.client.trials(job.id))


@pytest.mark.parametrize("kernel", ["hostile", "faulting"])
def test_each_bad_config_gets_its_status_and_none_wins(service, kernel):
    statuses = pytest.importorskip(f"support.kernels.{kernel}").STATUSES
    result, trials = tuned(service, kernel, {"n": 100_000}, trial_timeout_s=6)
    assert {trial.config["behaviour"]: trial.status for trial in trials} == statuses, [t.detail for t in trials]
    assert statuses[result.config["behaviour"]] == "ok"
    details = {trial.config["behaviour"]: trial.detail for trial in trials}
    if kernel == "faulting":
        assert "illegal memory access" in details["illegal_access"]
        assert "power of 2" in details["no_compile"]


def test_a_users_in_place_kernel_races_its_baseline(service):
    result, trials = tuned(service, "add_rmsnorm", {"rows": 2048, "width": 4096})
    assert {trial.status for trial in trials} == {"ok"}
    assert set(result.baselines) == {"torch"}
    assert result.resources.registers > 0
    assert result.provenance.driver
    assert result.provenance.ceilings.gigabytes_per_s > 0


def test_the_hosts_time_is_kept_out(service):
    pause_ms = 5
    result, _ = tuned(service, "paced", {"n": 1000, "pause_ms": pause_ms}, trials=2)
    assert result.time_us < pause_ms * 1000 / 2


def test_a_problem_past_the_devices_memory_is_refused(service):
    with pytest.raises(InvalidInput, match="too large for the memory"):
        service.client.tune("matmul", [{"m": 10**6, "n": 10**6, "k": 64}])


def test_the_api_process_never_opens_the_gpu(service):
    result, _ = tuned(service, "matmul", {"m": 256, "n": 256, "k": 256}, trials=4)
    assert service.client.best("matmul", result.problem).match == "exact"
    opened = [os.path.realpath(link) for link in Path(f"/proc/{service.process.pid}/fd").iterdir()]
    assert not [path for path in opened if path.startswith(("/dev/nvidia", "/dev/kfd"))]


def test_load_from_another_process_is_recorded(service):
    load = (
        "import torch\nx = torch.ones(4096, 4096, device='cuda')\nprint(flush=True)\nwhile (x @ x).sum().item(): pass"
    )
    with subprocess.Popen([sys.executable, "-c", load], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            result, _ = tuned(service, "matmul", {"m": 512, "n": 512, "k": 512}, trials=4)
        finally:
            other.kill()
    if result.provenance.device.target.startswith("gfx"):
        pytest.skip("NVML knows only NVIDIA's GPUs")
    assert any("another process" in found for found in result.provenance.disturbances)
