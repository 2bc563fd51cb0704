"""The scaled and grouped matmul for Hopper, compiled only."""

import random
import re
from functools import partial

import pytest
from support.cases.matmul_builds import PINNED, built, drawn, serialises_products
from support.cases.scaled import large_space, registry

from warptune.kernels.scaled.hopper import configs
from warptune.tuner.compile import resources_of

pytestmark = pytest.mark.compiles


space_of = partial(large_space, "sm_90")


def first_start(space):
    return next(config for config in space.starts if config["implementation"] == "hopper")


def arrivals(code):
    return sorted(set(map(int, re.findall(r"mbarrier\.init.*, (\d+);", code))))


@pytest.mark.parametrize(
    ("name", "fields", "product"),
    [
        ("fp8_block", {}, "m64n128k32.f32.e4m3"),
        ("fp8_block", {"experts": 128, "m": 256}, "m64n16k32.f32.e4m3"),
        ("fp8_row", {"m": 64, "bias": True}, "k32.f32.e4m3"),
        ("bfloat16", {"experts": 8, "m": 16384, "layout": "nn"}, "m64n256k16.f32.bf16"),
    ],
    ids=str,
)
@pytest.mark.matrix(keep="m64n128k32")
def test_the_first_start_overlaps_its_products_within_its_budget(name, fields, product):
    space = space_of(name, **fields)
    binary = built(space, config := first_start(space))
    code, resources = binary.asm["ptx"], resources_of([binary])
    assert product in code
    assert resources.shared_bytes <= configs.shared_bytes(space.problem, config)
    assert not PINNED or (resources.spills == 0 and not serialises_products(binary))
    # Block scales go through the ring: every lane of their warp arrives on a stage's barrier, beside the TMA's warp.
    through_ring = name == "fp8_block"
    assert (33 in arrivals(code)) == through_ring
    assert bool(re.search(r"^\s*cp\.async\.mbarrier\.arrive\.noinc", code, re.MULTILINE)) == through_ring
    # A tile that overhangs its expert's rows cannot go by TMA.
    assert ("st.global" in code) == (space.problem.grouped or config["store"] == "direct")


def test_a_tile_that_overhangs_its_expert_is_stored_in_pairs():
    space = space_of("bfloat16", experts=8)
    code = built(space, {"implementation": "hopper", "swap": False, "store": "tma"}).asm["ptx"]
    assert set(re.findall(r"st\.global\S*", code)) == {"st.global.b32"}


def test_three_swapped_consumers_have_room_for_their_scales():
    space = space_of(m=128, n=24576, k=1536)
    config = next(config for config in space.starts if config.get("consumers") == 3 and config["block_m"] == 128)
    assert not PINNED or resources_of([built(space, config)]).spills == 0


def test_sizes_that_change_the_scales_strides_share_a_build():
    config = first_start(space_of())
    assert built(space_of(m=4095, k=1536), config).hash == built(space_of(), config).hash


def test_a_tile_can_be_staged_whole_and_that_is_tried_early():
    space = space_of(k=1536)
    whole = first_start(space) | {"num_stages": 3, "store_chunks": 1}
    assert whole in space.starts[:12]
    beside_the_ring = configs.shared_bytes(space.problem, whole | {"num_stages": 0})
    assert beside_the_ring > whole["block_m"] * whole["block_n"] * 2


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.matrix
def test_a_random_config_fits_its_estimate(seed):
    space = space_of(experts=4, m=512, n=512) if seed else space_of(out_dtype="float32")
    [part] = [part for part in space.parts if part["implementation"] == ["hopper"]]
    config = drawn(space, part, random.Random(seed))
    assert built(space, config).metadata.shared <= configs.shared_bytes(space.problem, config), config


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
    assert reason in space_of(name, **fields).rejects(first_start(space_of()) | {"num_stages": 2})


@pytest.mark.parametrize(("kernel", "suite"), [("scaled_matmul", "llm"), ("grouped_matmul", "moe")])
def test_every_problem_of_a_suite_has_legal_starts(kernel, suite):
    for fields in registry().get(kernel).suites()[suite]:
        space = space_of("bfloat16" if "experts" in fields else "fp8_block", **fields)
        assert [reason for config in space.starts if (reason := space.rejects(config))] == []
        assert first_start(space) in space.starts[:2]
