"""Hopper's kernel for 4-bit weights, compiled only, and its starting configs."""

import random
from functools import partial
from itertools import product

import pytest
from support.cases.matmul_builds import built, check_occupancy, drawn
from support.cases.scaled import large_space

from warptune.kernels.scaled.weight_only import configs

space_of = partial(large_space, "sm_90")


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("int4", {"m": 16, "zero_points": True}),
        ("int4", {"m": 256, "n": 28672, "group_size": 32, "a_dtype": "float16", "bias": True}),
        ("mxfp4_weights", {"m": 64, "experts": 32}),
    ],
    ids=str,
)
@pytest.mark.matrix(keep="zero_points")
def test_the_default_decodes_under_its_products_within_its_budget(name, fields):
    space = space_of(name, **fields)
    binary = built(space, config := space.complete({}))
    assert config["implementation"] == "weight_only"
    check_occupancy(binary, configs.tile_of(space.problem, config))


@pytest.mark.compiles
@pytest.mark.matrix
def test_a_random_config_fits_its_estimate():
    space = space_of("int4", m=24, out_dtype="float32")
    [part] = [part for part in space.parts if part["implementation"] == ["weight_only"]]
    config = drawn(space, part, random.Random(0))
    check_occupancy(built(space, config), configs.tile_of(space.problem, config), may_spill=True)


@pytest.mark.compiles
def test_sizes_widths_stages_and_splits_share_a_build():
    spaces = [space_of("int4", m=m, n=n, k=k, zero_points=True) for m, n, k in [(16, 4096, 4096), (3, 1008, 328)]]
    config = spaces[0].complete({})
    other = config | {"block_m": 8, "block_n": config["block_n"] - 16, "split_k": 1}
    assert built(spaces[0], config).hash == built(spaces[1], other).hash


@pytest.mark.parametrize("seed", range(4))
def test_any_problem_that_tma_can_load_has_a_default_that_a_search_could_try(seed):
    chance = random.Random(seed)
    for _ in range(10):
        m, n, k, experts = (round(2 ** chance.uniform(0, most)) for most in (15, 16, 12, 9))
        fields = {"m": m, "n": n, "k": 8 * k, "out_dtype": chance.choice(["bfloat16", "float32"])}
        fields |= chance.choice([{}, {"experts": experts}])
        options = chance.choice(
            [{"format": "mxfp4_weights"}, {"format": "int4", "group_size": 32, "zero_points": True}]
        )
        space = space_of(**fields | options)
        config = space.kernel.default(space.problem, space.device)
        assert (config["implementation"], space.rejects(config), space.skips(config)) == ("weight_only", None, False)


def test_the_defaults_of_all_sizes_are_five_builds():
    builds = set()
    for m, (n, k) in product([*range(1, 140, 6), 300, 1000, 8192], [(1024, 4096), (19456, 2560)]):
        space = space_of("int4", m=m, n=n, k=k)
        tile = configs.tile_of(space.problem, config := space.kernel.default(space.problem, space.device))
        builds.add(
            (tile.slabs, tile.padded, tile.programs_per_sm, config["consumer_registers"], config["store_chunks"])
        )
    assert len(builds) <= 5


def test_the_portable_kernel_takes_a_k_that_tma_cannot_load():
    space = space_of("int4", k=4100)
    assert space.complete({})["implementation"] == "portable"
    assert "multiples of 16 bytes" in space.rejects(space_of("int4").complete({}))
