"""matmul on the host: its problems, how it hands over tensors, and its baselines."""

from pathlib import Path

import pytest
import torch

from warptune import InvalidInput
from warptune.kernels.common.addressing import kernel_arguments
from warptune.kernels.core.problems import parse_problem, problem_key
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import INTERPRETER_DEVICE, TARGETS, nominal_device
from warptune.kernels.core.tensors import as_tuple
from warptune.kernels.matmul import Matmul

KERNEL = Matmul()
SIZES = {"m": 24, "n": 128, "k": 40}


@pytest.fixture(autouse=True, scope="module")
def _examples():
    Registry([str(Path(__file__).parents[3] / "examples/epilogues.py")])


def problem_of(fields):
    return parse_problem(KERNEL, SIZES | fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": 0}, "m is 0: .*greater than 0"),
        ({"k": 2**31}, "k is 2147483648: .*less than"),
        ({"dtype": "int8"}, "dtype is 'int8': .*'bfloat16'"),
        ({"out_dtype": "tf32"}, "out_dtype is 'tf32': .*'float32'"),
        ({"layout": "nx"}, "layout is 'nx': .*'nt'"),
        ({"epilogue": "swigu"}, "epilogue is 'swigu': .*swiglu"),
        ({"epilogue": "swiglu", "n": 7}, "n must be even for swiglu"),
        ({"epilogue": "split_heads", "residual": True}, "split_heads does its own storing"),
        ({"epilogue": "split_heads", "out_dtype": "float32"}, "split_heads does its own storing"),
    ],
    ids=str,
)
def test_a_bad_problem_is_explained(fields, message):
    with pytest.raises(InvalidInput, match=message):
        problem_of(fields)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"dtype": "bf16", "out_dtype": "bfloat16", "epilogue": "None", "bias": "false"}),
        ({"dtype": "tf32"}, {"dtype": "tf32", "out_dtype": "fp32"}),
        ({"epilogue": "swiglu"}, {"epilogue": "SwiGLU"}),
    ],
    ids=str,
)
def test_spellings_of_one_problem_share_a_key(one, other):
    assert problem_key(problem_of(one)) == problem_key(problem_of(other))


def test_every_option_makes_another_key_and_none_is_in_a_plain_one():
    options = [{"bias": True}, {"scale": True}, {"residual": True}, {"aligned": False}, {"epilogue": "relu"}]
    options += [{"dtype": "float32"}, {"out_dtype": "float32"}, {"dtype": "float32", "out_dtype": "bfloat16"}, {}]
    keys = [problem_key(problem_of(option)) for option in options]
    assert len(set(keys)) == len(options)
    assert keys[-1] == '{"k":40,"m":24,"n":128}'


@pytest.mark.parametrize("device", [*map(nominal_device, TARGETS), INTERPRETER_DEVICE], ids=lambda device: device.name)
def test_the_default_and_the_starts_are_legal_on_every_target(device):
    listed = [fields for suite in KERNEL.suites().values() for fields in suite]
    extremes = [{"m": 1, "n": 1, "k": 1}, {"m": 8192, "n": 8192, "k": 8192, "dtype": "float32", "epilogue": "swiglu"}]
    options = [{"residual": True, "out_dtype": "float32"}, {"epilogue": "split_heads"}, {"epilogue": "causal_softcap"}]
    for fields in (*listed, *extremes, *({"m": 4096, "n": 4096, "k": 4096} | option for option in options)):
        space = Space(KERNEL, problem_of(fields), device)
        assert space.default() == space.starts[0], fields
        assert [(fields, reason) for start in space.starts if (reason := space.rejects(start))] == []


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "tma"),
    [
        ((8, 16), (16, 1), 0, True),
        ((8, 16), (24, 1), 8, True),
        ((8, 16), (1, 8), 0, True),
        ((1, 16), (3, 1), 0, True),
        ((8, 16), (16, 1), 4, False),
        ((8, 16), (20, 1), 0, False),
        ((8, 12), (16, 1), 0, False),
        ((8, 16), (32, 2), 0, False),
        ((8, 16), (0, 1), 0, False),
        ((8, 16), (8, 1), 0, False),
    ],
    ids=str,
)
def test_tma_is_used_only_for_separate_rows_that_start_and_end_on_sixteen_bytes(shape, strides, offset, tma):
    matrix = torch.empty(256, dtype=torch.float16).as_strided(shape, strides, offset)
    _, access = kernel_arguments([matrix], False, (16, 16), lambda *described: described)
    assert bool(access.tma) is tma


@pytest.mark.parametrize(("last", "wide"), [(2**31 - 1, False), (2**31, True)])
def test_offsets_are_wide_from_the_first_that_needs_it(last, wide):
    _, access = kernel_arguments([torch.empty_strided((2, 16), (last - 15, 1), device="meta")], False)
    assert bool(access.wide) is wide


@pytest.mark.parametrize(
    ("fields", "first"),
    [
        ({}, "cublas"),
        ({"bias": True}, "cublas"),
        ({"residual": True}, "cublas"),
        ({"bias": True, "epilogue": "relu"}, "cublas"),
        ({"bias": True, "epilogue": "gelu"}, "cublas"),
        ({"out_dtype": "float32"}, "cublas"),
        ({"out_dtype": "float32", "bias": True}, "eager"),
        ({"out_dtype": "float16"}, "eager"),
        ({"bias": True, "residual": True}, "eager"),
        ({"bias": True, "scale": True}, "eager"),
        ({"epilogue": "relu", "residual": True}, "eager"),
        ({"epilogue": "swiglu", "bias": True}, "eager"),
        ({"epilogue": "causal_softcap"}, "eager"),
        ({"epilogue": "split_heads"}, "eager"),
    ],
    ids=str,
)
def test_a_baseline_does_the_whole_problem(fields, first):
    problem = problem_of(fields)
    # Only a GPU's `mm` widens its result, so there the shape and the type are all that can be checked.
    place = torch.device("meta" if problem.out_dtype == "float32" else "cpu")
    torch.manual_seed(0)
    inputs, out = KERNEL.inputs(problem, place), KERNEL.output(problem, place)
    name, call = next(iter(KERNEL.baselines(problem, *inputs).items()))
    [result] = as_tuple(call())
    assert (name, result.dtype, result.shape, result.stride()) == (first, out.dtype, out.shape, out.stride())
    if place.type == "cpu":
        torch.testing.assert_close(result.float(), KERNEL.reference(problem, *inputs), atol=2**-5, rtol=2**-5)


def test_a_float32_tile_stored_by_tma_counts_beside_the_stages():
    """This config takes 262,192 bytes, though its stages take 196,608."""
    space = Space(
        Matmul(), parse_problem(Matmul(), {"m": 2048, "n": 2048, "k": 2048, "dtype": "tf32"}), nominal_device("sm_90")
    )
    tile = {"implementation": "portable", "block_m": 128, "block_n": 128, "block_k": 32, "num_warps": 4}
    config = space.complete(
        tile | {"num_stages": 3, "persistent": False, "loads": "tma", "split_k": 1, "store_chunks": 1}
    )
    assert "shared memory" in space.rejects(config | {"num_stages": 6})
