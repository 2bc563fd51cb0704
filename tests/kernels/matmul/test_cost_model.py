"""What the cost model chooses for sizes that nobody tuned."""

import random

import pytest

from warptune.kernels.common.cost_model import CostModel, Product
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.matmul import Matmul
from warptune.kernels.matmul.hopper import configs
from warptune.kernels.models.public import PROJECTIONS

DEVICE, KERNEL = nominal_device("sm_90"), Matmul()


def default(**fields):
    return next(configs.starts(KERNEL.Problem(**fields), DEVICE))


@pytest.mark.parametrize("seed", range(4))
def test_any_size_has_a_legal_start(seed):
    chance = random.Random(seed)
    for _ in range(40):
        m, n, k = (round(2 ** chance.uniform(0, 13)) * chance.choice([1, 16]) for _ in range(3))
        options = chance.choice([{}, {"out_dtype": "float32"}, {"epilogue": "swiglu"}, {"residual": True}])
        problem = KERNEL.Problem(m=m, n=2 * n, k=k, layout=chance.choice(["nt", "nn", "tn", "tt"]), **options)
        assert Space(KERNEL, problem, DEVICE).rejects(next(configs.starts(problem, DEVICE))) is None, problem


@pytest.mark.parametrize("format", ["bfloat16", "fp8_block"])
@pytest.mark.parametrize("experts", [1, 2, 8])
def test_narrow_experts_have_a_hopper_default_at_every_m(experts, format):
    kernel = Registry().get("grouped_matmul")
    for m in range(1, 600, 4):
        problem = kernel.Problem(experts=experts, m=m, n=128, k=1024, format=format)
        assert kernel.default(problem, DEVICE)["implementation"] == "hopper", m


@pytest.mark.parametrize("m", [777, 1059, 1500, 2300, 5001])
def test_the_tiles_fill_their_waves(m):
    config = default(m=m, n=4096, k=4096)
    waves = ceil_div(ceil_div(m, config["block_m"]) * ceil_div(4096, config["block_n"]), DEVICE.sm_count)
    assert m * 4096 > 0.9 * waves * DEVICE.sm_count * config["block_m"] * config["block_n"]


def test_a_models_projections_share_few_builds():
    builds = set()
    for shape in PROJECTIONS["llama-3-8b"]:
        for m in (*range(3, 300, 7), *range(300, 8193, 131)):
            config = default(m=m, **shape)
            tile = configs.tile_of(KERNEL.Problem(m=m, **shape), config)
            builds.add((tile.height, tile.padded, *map(config.get, ("swap", "take_turns", "split_k", "k_tiles"))))
    assert 10 < len(builds) <= 64


@pytest.mark.parametrize("swaps", [(True, False), (False, True)])
def test_a_tie_goes_to_the_earlier_shape(swaps):
    model = CostModel(Product(750, 6144, 64), DEVICE)
    first, second, *_ = model.ranked([(swap, 192, 3, False, 192) for swap in swaps])
    assert model.total(first) == model.total(second)
    assert (first.swap, second.swap) == swaps


def test_only_rows_between_cache_lines_get_multicast():
    assert default(m=3000, n=3000, k=3000)["multicast"] != "none"
    assert default(m=3000, n=3000, k=3008)["multicast"] == "none"


def test_a_short_product_with_unaligned_rows_defaults_to_portable():
    for n, k, implementation in (30001, 512, "portable"), (30000, 512, "hopper"), (30001, 4096, "hopper"):
        assert KERNEL.default(KERNEL.Problem(m=500, n=n, k=k), DEVICE)["implementation"] == implementation


def test_an_output_that_tma_cannot_store_has_no_estimate():
    for n, estimated in (50257, False), (50264, True):
        fields = {"m": 777, "n": n, "k": 768}
        assert (KERNEL.estimate(KERNEL.Problem(**fields), default(**fields), DEVICE) is not None) == estimated
