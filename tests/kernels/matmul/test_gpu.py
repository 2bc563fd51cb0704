"""matmul on a real GPU. Every config is built first, on all cores, and then runs in a child that can be replaced."""

import subprocess
import sys
from functools import partial

import pytest
from support.cases.matmul_gpu import LONG, checking, every_width, product

from warptune.kernels.core.coverage import covering_configs

pytestmark = pytest.mark.gpu

GEMV, HOPPER = {"implementation": "gemv"}, {"implementation": "hopper"}
LAYOUTS = "nt", "nn", "tn", "tt"
each_implementation, every_value = (
    partial(covering_configs, every_value=False),
    partial(covering_configs, every_value=True),
)


def given(*configs):
    return lambda space: [space.complete(config) for config in configs]


def every_value_of(*implementations):
    """And one config of each of the others."""

    def configs(space):
        own = [config for config in every_value(space) if config["implementation"] in implementations]
        return own + [config for config in each_implementation(space) if config not in own]

    return configs


def named(*cases):
    """Each is a case, and what gives its configs for its space."""
    return {
        " ".join(f"{name}={each}" for name, each in case.fields.items()): (case, configs) for case, configs in cases
    }


EVERY_VALUE = named(
    (product(2056, 2600, 1096), every_value),
    (product(1, 1000, 4104, dtype="float16"), every_value_of("gemv", "hopper")),
    (product(777, 1001, 511, aligned=False), every_value_of("portable")),
)
upright, swapped = partial(every_width, swap=False), partial(every_width, swap=True)
EVERY_WIDTH = named(
    (product(131, LONG, 200), upright),
    (product(131, 2 * LONG, 200, layout="nn", epilogue="swiglu", bias=True), partial(upright, widest=192)),
    (product(136, LONG - 3, 200, layout="tt", bias=True), partial(upright, store="direct", split_k=2)),
    (product(136, LONG, 200, layout="tn", out_dtype="float32", residual=True), upright),
    (product(LONG - 3, 136, 200, epilogue="gelu", bias=True), swapped),
    (product(LONG - 3, 136, 200, layout="nn", dtype="float16"), partial(swapped, split_k=3)),
    (product(LONG, 272, 200, layout="tt", epilogue="swiglu"), partial(swapped, widest=192)),
    (product(LONG, 136, 200, layout="tn", epilogue="add_and_count"), partial(swapped, store="direct")),
)
DTYPES = named(
    *(
        (product(*sizes, dtype=dtype, layout=layout), configs)
        for sizes, configs in (((520, 392, 264), each_implementation), ((2, 391, 1100), given(GEMV)))
        for dtype in ("bfloat16", "float16", "float32", "tf32")
        for layout in LAYOUTS
    )
)
# Each way in which a tile can reach memory.
WRITERS = [
    HOPPER | {"swap": False, "store": "tma", "store_chunks": 4, "block_m": 128, "block_n": 104, "consumers": 2},
    HOPPER | {"swap": True, "store": "tma", "store_chunks": 2, "block_m": 56, "block_n": 192, "consumers": 3},
    HOPPER | {"swap": False, "store": "direct", "split_k": 3, "block_m": 64, "block_n": 72, "consumers": 1},
    HOPPER | {"swap": True, "store": "direct", "split_k": 2, "block_m": 16, "block_n": 64, "consumers": 1},
    HOPPER | {"take_turns": True, "persistent": True, "consumers": 2, "block_m": 64, "block_n": 32, "producers": 2},
    HOPPER | {"overlap": False, "persistent": True, "consumers": 2, "block_m": 128, "block_n": 16},
    {"implementation": "portable", "loads": "tma", "persistent": True},
    {"implementation": "portable", "loads": "pointer", "split_k": 2},
]
DIRECT_WRITERS = [config for config in WRITERS if config.get("store") != "tma"]
_FUSED = [
    {"epilogue": "relu", "bias": True},
    {"epilogue": "gelu", "bias": True, "layout": "nn"},
    {"epilogue": "gelu_tanh", "scale": True, "layout": "tn", "dtype": "float16"},
    {"epilogue": "silu", "residual": True, "layout": "tt"},
    {"epilogue": "swiglu", "bias": True, "scale": True, "residual": True},
    {"epilogue": "swiglu", "layout": "nn", "out_dtype": "float16"},
    {"out_dtype": "float32", "residual": True},
    {"epilogue": "causal_softcap"},
    {"epilogue": "split_heads", "bias": True},
]
EPILOGUES = named(
    *((product(1096, 1328, 520, **fused), given(*WRITERS)) for fused in _FUSED[:-1]),
    *((product(2, 1344, 520, **fused), given(GEMV)) for fused in _FUSED),
    (product(1096, 1344, 520, **_FUSED[-1]), given(*DIRECT_WRITERS)),
    (product(777, 1001, 512), given(*DIRECT_WRITERS)),
)
REPACKED = named(
    *(
        (product(333, 2 * 257, 511, layout=layout, epilogue="swiglu", bias=True), given(HOPPER | {"repack": True}))
        for layout in LAYOUTS
    )
)
_PAIRS = [
    HOPPER | tile | {"multicast": operand, "group_m": 4}
    for operand in "ab"
    for tile in (
        {"swap": False, "block_m": 120, "block_n": 104, "consumers": 2, "take_turns": False, "split_k": 1},
        {"swap": True, "block_m": 56, "block_n": 64, "consumers": 2, "take_turns": True, "persistent": True},
    )
]
MULTICAST = named(
    (product(2344, 2680, 1096), given(*_PAIRS)),
    (product(2344, 2 * 2680, 520, layout="tn", epilogue="swiglu", bias=True), given(*_PAIRS)),
)
EXTREME = named(
    *(
        (product(*sizes), each_implementation)
        for sizes in ((1, 1, 1), (1, 1, 8), (3, 50257, 64), (4099, 8, 8), (16, 16, 100_000))
    )
)


