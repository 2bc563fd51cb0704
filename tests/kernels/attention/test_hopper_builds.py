"""Attention for Hopper, compiled only, and the configs that it starts from."""

import random
import re
import subprocess

import pytest
import triton
from support.cases.matmul_builds import PINNED, built

from warptune.kernels.attention import suites
from warptune.kernels.attention.hopper import configs, tiling
from warptune.kernels.attention.hopper.estimate import L2_BYTES, band_bytes
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.compile import dry_run, resources_of

DEVICE = nominal_device("sm_90")
RELEASED = {
    "implementation": "hopper", "consumers": 2, "block_n": 128, "num_stages": 2, "q_stages": 2, "swizzle": 128,
    "overlap": False, "hold_q": True, "persistent": True, "order": "paired", "band": 1,
}  # fmt: skip


@pytest.fixture(scope="module")
def space_of():
    kernel, sizes = Registry().get("attention"), {"batch": 4, "heads": 32, "q_len": 4096, "kv_len": 4096}
    return lambda **fields: Space(kernel, parse_problem(kernel, sizes | fields), DEVICE)


def sass_of(binary):
    cubin = next(path for name, path in binary.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.compiles
@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 128, "causal": True, "kv_heads": 8},
        {"head_dim": 64, "packed": True, "sinks": True, "lse": True, "dtype": "float16"},
        {"head_dim": 256, "softcap": 50.0, "left_padding": True, "lengths": True, "window": 99},
    ],
    ids=str,
)
@pytest.mark.matrix(keep="causal")
def test_a_defaults_products_run_back_to_back_within_its_budget(space_of, fields):
    space = space_of(**fields)
    binary = built(space, config := space.default())
    resources, sass = resources_of([binary]), sass_of(binary)
    assert resources.shared_bytes <= tiling.shared_bytes(space.problem, config)
    assert not re.search(r"cvt\.rn\.b?f16\.f32", binary.asm["ptx"])  # ptxas would not always join two of these into one
    assert "UTMALDG.5D" in sass
    assert ("MUFU.TANH" in sass) == ("softcap" in fields)
    if PINNED:
        assert resources.spills == 0
        # The first scores, the loop's two products, those between two tiles, and the last output.
        assert sass.count("WARPGROUP.DEPBAR") == 6 * (1 + (config["consumers"] == 3))
        # Where ptxas takes a branch for divergent, it moves each descriptor to a uniform register on its own.
        assert sass.count("R2UR") < sass.count("HGMMA")


@pytest.mark.compiles
def test_one_build_serves_all_sizes_heads_and_splits(space_of):
    sizes = [{"batch": 1, "heads": 1, "q_len": 1, "kv_len": 1}, {"heads": 28, "kv_heads": 4, "q_len": 77}, {}]
    config, builds = RELEASED | {"consumers": 1, "block_n": 32}, set()
    for fields, splits in zip(sizes, (1, 3, 1), strict=True):
        space = space_of(head_dim=32, **fields)
        changed = space.upgraded(config) | {"splits": splits, "pack_heads": True, "band": 2**splits}
        builds.add(dry_run(space.kernel, space.problem, changed, DEVICE)[0].hash)
    assert len(builds) == 1


def test_a_released_config_is_still_legal(space_of):
    assert space_of(head_dim=128, causal=True).rejects(RELEASED) is None


@pytest.mark.parametrize(
    ("fields", "changes", "reason"),
    [
        ({"page_size": 16}, {}, "paged"),
        ({"kv_dtype": "float8_e4m3fn"}, {}, "FP8"),
        ({"head_dim": 512}, {}, "registers"),
        ({"head_dim": 80}, {"sum_by_mma": True}, "whole strips"),
        ({}, {"splits": 32}, "partial sums"),
    ],
    ids=str,
)
def test_what_it_cannot_run_is_refused_with_the_reason(space_of, fields, changes, reason):
    assert reason in space_of(**{"head_dim": 128} | fields).rejects(RELEASED | changes)


@pytest.mark.parametrize(
    ("fields", "default"),
    [
        ({}, "hopper"),
        ({"q_len": 1}, "portable"),
        ({"page_size": 64}, "portable"),
        ({"q_len": 8, "kv_heads": 8}, "portable"),
        ({"batch": 1, "q_len": 64, "window": 128}, "hopper"),
    ],
    ids=str,
)
def test_it_is_the_default_only_where_it_suits(space_of, fields, default):
    assert space_of(head_dim=128, **fields).default()["implementation"] == default


def test_a_default_with_long_keys_fills_most_sms(space_of):
    for q_len in 64, 200, 576:
        space = space_of(batch=1, heads=8, q_len=q_len, kv_len=131072, head_dim=64)
        assert tiling.tile_count(space.problem, space.default()) > 0.8 * DEVICE.sm_count


@pytest.mark.parametrize(("heads", "q_len"), [(71, 1), (53, 1), (37, 3)])
def test_few_queries_of_a_group_that_packs_badly_stay_portable(space_of, heads, q_len):
    space = space_of(batch=64, heads=heads, kv_heads=1, q_len=q_len, kv_len=8192, head_dim=64, causal=True)
    assert space.default()["implementation"] == "portable"


def test_a_lone_consumer_of_a_wide_head_has_three_stages(space_of):
    default = space_of(batch=2, heads=8, kv_heads=4, q_len=26, kv_len=4103, head_dim=256, causal=True).default()
    assert [default[name] for name in ("consumers", "block_n", "num_stages")] == [1, 64, 3]


@pytest.mark.parametrize("kv_len", [4000, 7544, 16000])
def test_even_tiles_that_nearly_fill_their_last_wave_are_not_split(space_of, kv_len):
    space = space_of(batch=2, heads=64, kv_heads=8, q_len=248, kv_len=kv_len, head_dim=128, causal=True)
    assert tiling.tile_count(space.problem, space.default()) == 256


def test_any_size_starts_from_legal_configs_whose_bands_fit_the_l2_and_whose_build_follows_their_consumers(space_of):
    chance, at_run_time = random.Random(0), dict.fromkeys(("pack_heads", "splits", "band"))
    for head_dim in range(32, 257, 8):
        builds = {}
        for fields in chance.sample(suites.drawn(head_dim), 8):
            space = space_of(**fields | {"head_dim": head_dim})
            starts = list(configs.starts(space.problem, DEVICE))
            assert bool(starts) == (space.problem.q_len * space.problem.group > 32)
            assert not any(space.rejects(config) or space.skips(config) for config in starts)
            for default in starts[:1]:
                assert default["band"] == 1 or band_bytes(space.problem, default) <= L2_BYTES
                assert builds.setdefault(default["consumers"], default | at_run_time) == default | at_run_time
