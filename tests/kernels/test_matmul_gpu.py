"""matmul on a real GPU, through a worker, so that a hang or a fault fails one test and no more."""

from contextlib import closing
from pathlib import Path

import pytest

from warptune.kernels.coverage import covering_configs
from warptune.kernels.matmul import Matmul
from warptune.kernels.problems import parse_problem
from warptune.kernels.registry import Registry
from warptune.kernels.space import Space
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task
from warptune.tuner.worker import Worker

pytestmark = pytest.mark.gpu
EXAMPLES = [str(Path(__file__).parents[2] / "examples" / "epilogues.py")]


@pytest.fixture(scope="module")
def worker():
    with closing(Worker(EXAMPLES)) as running:
        Registry(EXAMPLES)
        yield running


def check(worker, fields, every_value=False, configs=()):
    space = Space(Matmul(), parse_problem(Matmul(), fields), worker.ready().device)
    configs = [space.complete(config) for config in configs] or covering_configs(space, every_value)
    task = Task(kernel="matmul", problem=fields, mode="bench", configs=configs)
    trials = list(verified(worker, task))
    assert len(trials) == len(configs) > 0
    failures = [f"{trial.status}: {trial.detail}\n{trial.command}" for trial in trials if trial.status != "ok"]
    assert not failures, "\n".join(failures)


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


# Each way in which a tile can reach memory.
HOPPER = {"implementation": "hopper"}
WRITERS = [
    HOPPER | {"swap": False, "store": "tma", "store_chunks": 4, "block_m": 128, "block_n": 128, "consumers": 2},
    HOPPER | {"swap": True, "store": "tma", "store_chunks": 2, "block_m": 64, "block_n": 192, "consumers": 3},
    HOPPER | {"swap": False, "store": "direct", "split_k": 3},
    HOPPER | {"swap": True, "store": "direct", "split_k": 2, "block_m": 16, "block_n": 64, "consumers": 1},
    HOPPER | {"take_turns": True, "persistent": True, "consumers": 2, "block_m": 64, "block_n": 32, "producers": 2},
    {"implementation": "portable", "loads": "tma", "persistent": True},
    {"implementation": "portable", "loads": "pointer", "split_k": 2},
]


@pytest.mark.parametrize(
    "fused",
    [
        {"epilogue": "relu", "bias": True},
        {"epilogue": "gelu", "bias": True, "layout": "nn"},
        {"epilogue": "gelu_tanh", "scale": True, "layout": "tn", "dtype": "float16"},
        {"epilogue": "silu", "residual": True, "layout": "tt"},
        {"epilogue": "swiglu", "bias": True, "scale": True, "residual": True},
        {"epilogue": "swiglu", "layout": "nn", "out_dtype": "float16"},
        {"out_dtype": "float32", "residual": True},
        {"epilogue": "causal_softcap"},
        {"epilogue": "split_heads", "bias": True},
    ],
    ids=str,
)
def test_every_epilogue_through_every_writer(worker, fused):
    stores_itself = fused.get("epilogue") == "split_heads"
    writers = [config for config in WRITERS if not (stores_itself and config.get("store") == "tma")]
    check(worker, {"m": 1096, "n": 1344 if stores_itself else 1328, "k": 520} | fused, configs=writers)


def test_an_output_with_odd_rows_is_stored_directly(worker):
    check(worker, {"m": 777, "n": 1001, "k": 512}, configs=[c for c in WRITERS if c.get("store") != "tma"])


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 1, 8), (3, 50257, 64), (4099, 8, 8), (16, 16, 100_000)], ids=str)
def test_extreme_shapes(worker, sizes):
    check(worker, dict(zip("mnk", sizes, strict=True)))


@pytest.mark.parametrize("sizes", [(2**18 + 8, 64, 2**13), (2**16 + 8, 2**15, 16)], ids=["operand", "output"])
def test_past_two_to_the_31_elements(worker, sizes):
    fields = dict(zip("mnk", sizes, strict=True))
    check(worker, fields)
    check(worker, fields, configs=[{"implementation": "portable", "loads": "pointer"}])
