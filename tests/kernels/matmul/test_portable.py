"""The portable matmul's results, in the interpreter. A worker verifies each, with its guards against stray accesses."""

from pathlib import Path

import pytest
from support.services.command import Command

from warptune.kernels.core.coverage import covering_configs
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples/epilogues.py"
# Several tiles and steps, with a ragged edge on every axis.
RAGGED = {"m": 40, "n": 48, "k": 72}
TILE = {"block_m": 32, "block_n": 32, "block_k": 32}
POINTER = TILE | {"loads": "pointer", "split_k": 2}
TMA = TILE | {"loads": "tma", "persistent": True, "store_chunks": 2}


@pytest.fixture(scope="module")
def registry(sources):
    return Registry(sources)


@pytest.fixture(scope="module")
def check(interpreter):
    def run(fields, configs, name="matmul"):
        task = Task(kernel=name, problem=fields, mode="bench", configs=configs)
        trials = verified(interpreter, task)
        outcomes = [(trial.status, trial.detail and (trial.detail, trial.config)) for trial in trials]
        assert outcomes == [("ok", None)] * len(configs)

    return run


def test_every_value_of_every_parameter(check, registry):
    kernel = registry.get("matmul")
    space = Space(kernel, parse_problem(kernel, RAGGED), INTERPRETER_DEVICE)
    configs = covering_configs(space, every_value=True)
    [part] = [part for part in space.parts if part["implementation"] == ["portable"]]
    assert {name: {config[name] for config in configs} for name in part} == {name: set(part[name]) for name in part}
    check(RAGGED, configs)


@pytest.mark.parametrize("group", [1, 4, 8])
def test_tile_order_with_a_short_last_band(check, group):
    check({"m": 90, "n": 40, "k": 8}, [{"block_m": 16, "block_n": 32, "group_m": group, "persistent": group == 4}])


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "tf32"])
def test_every_dtype_in_every_layout(check, dtype, layout):
    check(RAGGED | {"dtype": dtype, "layout": layout}, [POINTER, TMA])


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 35, 67), (35, 1, 67), (33, 35, 1), (34, 36, 66)], ids=str)
def test_odd_sizes(check, sizes, aligned, layout):
    check(dict(zip("mnk", sizes, strict=True)) | {"aligned": aligned, "layout": layout}, [{}, POINTER])


def test_every_value_of_every_parameter_of_gemv(check, registry):
    fields = {"m": 1, "n": 5, "k": 4200}
    kernel = registry.get("matmul")
    space = Space(kernel, parse_problem(kernel, fields), INTERPRETER_DEVICE, {"implementation": ["gemv"]})
    configs = covering_configs(space, every_value=True)
    [part] = space.parts
    assert {name: {config[name] for config in configs} for name in part} == {name: set(part[name]) for name in part}
    check(fields, configs)


@pytest.mark.parametrize(
    "fields",
    [
        {"layout": "nn", "dtype": "float32"},
        {"layout": "tt", "dtype": "float16", "aligned": False},
        {"epilogue": "swiglu", "bias": True, "scale": True, "residual": True},
        {"epilogue": "causal_softcap", "out_dtype": "float32"},
    ],
    ids=str,
)
def test_gemv_with_two_rows(check, fields):
    check({"m": 2, "n": 14, "k": 601} | fields, [{"implementation": "gemv", "block_n": 4, "block_k": 512}])


def test_tma_loads_with_an_output_whose_rows_are_odd(check):
    check({"m": 40, "n": 35, "k": 72}, [TMA])


@pytest.mark.parametrize(
    "fused",
    [
        {"bias": True},
        {"scale": True},
        {"residual": True},
        {"out_dtype": "float32", "residual": True},
        {"out_dtype": "bfloat16", "dtype": "float32"},
        {"epilogue": "relu", "bias": True},
        {"epilogue": "gelu", "bias": True, "dtype": "float32"},
        {"epilogue": "gelu_tanh", "scale": True, "dtype": "float32"},
        {"epilogue": "silu", "residual": True, "dtype": "float32"},
        {"epilogue": "swiglu", "n": 80, "bias": True, "scale": True, "residual": True, "dtype": "float32"},
        {"epilogue": "swiglu", "n": 80, "layout": "nn", "out_dtype": "float16"},
        {"epilogue": "causal_softcap"},
        {"epilogue": "causal_softcap", "m": 1, "residual": True},
        {"epilogue": "split_heads", "n": 128, "bias": True},
        {"epilogue": "add_and_count", "scale": True},
    ],
    ids=str,
)
def test_every_epilogue_and_option(check, fused):
    check(RAGGED | fused, [POINTER, TMA])


def test_a_gate_whose_partner_starts_at_an_odd_address(check):
    check(RAGGED | {"n": 70, "epilogue": "swiglu", "layout": "nn", "bias": True}, [POINTER])


@pytest.mark.parametrize(
    ("inputs", "output"),
    [
        ("padded", "padded"),
        ("every_other", "every_other"),
        ("column_major", "column_major"),
        ("one_row", "column_major"),
        ("one_column", "every_other"),
        ("one_element", "padded"),
        ("overlapping", "padded"),
    ],
)
def test_any_strides(check, inputs, output):
    views = {"inputs_view": inputs, "output_view": output, "bias": True, "residual": True}
    check(RAGGED | views, [POINTER, TMA], "viewed_matmul")


@pytest.mark.parametrize("epilogue", ["relu", "gelu", "gelu_tanh", "silu"])
def test_an_activation_is_as_accurate_as_float32_allows_and_keeps_nan(check, epilogue):
    check({"epilogue": epilogue}, [{}], "activation")


def test_the_examples_own_command_tunes_both_of_its_epilogues(tmp_path):
    [line] = [line for line in EXAMPLES.read_text().splitlines() if line.startswith("warptune ")]
    job = Command(ROOT, "--db", f"sqlite:///{tmp_path}/jobs.db").json(*line.split()[1:], "--trials=2")
    assert sorted(result["problem"]["epilogue"] for result in job["results"]) == ["causal_softcap", "split_heads"]
