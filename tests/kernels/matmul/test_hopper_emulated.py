"""The launcher and source of the Hopper matmul, on the emulator."""

import math
import random

import pytest
import torch
from support.cases.matmul_builds import matmul
from support.emulator.fitted import FittedHopper
from support.emulator.launch import CPU, assert_within, emulating, small_device
from support.kernels.matrix_views import VIEWS

from warptune.kernels.common import wgmma
from warptune.kernels.common.occupancy import WIDTHS
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.matmul.hopper import launch as hopper

ACTORS = [0, 1, 2, 3, 4, "copies"]
USUAL = {
    "implementation": "hopper",
    "block_m": 64,
    "block_n": 40,
    "block_k": 64,
    "k_tiles": 1,
    "num_stages": 2,
    "swizzle": 128,
    "repack": False,
    "swap": False,
    "producers": 1,
    "consumers": 1,
    "take_turns": False,
    "overlap": True,
    "consumer_registers": 232,
    "multicast": "none",
    "group_m": 4,
    "persistent": True,
    "split_k": 1,
    "store": "tma",
    "store_chunks": 1,
}
SWAPPED = {"swap": True, "block_m": 40, "block_n": 64}
PING_PONG = {"take_turns": True, "consumers": 2}
THREE = {"consumers": 3, "consumer_registers": 160}
GATED = {"epilogue": "swiglu", "n": 176, "bias": True}
CASES = {
    "two consumers, in chunks": (
        {"n": 328, "bias": True},
        {"block_m": 128, "consumers": 2, "block_n": 152, "store_chunks": 8},
    ),
    "three swapped consumers": ({"n": 200, "scale": True}, SWAPPED | THREE | {"block_n": 192, "store_chunks": 2}),
    "128 rows for a consumer": ({"m": 136, "residual": True}, {"block_m": 128, "block_n": 72}),
    "256 transposed rows for a consumer": ({"m": 264, "layout": "tn"}, {"block_m": 256, "block_n": 56}),
    "a height that ends inside the second slab": ({"m": 175, "bias": True}, {"block_m": 88, "consumers": 2}),
    "a height that leaves a consumer nothing": ({"n": 200}, SWAPPED | {"block_n": 56, "consumers": 2, "split_k": 2}),
    "a fitted height, transposed": ({"m": 200, "layout": "tn"}, {"block_m": 104, "consumers": 2}),
    "once too if it masks by the sizes": ({"epilogue": "count_by_sizes", "n": 83}, {"store": "direct"}),
    "swapped, if it masks by the sizes": ({"epilogue": "count_by_sizes", "m": 83}, SWAPPED | {"store": "direct"}),
    "gated": (GATED | {"residual": True}, {"k_tiles": 2}),
    "gated and swapped": (GATED, SWAPPED | {"k_tiles": 2, "producers": 2}),
    "gated and transposed": (GATED | {"layout": "nn"}, {"block_n": 72, "block_k": 128}),
    "gated, transposed and split": (GATED | {"layout": "tn"}, SWAPPED | {"split_k": 2}),
    "gated and repacked": (
        {"m": 33, "n": 86, "k": 67, "epilogue": "swiglu", "layout": "tn"},
        {"repack": True, "store": "direct"},
    ),
    "a split past the end of k": ({"k": 72, "epilogue": "gelu"}, {"split_k": 3, "store": "direct"}),
    "split between two consumers": ({"bias": True}, {"split_k": 2, "block_m": 128, "consumers": 2, "store_chunks": 4}),
    "ping-pong": ({"bias": True}, PING_PONG | {"num_stages": 5, "block_n": 24}),
    "ping-pong of three, split": ({}, SWAPPED | PING_PONG | THREE | {"split_k": 2, "producers": 2}),
    "multicast of b": ({"m": 200, "n": 88}, {"multicast": "b", "block_m": 56, "num_stages": 3}),
    "multicast of a, swapped and split": ({"n": 200}, SWAPPED | {"multicast": "a", "split_k": 2, "producers": 2}),
    "multicast of a transposed gate": (GATED | {"m": 120, "layout": "nn"}, {"multicast": "b", "block_n": 72}),
    "multicast with ping-pong": ({"n": 232, "layout": "tn"}, PING_PONG | {"multicast": "a", "k_tiles": 2}),
    "the deepest pipeline": ({"m": 8, "k": 1096}, {"num_stages": 16, "block_k": 32, "swizzle": 32}),
    "no overlap, a program for each tile": ({}, {"overlap": False, "persistent": False}),
    "float32 output": ({"n": 84, "out_dtype": "float32", "residual": True}, {"store_chunks": 2}),
    "float32 output, swapped": ({"m": 43, "n": 68, "out_dtype": "float32"}, SWAPPED),
    "odd rows of output": ({"m": 67, "n": 83, "bias": True, "dtype": "float16"}, {"store": "direct"}),
    "one element": ({"m": 1, "n": 1, "k": 8}, {"store": "direct"}),
    "one short row": ({"m": 1, "n": 8, "k": 8}, SWAPPED),
    "an epilogue with tensors of its own": ({"epilogue": "causal_softcap"}, SWAPPED),
    "an epilogue that stores": ({"epilogue": "split_heads", "n": 128}, {"store": "direct"}),
    "each element reaches an epilogue once": ({"epilogue": "add_and_count"}, {"store": "direct", "store_chunks": 2}),
    "and once when swapped and split": ({"epilogue": "add_and_count"}, SWAPPED | {"store": "direct", "split_k": 2}),
}