def with_pointers(space):
    return [*each_implementation(space), space.complete({"implementation": "portable", "loads": "pointer"})]


LARGE = named(
    (product(2**18 + 8, 64, 2**13), with_pointers),
    (product(2**16 + 8, 2**15, 16), with_pointers),
    (product(1, 2**18 + 8, 2**13), each_implementation),
)
TABLES = EVERY_VALUE | EVERY_WIDTH | DTYPES | EPILOGUES | REPACKED | MULTICAST | EXTREME | LARGE


def configs_of(name, device):
    case, configs = TABLES[name]
    return case, configs(case.space(device))


@pytest.fixture(scope="module")
def check(request):
    with checking(request) as function:
        yield function


@pytest.mark.parametrize("name", EVERY_VALUE)
def test_every_value_of_every_parameter(check, name):
    check(name)


@pytest.mark.parametrize("name", EVERY_WIDTH)
def test_every_width(check, name):
    check(name)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_in_every_layout(check, name):
    check(name)


@pytest.mark.parametrize("name", EPILOGUES)
def test_every_epilogue_through_every_writer(check, name):
    check(name)


@pytest.mark.parametrize("name", REPACKED)
def test_repacked_operands_under_a_gated_epilogue(check, name):
    check(name)


@pytest.mark.parametrize("name", MULTICAST)
def test_multicast_of_either_operand(check, name):
    check(name)


@pytest.mark.parametrize("name", EXTREME)
def test_extreme_shapes(check, name):
    check(name)


@pytest.mark.parametrize("name", LARGE)
def test_past_two_to_the_31_elements(check, name):
    check(name)


SPLIT_K_MANY_TIMES = """
import torch
from warptune.kernels.core.launching import gpu_device
from warptune.kernels.matmul import Matmul
from warptune.kernels.core.space import Space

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
    crowded |= {"block_m": 16}
    configs = [
        crowded | {"split_k": 8, "block_k": 128, "k_tiles": 1, "num_stages": 3, "producers": 2, "persistent": False},
        crowded | {"split_k": 4, "block_k": 32, "k_tiles": 2, "num_stages": 5, "producers": 1, "persistent": True},
        {"implementation": "portable", "split_k": 4},
    ]
    script = SPLIT_K_MANY_TIMES.format(configs=configs)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


CHAIN = """
import torch
from warptune.runtime import matmul

def chain(x, weight, between):
    for _ in range(8):
        weight = matmul(mixer, weight)  # so the next kernel's weights are still being written when it starts
        between()
        x = matmul(x, weight.T)
        between()
    return x

mixer, weight = (torch.linalg.qr(torch.randn(1024, 1024, device="cuda")).Q.bfloat16().contiguous() for _ in "ab")
for m in 1, 16, 700:
    x = torch.randn(m, 1024, device="cuda", dtype=torch.bfloat16)
    wanted = chain(x, weight, torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chain(x, weight, lambda: None)
    for _ in range(200):
        graph.replay()
        assert torch.equal(got, wanted), m
"""


def test_overlapped_launches_wait_for_the_kernel_before_them():
    run = subprocess.run([sys.executable, "-c", CHAIN], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
