"""The launcher and source of the scaled and grouped matmul for Blackwell, on the emulator. It has no CTA pairs."""

import random

import pytest
from support.cases.scaled import dense, grouped
from support.emulator.blackwell import ScaledBlackwell
from support.emulator.launch import check_scaled, emulating, small_device

from warptune.kernels.scaled.blackwell import launch as blackwell

ACTORS = [0, 1, 2, *ScaledBlackwell.engines]
USUAL = {
    "implementation": "blackwell",
    "block_m": 128,
    "block_n": 128,
    "block_k": 128,
    "k_tiles": 1,
    "num_stages": 2,
    "swizzle": 128,
    "accumulator_stages": 2,
    "group_m": 4,
    "store": "tma",
    "store_columns": 32,
}
NAN_AROUND = {"twist": "with_nan_around_scales"}
EXTREMES = {"twist": "with_bytes_0_and_255"}
CASES = {
    "block scales of two blocks of columns": (dense("fp8_block", m=70, k=272, bias=True), {"block_n": 256}),
    "NaN around block scales, a K tile past the end of k": (
        grouped("fp8_block", "0 33 1 0", m=40, k=272, **NAN_AROUND),
        {"k_tiles": 2, "store": "direct"},
    ),
    "NaN around row scales": (dense("fp8_row", n=72, out_dtype="float16", **NAN_AROUND), {"block_n": 64}),
    "NaN around swizzled scales": (grouped("mxfp8", k=256, **NAN_AROUND), {"block_n": 256, "accumulator_stages": 1}),
    "scale bytes 0 and 255 of mxfp8": (dense("mxfp8", k=256, **EXTREMES), {}),
    "scale bytes 0 and 255 of mxfp4": (grouped("mxfp4", "0 0 100 40", k=384, **EXTREMES), {"block_k": 256}),
    "scale bytes 0 and 255 of nvfp4": (dense("nvfp4", k=320, **EXTREMES), {"k_tiles": 2, "swizzle": 64}),
    "a tensor scale for each expert": (
        grouped("nvfp4", "3 0 70 0", k=128, twist="with_a_tensor_scale_for_each_expert"),
        {"block_k": 64, "swizzle": 32},
    ),
    "layout nn of mxfp8": (dense("mxfp8", layout="nn", k=368), {"store_columns": 64}),
    "layout nn of experts": (grouped("bfloat16", layout="nn", k=256, n=72), {"block_k": 64, "k_tiles": 2}),
    "more experts than a warp has lanes": (grouped("float16", "0 " * 31 + "2 0 3", m=5, n=8), {"block_k": 64}),
    "all experts empty": (grouped("fp8_block", "0 0 0 0"), {}),
}


def check(case, changes, priorities, sm_count=2):
    space = case.space(small_device("sm_100", sm_count))
    with emulating(blackwell, "blackwell_matmul", ScaledBlackwell, priorities, space.device):
        check_scaled(space, USUAL | changes)


def with_slowest(slowest):
    return [*(actor for actor in ACTORS if actor != slowest), slowest]


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right(name):
    check(*CASES[name], random.Random(name).sample(ACTORS, len(ACTORS)))


@pytest.mark.parametrize("k_tiles", [1, 2])
def test_no_commit_is_in_flight_when_the_program_ends(k_tiles):
    check(dense("fp8_block", m=5, n=8, k=256), {"k_tiles": k_tiles}, with_slowest("products"))


@pytest.mark.parametrize("slowest", ACTORS)
@pytest.mark.parametrize("format", ["fp8_block", "mxfp8"])
def test_the_barriers_hold_whoever_is_slowest(format, slowest):
    """One program has three tiles, so both rings go round."""
    check(grouped(format, "129 0 70", m=199, n=32, k=384), {}, with_slowest(slowest), sm_count=1)


@pytest.mark.parametrize("slowest", [0, "products"])
def test_a_stage_may_have_more_k_tiles_than_there_are_accumulators(slowest):
    check(dense("fp8_block", m=5, n=8, k=400), {"k_tiles": 2, "accumulator_stages": 1}, with_slowest(slowest))
