"""The launcher and source of the scaled and grouped matmul for Hopper, on the emulator."""

import random

import pytest
import torch
from support.cases.scaled import dense, grouped
from support.emulator.fitted import FittedHopper
from support.emulator.launch import check_scaled, emulating, small_device

from warptune.kernels.scaled.hopper import launch as hopper

ACTORS = [0, 1, 2, 3, 4, *FittedHopper.engines]
USUAL = {
    "implementation": "hopper",
    "block_m": 128,
    "block_n": 128,
    "k_tiles": 1,
    "num_stages": 2,
    "swap": False,
    "consumers": 2,
    "overlap": False,
    "consumer_registers": 232,
    "multicast": "none",
    "group_m": 4,
    "persistent": True,
    "split_k": 1,
    "store": "tma",
    "store_chunks": 1,
}
THREE = {"consumers": 3, "consumer_registers": 160}
CASES = {
    "two pieces": (dense("fp8_block", m=70, bias=True), {"block_n": 256, "store_chunks": 4}),
    "a last stage that takes small chunks": (
        dense("fp8_block", n=264),
        {"block_n": 256, "num_stages": 4, "store_chunks": 8},
    ),
    "two pieces staged whole": (grouped("fp8_block", "64 3", m=67), {"block_m": 64, "consumers": 1, "block_n": 256}),
    "two swapped pieces, split": (
        dense("fp8_block", n=64, k=272),
        {"swap": True, "block_m": 256, "block_n": 64, "consumers": 1, "split_k": 2, "store": "direct"},
    ),
    "overlapped K tiles, NaN around the scales": (
        dense("fp8_block", m=60, k=400, twist="with_nan_around_scales"),
        {"block_m": 64, "consumers": 1, "k_tiles": 2, "overlap": True, "store": "direct", "persistent": False},
    ),
    "swapped across two blocks of scales": (
        grouped("fp8_block", "0 33 1 0", m=40),
        {"swap": True, "block_m": 32, "block_n": 192, **THREE},
    ),
    "split, with a split past the end of k": (
        grouped("fp8_block", "3 0 9", m=12, n=72),
        {"swap": True, "block_m": 16, "split_k": 3, "store": "direct"},
    ),
    "row scales in swapped pieces": (
        dense("fp8_row", n=72, bias=True, out_dtype="float16"),
        {"swap": True, "block_m": 256, "store_chunks": 2},
    ),
    "row scales of experts": (grouped("fp8_row", "0 130 10", n=40), {"block_m": 192, "block_n": 64, **THREE}),
    "layout nn": (grouped("bfloat16", "130 0 10", layout="nn", k=256, n=72), {"overlap": True, "k_tiles": 2}),
    "layout nn, swapped and split": (
        grouped("float16", "20 1", m=21, layout="nn", k=128, n=72),
        {"swap": True, "block_m": 16, "split_k": 2},
    ),
    "tiles that straddle two blocks of scales": (
        dense("fp8_block", m=60, n=392, k=272, twist="with_nan_around_scales"),
        {"block_m": 64, "consumers": 1, "block_n": 104},
    ),
    "both pieces straddle, and the last tile has one": (
        dense("fp8_block", m=70, n=440, bias=True, twist="with_nan_around_scales"),
        {"block_n": 168, "store_chunks": 4},
    ),
    "straddling experts, split and overlapped": (
        grouped("fp8_block", "3 0 66", m=75, n=200, k=528),
        {"block_m": 64, "consumers": 1, "block_n": 72, "k_tiles": 2, "overlap": True, "split_k": 2},
    ),
    "experts' rows shared among swapped tiles": (
        grouped("fp8_block", "0 147 1 0 73 8", m=233, n=72, twist="with_nan_around_scales"),
        {"swap": True, "block_m": 72, "store_chunks": 2},
    ),
    "experts' rows in one swapped piece or two": (
        grouped("fp8_block", "5 131 0 290", m=426, n=64),
        {"swap": True, "block_m": 200, "block_n": 64, "consumers": 1, "store_chunks": 4},
    ),
    "experts' rows of a fitted width, in 16 bits": (
        grouped("bfloat16", "0 250 7 0 33 1", m=300, n=136, k=72),
        {"swap": True, "block_m": 152, "overlap": True, "store_chunks": 8, "num_stages": 3},
    ),
    "a fitted width in layout nn": (
        grouped("bfloat16", "70 0 10", m=80, layout="nn", k=128, n=200),
        {"block_n": 88, "overlap": True},
    ),
    "row scales of a fitted width": (dense("fp8_row", m=70, n=328, out_dtype="float32"), {"block_n": 24}),
    "one piece that straddles, with multicast": (
        dense("fp8_block", m=100, n=568, k=272, twist="with_nan_around_scales"),
        {"block_m": 64, "consumers": 1, "block_n": 160, "store_chunks": 8, "multicast": "b"},
    ),
    "one wide piece of row scales": (dense("fp8_row", m=70, n=328, bias=True), {"block_n": 184, "store_chunks": 4}),
    "experts' rows by multicast": (
        grouped("bfloat16", "0 150 7", m=160, n=120, k=200),
        {"swap": True, "block_m": 104, "block_n": 64, "consumers": 1, "multicast": "a"},
    ),
    "more experts than lanes": (
        grouped("fp8_block", experts=300, m=12, n=24, rows=""),
        {"block_m": 64, "consumers": 1, "block_n": 32},
    ),
    "all experts empty": (grouped("fp8_block", "0 0 0 0"), {}),
}


def check(case, changes, priorities, sm_count=2):
    space = case.space(small_device("sm_90", sm_count))
    with emulating(hopper, "hopper_scaled_matmul", FittedHopper, priorities, space.device):
        check_scaled(space, USUAL | changes)


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right(name):
    check(*CASES[name], random.Random(name).sample(ACTORS, len(ACTORS)))


@pytest.mark.parametrize("slowest", [0, "small copies"])
def test_swapped_scales_are_read_before_their_stage_is_released(slowest):
    priorities = [*(actor for actor in reversed(ACTORS) if actor != slowest), slowest]
    check(dense("fp8_block", m=70, n=64, k=400), {"swap": True, "block_n": 64, "consumers": 1}, priorities)


@pytest.mark.parametrize("slowest", [0, 1, 2, 3, *FittedHopper.engines])
def test_the_barriers_hold_whoever_is_slowest(slowest):
    """One program has a whole tile, one that leaves the second consumer no rows, and one that overhangs."""
    priorities = [*(actor for actor in reversed(ACTORS) if actor != slowest), slowest]
    check(grouped("fp8_block", "129 0 70", m=199, n=32, k=272), {"block_n": 32}, priorities, sm_count=1)


def test_a_column_major_output_is_refused():
    space = grouped("bfloat16", "40 40", m=80, n=72).space(small_device("sm_90", 2))
    inputs = space.kernel.inputs(space.problem, torch.device("cpu"))
    with pytest.raises(ValueError, match="row-major"):
        space.kernel.launch(space.problem, USUAL, torch.empty(72, 80, dtype=torch.bfloat16).T, *inputs)
