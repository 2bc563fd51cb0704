"""The scaled and grouped matmul for Hopper, compiled only."""

import random
import re
import subprocess
from functools import partial

import pytest
import triton
from support.cases.matmul_builds import built, check_occupancy, drawn
from support.cases.scaled import large_space, registry

from warptune.kernels.scaled.hopper import configs

pytestmark = pytest.mark.compiles


space_of = partial(large_space, "sm_90")
TILE = {
    "implementation": "hopper",
    "block_m": 128,
    "block_n": 128,
    "k_tiles": 1,
    "num_stages": 3,
    "swap": False,
    "consumers": 2,
    "overlap": False,
    "consumer_registers": 232,
    "group_m": 4,
    "persistent": True,
    "split_k": 1,
    "store": "tma",
    "store_chunks": 1,
}


def disassembly_of(binary):
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary.metadata_group[f"{binary.name}.cubin"]]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def first_start(space):
    return next(config for config in space.starts if config["implementation"] == "hopper")


@pytest.mark.parametrize(
    ("name", "fields", "product"),
    [
        ("fp8_block", {}, "k32.f32.e4m3"),
        ("fp8_block", {"experts": 128, "m": 256}, "m64n8k32.f32.e4m3"),
        ("fp8_row", {"m": 64, "bias": True}, "k32.f32.e4m3"),
        ("fp8_row", {}, "k32.f32.e4m3"),
        ("fp8_block", {"experts": 384, "m": 65536}, "k32.f32.e4m3"),
        ("bfloat16", {"experts": 8, "m": 16384, "layout": "nn"}, "k16.f32.bf16"),
    ],
    ids=str,
)
@pytest.mark.matrix(keep="fp8_block-{}")
def test_the_first_start_overlaps_its_products_within_its_budget(name, fields, product):
    space = space_of(name, **fields)
    binary = built(space, config := first_start(space))
    code = binary.asm["ptx"]
    assert product in code
    check_occupancy(binary, configs.tile_of(space.problem, config))
    # Block scales go through the ring: every lane of their warp arrives on a stage's barrier, beside the TMA's warp.
    through_ring = name == "fp8_block"
    assert bool(re.search(r"mbarrier\.init.*, 33;", code)) == through_ring
    assert bool(re.search(r"^\s*cp\.async\.mbarrier\.arrive\.noinc", code, re.MULTILINE)) == through_ring
    # Even a tile that overhangs its expert's rows goes by TMA.
    assert ("st.global" in code) == (config["store"] == "direct")


def test_a_promotion_yields_to_the_other_consumer():
    """Bit 45 of an instruction's second word is clear where it yields."""
    words = re.findall(r"FFMA .*\n\s*/\* (0x\w+)", disassembly_of(built(space_of(), TILE)))
    assert 0.4 < sum(not int(word, 16) >> 45 & 1 for word in words) / len(words) < 0.6


def test_a_direct_store_of_a_fitted_width_goes_in_pairs():
    config = TILE | {"block_n": 40, "store": "direct"}
    assert set(re.findall(r"st\.global\S*", built(space_of("bfloat16", experts=8), config).asm["ptx"])) == {
        "st.global.b32"
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"swap": True, "block_n": 192, "consumers": 3, "consumer_registers": 160, "block_m": 128},
        {"block_n": 104},
        {"block_n": 200, "store_chunks": 2},
    ],
    ids=["three swapped consumers", "a straddling tile", "two straddling pieces"],
)
@pytest.mark.matrix(keep="three")
def test_there_are_registers_for_the_scales(changes):
    space, config = space_of(), TILE | changes
    check_occupancy(built(space, config), configs.tile_of(space.problem, config))


def test_experts_tiles_of_any_width_in_a_class_share_a_build():
    space = space_of("bfloat16", experts=8)
    assert len({built(space, TILE | {"swap": True, "block_m": width}).hash for width in (40, 48, 64)}) == 1


def test_sizes_that_change_the_scales_strides_share_a_build():
    config = TILE | {"block_n": 32}
    assert built(space_of(m=4095, k=1536), config).hash == built(space_of(), config).hash


def test_a_tile_can_be_staged_whole():
    space, whole = space_of(k=1536), TILE | {"block_n": 256}
    assert space.rejects(whole) is None
    tile = configs.tile_of(space.problem, whole)
    assert tile.shared_bytes - whole["num_stages"] * tile.stage_bytes > whole["block_m"] * whole["block_n"] * 2


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.matrix
def test_a_random_config_fits_its_estimate(seed):
    space = space_of(experts=4, m=512, n=512) if seed else space_of(out_dtype="float32")
    [part] = [part for part in space.parts if part["implementation"] == ["hopper"]]
    config = drawn(space, part, random.Random(seed))
    check_occupancy(built(space, config), configs.tile_of(space.problem, config), may_spill=True)


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("mxfp4", {}, "have no mxfp4"),
        ("fp8_block", {"layout": "nn"}, "k contiguous"),
        ("fp8_block", {"k": 4100}, "multiples of 16 bytes"),
        ("bfloat16", {"experts": 8, "layout": "nn", "k": 4104}, "next expert's weights"),
    ],
    ids=str,
)
def test_what_it_cannot_run_is_refused_with_the_reason(name, fields, reason):
    assert reason in space_of(name, **fields).rejects(TILE)


@pytest.mark.parametrize(("kernel", "suite"), [("scaled_matmul", "llm"), ("grouped_matmul", "moe")])
def test_every_problem_of_a_suite_has_legal_starts(kernel, suite):
    for fields in registry().get(kernel).suites()[suite]:
        space = space_of("bfloat16" if "experts" in fields else "fp8_block", **fields)
        assert [reason for config in space.starts if (reason := space.rejects(config))] == []
        assert first_start(space) in space.starts[:2]
