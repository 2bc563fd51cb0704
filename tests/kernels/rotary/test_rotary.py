"""`rotary` in the interpreter, on a GPU, and compiled for other targets."""

import pytest
from support.cases.matmul_gpu import registry
from support.cases.rotary import any_heads_are_turned_and_turned_back

from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.compile import dry_run, resources_of


def test_in_the_interpreter(interpreted):
    interpreted(any_heads_are_turned_and_turned_back, "cpu")


@pytest.mark.gpu
def test_on_the_gpu():
    any_heads_are_turned_and_turned_back("cuda")


@pytest.mark.compiles
@pytest.mark.parametrize(("target", "head_dim"), [("sm_90", 128), ("sm_80", 1024), ("gfx942", 80), ("sm_90", 2)])
def test_the_default_builds_with_no_spills(target, head_dim):
    kernel, device = registry().get("rotary"), nominal_device(target)
    problem = parse_problem(kernel, {"m": 777, "heads": 32, "kv_heads": 8, "head_dim": head_dim, "norm": True})
    assert resources_of(dry_run(kernel, problem, Space(kernel, problem, device).default(), device)).spills == 0
