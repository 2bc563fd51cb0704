"""matmul on a real GPU, through a worker, so that a hang or a fault fails one test and no more."""

from contextlib import closing

import pytest

from warptune.kernels.coverage import covering_configs
from warptune.kernels.matmul import Matmul
from warptune.kernels.problems import parse_problem
from warptune.kernels.space import Space
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task
from warptune.tuner.worker import Worker

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def worker():
    with closing(Worker()) as running:
        yield running


def check(worker, fields, every_value=False, configs=()):
    space = Space(Matmul(), parse_problem(Matmul(), fields), worker.ready().device)
    configs = [space.complete(config) for config in configs] or covering_configs(space, every_value)
    trials = list(verified(worker, Task(kernel="matmul", problem=fields, mode="bench", configs=configs)))
    assert len(trials) == len(configs) > 0
    assert [(trial.config, trial.status, trial.detail) for trial in trials if trial.status != "ok"] == []


@pytest.mark.parametrize(
    "fields",
    [
        {"m": 2056, "n": 2600, "k": 1096},
        {"m": 5, "n": 1000, "k": 4104, "dtype": "float16"},
        {"m": 777, "n": 1001, "k": 511, "aligned": False},
    ],
    ids=str,
)
def test_every_value_of_every_parameter(worker, fields):
    check(worker, fields, every_value=True)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "tf32"])
def test_every_dtype_in_every_layout(worker, dtype, layout):
    check(worker, {"m": 520, "n": 392, "k": 264, "dtype": dtype, "layout": layout})


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 1, 8), (3, 50257, 64), (4099, 8, 8), (16, 16, 100_000)], ids=str)
def test_extreme_shapes(worker, sizes):
    check(worker, dict(zip("mnk", sizes, strict=True)))


@pytest.mark.parametrize("sizes", [(2**18 + 8, 64, 2**13), (2**16 + 8, 2**15, 16)], ids=["operand", "output"])
def test_past_two_to_the_31_elements(worker, sizes):
    fields = dict(zip("mnk", sizes, strict=True))
    check(worker, fields)
    check(worker, fields, configs=[{"implementation": "portable", "loads": "pointer"}])
