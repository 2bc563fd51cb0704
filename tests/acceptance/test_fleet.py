"""A real three-node Ray cluster, a real PostgreSQL, two schedulers and a replica. The tests talk to the replica."""

import os
import random
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import triton
from support.cases.stored import CARD, result_for
from support.services.command import Command
from support.services.fleet import FAULTS, Fleet
from support.services.server import SUPPORT, wait_until

import warptune

ROOT = Path(__file__).parents[2]
USERS_FILES = {
    "files/base.py": (SUPPORT / "kernels/tiny.py").read_text(),
    "files/lazy.py": "def copy(out, x, config):\n    out.copy_(x * config['unroll'])\n",
    "files/mine.py": (
        "import base\n"
        "class Mine(base.Tiny):\n"
        "    name = 'mine'\n"
        "    def launch(self, problem, config, out, x):\n"
        "        from lazy import copy\n"
        "        copy(out, x, config)\n"
    ),
    "modules/team/__init__.py": "",
    "modules/team/name.txt": "teams",
    "modules/team/kernel.py": (SUPPORT / "kernels/paced.py")
    .read_text()
    .replace('"paced"', "open(__file__.replace('kernel.py', 'name.txt')).read()"),
}


def first_on_path(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my kernels")
    for name, text in USERS_FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, ray_cluster, postgres, users):
    kernels, env = [users / "files/mine.py", "team.kernel"], first_on_path(users / "modules")
    with Fleet(tmp_path_factory.mktemp("fleet"), ray_cluster, postgres, kernels, env) as running:
        yield running


@contextmanager
def hidden(folder):
    """The nodes share this machine's disk, and must not get by on that."""
    elsewhere = folder.rename(f"{folder} hidden")
    try:
        yield
    finally:
        elsewhere.rename(folder)


def other_installation(folder):
    """For PYTHONPATH: a Triton that gives another version, and a warptune with another matmul."""
    installed = Path(triton.__file__).parent
    (folder / "triton").mkdir()
    for part in installed.iterdir():
        if part.name not in ("__init__.py", "__pycache__"):
            (folder / "triton" / part.name).symlink_to(part)
    (folder / "triton/__init__.py").write_text(Path(triton.__file__).read_text() + "\n__version__ = '3.99.0'\n")
    shutil.copytree(Path(warptune.__file__).parent, folder / "warptune")
    for name in ("kernels", "service", "tuner"):
        shutil.copytree(ROOT / name, folder / "warptune" / name)
    launcher = folder / "warptune/kernels/matmul/portable/device.py"
    launcher.write_text(launcher.read_text().replace("tl.program_id(0)", "(0 + tl.program_id(0))"))
    return first_on_path(folder)


def one_problem_on_each_node(client, kernel, problems, **options):
    """Three idle workers take three problems at once."""
    job = client.wait(client.tune(kernel, problems, **options).id, 200)
    assert job.state == "succeeded", job.error
    results = {result.provenance.node: result for result in job.results}
    assert sorted(results) == ["odd", "one", "two"]
    return job, results


class TestANodeThatJoinsLater:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def odd_node(fleet, ray_cluster, users, tmp_path_factory):
        fleet.wait_for_workers(2)
        with hidden(users):
            ray_cluster.add_node("odd", env=other_installation(tmp_path_factory.mktemp("odd")))
            fleet.wait_for_workers(3)
            yield
        ray_cluster.kill_node("odd")
        fleet.wait_for_workers(2)

    def test_it_gets_users_modules_with_their_data(self, fleet):
        one_problem_on_each_node(fleet.client, "teams", [{"n": n, "pause_ms": 50} for n in (1, 2, 3)], trials=2)

    def test_it_gets_users_files_and_names_them_as_the_service_does(self, fleet, users):
        problems = [{"n": n} for n in (1, 3, 5)]
        job = fleet.client.wait(fleet.client.tune("mine", problems, trials=2).id, 200)
        assert job.state == "succeeded", job.error
        wrong = list(fleet.client.trials(job.id, status="wrong"))
        assert [trial.config["unroll"] for trial in wrong] == [2] * 3
        assert all(str(users / "files/mine.py") in shlex.split(trial.command) for trial in wrong)
        assert len({result.provenance.fingerprint for result in job.results}) == 1

    def test_its_other_software_is_in_its_results(self, fleet):
        problems = [{"m": 16, "n": 16, "k": k} for k in (16, 32, 48)]
        _, results = one_problem_on_each_node(fleet.client, "matmul", problems, trials=1)
        odd, one, two = (results[name].provenance for name in ("odd", "one", "two"))
        assert (odd.triton, one.triton) == ("3.99.0", triton.__version__)
        assert odd.fingerprint != one.fingerprint == two.fingerprint
        matches = {name: fleet.client.best("matmul", result.problem).match for name, result in results.items()}
        assert matches == {"odd": "stale", "one": "exact", "two": "exact"}

    def test_its_other_software_is_shown_with_the_device(self, fleet, tmp_path):
        differences = [f"Triton 3.99.0, not {triton.__version__}", "other code for the built-in kernels"]
        nodes = {node.name: (node.workers, node.differences) for node in fleet.client.devices()[0].nodes}
        assert nodes == {"odd": (1, differences), "one": (1, []), "two": (1, [])}
        assert "; ".join(differences) in Command(tmp_path, "--server", fleet.replica.url)("devices").stdout


def test_a_job_for_another_device_waits_and_says_why(fleet, tmp_path):
    fleet.wait_for_workers(2)
    client = fleet.client
    client.publish(result_for({"n": 8}, {"block": 1, "unroll": 1}, kernel="mine"))
    theirs = client.tune("mine", [{"n": 8}], device=CARD.name)
    assert client.wait(client.tune("mine", [{"n": 8}], trials=1).id, 200).state == "succeeded"
    reason = "no worker for Test Card: attached are cpu-interpreter"
    # A node that has just died is named too, until Ray's health check drops it.
    wait_until(lambda: client.job(theirs.id).waiting == reason, "the reason to name no lost node")
    assert client.job(theirs.id).state == "queued"
    assert reason in Command(tmp_path, "--server", fleet.replica.url)("jobs", theirs.id).stdout
    client.cancel(theirs.id)


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_lost_or_doubled(fleet, fault):
    fleet.survive(fault, random.Random(fault))
    assert fleet.audit()
