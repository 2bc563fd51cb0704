"""`warptune bench --against`. The versions differ only in a neighbour that their files import."""

import json

import pytest
from support.services.command import Command

KERNEL = """
import pydantic, torch
from warptune.kernels import Kernel
from work import run

class Double(Kernel):
    name = "double"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt

    def space(self, problem, device): return {"block": [16, 32]}
    def inputs(self, problem, device): return (torch.randn(problem.n, device=device),)
    def output(self, problem, device): return torch.empty(problem.n, device=device)
    def reference(self, problem, x): return 2 * x.double()
    def launch(self, problem, config, out, x): run(out, x)
"""
WORK = """
import time, torch

def run(out, x):
    torch.mul(x, {factor}, out=out)
    if len(x) == {slow_size}:
        torch.cuda._sleep(10**7) if x.is_cuda else time.sleep(0.03)
"""


def bench(folder, *words, status, **new):
    for place, fields in ((folder / "old", {"slow_size": 8}), (folder, new)):
        place.mkdir(exist_ok=True)
        (place / "double.py").write_text(KERNEL)
        (place / "work.py").write_text(WORK.format(**{"factor": 2, "slow_size": 0} | fields))
    warptune = Command(folder, f"--db=sqlite:///{folder}/a.db", "--against=old/double.py")
    return warptune("bench", "double", *words, status=status)


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_slower_problem_fails_and_a_faster_one_does_not(tmp_path, where):
    ended = bench(tmp_path, "n=8,9", "--kernels=double.py", "--json", slow_size=9, status=1)
    assert [race["verdict"] for race in json.loads(ended.stdout)["items"]] == ["faster", "slower"]
    assert "slower in 1 of 2 races:\n  n=9: takes" in ended.stderr


def test_a_wrong_version_fails_though_it_is_faster(tmp_path):
    ended = bench(tmp_path, "n=8", "--kernels=double.py", factor=3, status=1)
    assert "the new version, double.py, failed (wrong)" in ended.stderr


def test_it_needs_a_file(tmp_path):
    assert "needs --kernels FILE" in bench(tmp_path, "n=8", status=2).stderr
