"""Rules for every test: what it sees of this machine, and when it may skip."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "support.kernels.unestimated",
    "pytester",
    "support.services.postgres",
    "support.services.ray_cluster",
    "support.services.browser",
    "support.services.server",
]

settings.register_profile(
    "warptune",
    derandomize=True,
    print_blob=True,  # Examples also take constants from the modules that a worker has imported, which vary.
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("warptune")

# The user's own choice of GPUs. It is kept in the environment, because xdist's workers start with the GPUs hidden.
VISIBLE_GPUS = os.environ.setdefault("TESTS_VISIBLE_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))


def show_gpus(shown):
    if shown and VISIBLE_GPUS == "all":
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE_GPUS if shown else ""


@functools.cache
def has_gpu():
    """Asks a child, so that this process creates no CUDA context."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def needs_gpu(item):
    return item.get_closest_marker("gpu") is not None


def spare_the_cores():
    """The tests start many Pythons on few cores. They share bytecode, and no idle thread spins."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
    paths = os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support/startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def is_exhaustive(item):
    """Of a compile matrix, `make test` runs only the cases in whose id the pattern `keep` is found."""
    if (matrix := item.get_closest_marker("matrix")) is None:
        return False
    return "keep" not in matrix.kwargs or not re.search(matrix.kwargs["keep"], item.callspec.id)


def pytest_configure(config):
    spare_the_cores()
    for name in [name for name in os.environ if name.upper().startswith("WARPTUNE_")]:
        del os.environ[name]
    data_folder = os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="warptune-tests-")
    config.add_cleanup(lambda: shutil.rmtree(data_folder, ignore_errors=True))
    os.environ["WARPTUNE_SHIPPED"] = "none"  # so that a new database is empty
    os.environ["no_proxy"] = "127.0.0.1,localhost,::1"
    show_gpus(False)
    # A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_exhaustive, items):
        item.add_marker("exhaustive")
    # GPU tests go first: CUDA reads the visible devices once in a process.
    items.sort(key=lambda item: not needs_gpu(item))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Runs before any fixture, so that the servers which fixtures start see what the test may see."""
    show_gpus(needs_gpu(item))
    if needs_gpu(item) and not has_gpu():
        pytest.skip("needs a GPU, and torch sees none")


def forbid_skip_in_ci(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may skip in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if needs_gpu(item) else forbid_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip_in_ci((yield))
