"""The launcher, source and PTX of Hopper's kernel for 4-bit weights, on the emulator."""

import random

import pytest
from support.cases.scaled import dense, grouped
from support.emulator.decoding import DecodingHopper
from support.emulator.launch import check_scaled, emulating, small_device

from warptune.kernels.scaled.weight_only import launch

ACTORS = [0, 1, 2, 3, *DecodingHopper.engines]
USUAL = {
    "implementation": "weight_only",
    "block_m": 16,
    "block_n": 64,
    "num_stages": 2,
    "consumer_registers": 232,
    "group_m": 4,
    "split_k": 1,
    "store": "direct",
    "store_chunks": 1,
}
SMALL = {"m": 9, "n": 40, "k": 136}
TWO = {"block_n": 128}
CASES = {
    "groups of 128, with bias": (dense("int4", **SMALL, bias=True), {}),
    "groups of 64 with zero points, in float16": (
        dense("int4", **SMALL, group_size=64, zero_points=True, a_dtype="float16"),
        {},
    ),
    "groups of 32 with zero points, and an odd n": (
        dense("int4", m=1, n=71, k=168, group_size=32, zero_points=True),
        TWO,
    ),
    "groups of 128 with zero points": (dense("int4", **SMALL, zero_points=True), {}),
    "groups of 32 in float16": (dense("int4", **SMALL, group_size=32, a_dtype="float16"), {}),
    "mxfp4": (dense("mxfp4_weights", **SMALL), {}),
    "mxfp4 in float16": (dense("mxfp4_weights", **SMALL, a_dtype="float16"), {}),
    "three consumers, stored by TMA": (
        dense("int4", m=70, n=136, k=136),
        {"block_m": 80, "block_n": 144, "consumer_registers": 152, "store": "tma", "store_chunks": 2},
    ),
    "a tile's steps shared by three": (dense("int4", m=9, n=72, k=512), TWO | {"split_k": 4}),
    "shares that span two tiles, and whole tiles after": (
        dense("int4", m=3, n=72, k=384),
        {"block_n": 16, "split_k": 2, "num_stages": 3},
    ),
    "experts of several widths, streamed": (
        grouped("int4", "0 83 1 0 20", m=110, n=24, k=136, zero_points=True),
        {"block_m": 80, "split_k": 2},
    ),
    "all experts empty": (grouped("mxfp4_weights", "0 0 0 0"), {"split_k": 2}),
}


def check(case, changes, priorities):
    space = case.space(small_device("sm_90", 3))
    with emulating(launch, "weight_only_matmul", DecodingHopper, priorities, space.device):
        check_scaled(space, USUAL | changes)


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right(name):
    check(*CASES[name], random.Random(name).sample(ACTORS, len(ACTORS)))


@pytest.mark.parametrize("slowest", [0, 2, *DecodingHopper.engines])
def test_the_barriers_hold_whoever_is_slowest(slowest):
    priorities = [*(actor for actor in reversed(ACTORS) if actor != slowest), slowest]
    check(dense("int4", m=2, n=72, k=392), TWO, priorities)