def repacked(matrices, transposed):
    """Stands in for `on_cache_lines`, whose kernel is plain Triton."""
    padded = [
        torch.nn.functional.pad(each, (0, -each.shape[1] % 64)) for each in (m.T if transposed else m for m in matrices)
    ]
    return [each.contiguous().T if transposed else each.contiguous() for each in padded]


def check(fields, changes, priorities=None, sm_count=2, view=None):
    """By default each axis ends inside a tile, and each program has several tiles."""
    kernel, config = matmul(), USUAL | changes
    problem = parse_problem(kernel, {"m": 72, "n": 88, "k": 136} | fields)
    space = Space(kernel, problem, small_device("sm_90", sm_count))
    assert space.rejects(config) is None
    torch.manual_seed(0)
    inputs = kernel.inputs(problem, CPU)
    wanted, out = kernel.reference(problem, *inputs), kernel.output(problem, CPU)
    if (initial := kernel.initial(problem, *inputs)) is not None:
        out = tuple(each.clone() for each in initial)
    elif view:
        out = VIEWS[view](lambda *shape: torch.full(shape, math.nan, dtype=out.dtype), *out.shape)
    else:
        out.fill_(math.nan)
    priorities = priorities or random.Random(str((fields, changes))).sample(ACTORS, len(ACTORS))
    with emulating(hopper, "hopper_matmul", FittedHopper, priorities, space.device):
        kernel.launch(problem, config, out, *inputs)
    if initial is None:
        assert_within(out, wanted, kernel.tolerance(problem))
    else:
        assert_within(out[0], wanted[0], kernel.tolerance(problem)[0])
        assert torch.equal(out[1], wanted[1])
    return out


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right(name, monkeypatch):
    monkeypatch.setattr("warptune.kernels.matmul.tensors.on_cache_lines", repacked)
    check(*CASES[name])


@pytest.mark.parametrize("swap", [False, True])
def test_every_width(swap):
    for width in WIDTHS:
        sizes = {"m": 2 * width - 3, "n": 8} if swap else {"m": 3, "n": 3 * width - 8}
        check(sizes | {"k": 24}, {"block_k": 32} | (SWAPPED | {"block_m": width} if swap else {"block_n": width}))


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_every_layout_and_swizzle(layout, swap, swizzle):
    tile = {"block_m": 72, "block_n": 128} if swap else {"block_m": 128, "block_n": 72}
    check({"m": 88, "layout": layout}, tile | {"swap": swap, "swizzle": swizzle, "consumers": 2})


@pytest.mark.parametrize("view", ["padded", "column_major"])
@pytest.mark.parametrize("changes", [{}, SWAPPED, {"store": "direct"}], ids=["tma", "swapped", "direct"])
def test_a_view_is_written_and_nothing_around_it(view, changes):
    out = check({}, changes, view=view)
    assert int((~out._base.isnan()).sum()) == out.numel()


@pytest.mark.parametrize("slowest", [0, 1, 2, 3, "copies"])
@pytest.mark.parametrize("changes", [PING_PONG, {"consumers": 2, "block_m": 128}], ids=["ping-pong", "together"])
def test_the_barriers_hold_whoever_is_slowest(changes, slowest):
    priorities = [*(actor for actor in reversed(ACTORS) if actor != slowest), slowest]
    check({"m": 8, "n": 120}, changes | {"producers": 2}, priorities, sm_count=1)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("add.u32 lo, left, 65538;", "add.u32 lo, left, 65540;"), ("mov.b32 hi, 1073741888", "mov.b32 hi, 1073741856")],
    ids=["offset", "stride"],
)
def test_the_emulator_notices_a_wrong_descriptor(monkeypatch, right, wrong):
    written = wgmma._instructions
    monkeypatch.setattr(wgmma, "_instructions", lambda *given: written(*given).replace(right, wrong))
    with pytest.raises(AssertionError, match="not close"):
        check({}, {})


def test_operands_that_lie_otherwise_and_outgrow_shared_memory_are_refused():
    kernel, device = matmul(), small_device("sm_90", 2)
    problem = parse_problem(kernel, {"m": 128, "n": 128, "k": 64})
    config = USUAL | {"swap": False, "block_m": 128, "block_n": 8, "block_k": 64, "k_tiles": 1, "num_stages": 12}
    assert Space(kernel, problem, device).rejects(config) is None
    a, b, *rest = kernel.inputs(problem, CPU)
    with emulating(hopper, "hopper_matmul", FittedHopper, ACTORS, device), pytest.raises(ValueError, match="laid out"):
        kernel.launch(problem, config, kernel.output(problem, CPU), a, b.contiguous(), *rest)
