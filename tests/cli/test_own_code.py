"""Jobs run their sender's code, and what they find wrong stays out of lookups and exports."""

import json

import pytest
from support.services.command import Command
from support.services.server import Server

SOURCE = """
import pathlib, pydantic, torch
from warptune.kernels import Kernel

class Double(Kernel):
    name = "double"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt

    def space(self, problem, device): return {"block": [16]}
    def inputs(self, problem, device): return (torch.randn(problem.n, device=device),)
    def output(self, problem, device): return torch.empty(problem.n, device=device)
    def reference(self, problem, x): return 2 * x.double()

    def launch(self, problem, config, out, x):
        # While this file exists, it holds the number of launches that are still right.
        if (fuse := pathlib.Path(__file__).with_name("fuse")).exists():
            left = int(fuse.read_text())
            fuse.write_text(str(left - 1))
            x = x if left > 0 else -x
        out.copy_(2 * x)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_code")
    (folder / "double.py").write_text(SOURCE)
    with Server(folder, kernels=[folder / "double.py"]) as server:
        yield folder, server


@pytest.mark.parametrize("way", ["db", "server"])
def test_a_service_with_other_code_fails_the_job(running, way, tmp_path):
    _, server = running
    warptune = Command(tmp_path, f"--db={server.db}" if way == "db" else f"--server={server.url}", "--kernels=mine.py")
    (tmp_path / "mine.py").write_text(SOURCE.replace("[16]", "[16, 32]"))
    failed = warptune("tune", "double", "n=8", status=1 if way == "db" else 2)
    assert "has other code for the kernel double" in " ".join(failed.stderr.split())
    (tmp_path / "mine.py").write_text(f"# The same code.\n{SOURCE}")
    assert warptune.json("tune", "double", "n=8")["state"] == "succeeded"


def test_a_winner_that_fails_in_a_later_final_round_leaves_lookups_and_exports(running):
    folder, server = running
    client, warptune = server.client, Command(folder, f"--server={server.url}")
    tuned = client.wait(client.tune("double", [{"n": 5}, {"n": 6}]).id)
    (folder / "fuse").write_text("2")  # enough for the trial
    try:
        benched = client.wait(client.bench("double", [{"n": 5}]).id)
    finally:
        (folder / "fuse").unlink()
    assert "failed when run again" in benched.error
    assert "every legal one was found wrong" in " ".join(warptune("best", "double", "n=5", status=2).stderr.split())
    for narrowed in (["--kernel=double"], [f"--job={tuned.id}"]):
        lines = [json.loads(line) for line in warptune("export", *narrowed).stdout.splitlines()]
        assert {line["problem"]["n"] for line in lines if "wrong_config" not in line} & {5, 6} == {6}
    found = [json.loads(line).get("wrong_config") for line in warptune("export", "--kernel=double").stdout.splitlines()]
    assert {each["problem"]["n"] for each in found if each} & {5, 6} == {5}
    assert "wrong at times" in client.wait(client.tune("double", [{"n": 5}]).id).error
