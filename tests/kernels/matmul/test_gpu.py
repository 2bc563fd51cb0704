"""matmul on a real GPU, through a worker, so that a hang or a fault fails one test and no more."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from warptune.kernels.core.coverage import covering_configs
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.matmul import Matmul
from warptune.tuner.process.worker import Worker
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task

pytestmark = pytest.mark.gpu
EXAMPLES = [str(Path(__file__).parents[3] / "examples" / "epilogues.py")]

GEMV = {"implementation": "gemv"}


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
        {"m": 1, "n": 1000, "k": 4104, "dtype": "float16"},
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
    check(worker, {"m": 2, "n": 391, "k": 1100, "dtype": dtype, "layout": layout}, configs=[GEMV])


# Each way in which a tile can reach memory.
HOPPER = {"implementation": "hopper"}
WRITERS = [
    HOPPER | {"swap": False, "store": "tma", "store_chunks": 4, "block_m": 128, "block_n": 128, "consumers": 2},
    HOPPER | {"swap": True, "store": "tma", "store_chunks": 2, "block_m": 64, "block_n": 192, "consumers": 3},
    HOPPER | {"swap": False, "store": "direct", "split_k": 3},
    HOPPER | {"swap": True, "store": "direct", "split_k": 2, "block_m": 16, "block_n": 64, "consumers": 1},
    HOPPER | {"take_turns": True, "persistent": True, "consumers": 2, "block_m": 64, "block_n": 32, "producers": 2},
    HOPPER | {"overlap": False, "persistent": True, "consumers": 2, "block_m": 128, "block_n": 16},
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
    fields = {"m": 1096, "n": 1344 if stores_itself else 1328, "k": 520} | fused
    check(worker, fields, configs=writers)
    check(worker, fields | {"m": 2}, configs=[GEMV])


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_repacked_operands_under_a_gated_epilogue(worker, layout):
    fields = {"m": 333, "n": 2 * 257, "k": 511, "layout": layout, "epilogue": "swiglu", "bias": True}
    check(worker, fields, configs=[HOPPER | {"repack": True}])


SPLIT_K_MANY_TIMES = """
import torch
from warptune.kernels.launching import gpu_device
from warptune.kernels.matmul import Matmul
from warptune.kernels.space import Space

kernel, problem = Matmul(), Matmul.Problem(m=16, n=4096, k=14336)
inputs, out = kernel.inputs(problem, "cuda"), kernel.output(problem, "cuda")
for wanted in {configs}:
    config = Space(kernel, problem, gpu_device(0)).complete(wanted)
    kernel.launch(problem, config, out, *inputs)
    first, differing = out.clone(), 0
    for _ in range(10_000):
        kernel.launch(problem, config, out.fill_(torch.nan), *inputs)
        differing = differing + (out != first).any()
    assert differing == 0, f"{{int(differing)}} launches differ with {{config}}"
"""


def test_split_k_repeats_bit_for_bit():
    """Several programs on each SM, and thousands of launches: a race in the hand-over is rare."""
    crowded = HOPPER | {"block_n": 64, "consumers": 1, "consumer_registers": 104, "store": "tma", "swap": True}
    configs = [
        crowded | {"split_k": 8, "block_k": 128, "k_tiles": 1, "num_stages": 3, "producers": 2, "persistent": False},
        crowded | {"split_k": 4, "block_k": 32, "k_tiles": 2, "num_stages": 5, "producers": 1, "persistent": True},
        {"implementation": "portable", "split_k": 4},
    ]
    script = SPLIT_K_MANY_TIMES.format(configs=configs)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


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


def test_one_row_times_an_operand_past_two_to_the_31_elements(worker):
    check(worker, {"m": 1, "n": 2**18 + 8, "k": 2**13})
