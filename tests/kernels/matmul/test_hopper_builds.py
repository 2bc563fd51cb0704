"""The Hopper matmul, compiled only: the instructions that each option should bring, and what it takes of an SM."""

import random
import re
from itertools import groupby

import pytest
from support.cases.matmul_builds import PINNED, built, drawn, matmul, serialises_products, space_of

from warptune.kernels.common.wgmma import PRODUCER_REGISTERS
from warptune.kernels.core.space import config_key
from warptune.kernels.matmul.hopper import configs as hopper_budget
from warptune.tuner.compile import assembly_of, resources_of

pytestmark = pytest.mark.compiles
BASE = {
    "implementation": "hopper",
    "block_m": 64,
    "block_n": 128,
    "block_k": 64,
    "k_tiles": 1,
    "num_stages": 3,
    "swizzle": 128,
    "swap": False,
    "producers": 1,
    "consumers": 1,
    "take_turns": False,
    "overlap": True,
    "consumer_registers": 160,
    "split_k": 1,
    "store": "direct",
    "store_chunks": 1,
}
TMA_LOAD = r"cp\.async\.bulk\.tensor\.2d\.shared"
TMA_STORE = r"cp\.async\.bulk\.tensor\.2d\.global"


def ptx(problem=None, **changes):
    return assembly_of(built(space_of("sm_90", **problem or {}), BASE | changes))


def count(pattern, code):
    return len(re.findall(pattern, code))


def products(code):
    """Of one step. A tile's first step has a copy of them, which does not read the accumulators."""
    found = re.findall(r"wgmma\.mma_async\S*?\.(m\d+n\d+k\d+)", code)
    assert found[: len(found) // 2] == found[len(found) // 2 :]
    return found[: len(found) // 2]


def expected_bytes(code):
    return sorted(map(int, re.findall(r"mbarrier\.arrive\.expect_tx.*, (\d+);", code)))


def test_operands_come_by_tma_and_go_straight_to_wgmma():
    code = ptx()
    assert products(code) == ["m64n128k16"] * 4
    assert count(TMA_LOAD, code) == 2
    assert count(r"ld\.global|ldmatrix", code) == 0


def test_swapping_puts_a_small_m_on_wgmmas_narrow_side():
    assert products(ptx(swap=True, block_m=16, block_n=64)) == ["m64n16k16"] * 4


def test_a_stage_of_two_k_tiles_has_one_barrier():
    code = ptx(k_tiles=2)
    assert (len(products(code)), count(TMA_LOAD, code)) == (8, 4)
    assert expected_bytes(code) == [2 * (64 + 128) * 64 * 2]


def test_each_producer_expects_its_own_bytes():
    assert expected_bytes(ptx()) == [(64 + 128) * 64 * 2]
    assert expected_bytes(ptx(producers=2)) == [64 * 64 * 2, 128 * 64 * 2]


def test_a_narrower_swizzle_takes_more_copies():
    assert count(TMA_LOAD, ptx(swizzle=64)) == 4


def test_a_direct_store_skips_shared_memory():
    code = ptx()
    assert count(r"st\.global", code) > 0
    assert count(f"stmatrix|{TMA_STORE}", code) == 0


def test_neighbouring_columns_are_read_and_written_in_pairs():
    code = ptx({"bias": True, "residual": True})
    assert set(re.findall(r"(?:ld|st)\.global\S*", code)) == {"ld.global.b32", "st.global.b32"}


@pytest.mark.parametrize(("n", "early"), [(4096, True), (4097, False)])
def test_a_bias_in_pairs_is_loaded_while_the_first_products_run(n, early):
    found = re.findall(r"wgmma\.mma_async|ld\.global", ptx({"bias": True, "n": n}))
    assert ([name for name, _ in groupby(found)] == ["wgmma.mma_async", "ld.global", "wgmma.mma_async"]) == early


@pytest.mark.parametrize("swap", [False, True])
def test_a_tma_store_goes_through_stmatrix_in_chunks(swap):
    code = ptx(store="tma", store_chunks=4, swap=swap, block_m=64, block_n=64)
    assert count(r"stmatrix\S*\.trans" if swap else r"stmatrix\S*x4\.shared", code) == 4
    assert (count(TMA_STORE, code), count(r"st\.global", code)) == (4, 0)


@pytest.mark.parametrize("registers", [104, 232])
def test_the_producers_hand_their_registers_to_the_consumers(registers):
    code = ptx(consumers=2, block_m=128, consumer_registers=registers)
    counts = set(map(int, re.findall(r"setmaxnreg\S+\s+(\d+);", code)))
    assert {PRODUCER_REGISTERS.value, registers} <= counts


@pytest.mark.parametrize(("turns", "readers"), [(False, 2), (True, 1)])
def test_a_stage_is_empty_once_all_its_readers_have_released_it(turns, readers):
    code = ptx(consumers=2, block_m=128, block_n=64, take_turns=turns, persistent=True, producers=2)
    arrivals = list(map(int, re.findall(r"mbarrier\.init.*, (\d+);", code)))
    assert arrivals[:6] == [2] * 3 + [readers] * 3


def test_all_warps_of_a_consumer_are_done_with_a_stage_before_one_thread_releases_it():
    """The compiler puts that barrier in, and nothing in the source asks for it."""
    steps = re.findall(r"wgmma\.wait_group|bar(?:rier)?\.sync|mbarrier\.arrive\.(?!expect)", ptx())
    before_release = [steps[place - 1] for place, step in enumerate(steps) if step.startswith("mbarrier")]
    assert before_release
    assert all(step.endswith(".sync") for step in before_release)


@pytest.mark.parametrize(("overlap", "pending"), [(True, {0, 2}), (False, {0})])
def test_with_overlap_a_stages_products_are_left_running(overlap, pending):
    assert set(map(int, re.findall(r"wgmma\.wait_group\S*\s+(\d+)", ptx(k_tiles=2, overlap=overlap)))) == pending


@pytest.mark.parametrize(
    ("fields", "swap"), [({}, False), ({}, True), ({"n": 4097}, False), ({"epilogue": "split_heads"}, False)], ids=str
)
def test_a_direct_store_does_not_make_the_assembler_run_each_product_alone(fields, swap):
    assert not serialises_products(built(space_of("sm_90", **fields), BASE | {"swap": swap}))


def test_split_k_adds_no_floats_atomically():
    atomics = re.findall(r"\b(?:atom|red)\.\S+", ptx(split_k=2))
    assert atomics
    assert all("acq_rel" in atomic and atomic.endswith(("u32", "s32")) for atomic in atomics)


def check_budget(space, config, may_spill=False):
    resources = resources_of([built(space, config)])
    assert resources.shared_bytes <= hopper_budget.shared_bytes(space.problem, config), (space.problem, config)
    assert may_spill or not PINNED or resources.spills == 0, (space.problem, config)


def is_hopper(config):
    return config["implementation"] == "hopper"


@pytest.mark.parametrize("suite", ["llm", "fused"])
@pytest.mark.matrix
def test_the_defaults_fit_their_estimate_and_do_not_spill(suite):
    for fields in matmul().suites()[suite]:
        space = space_of("sm_90", **fields)
        check_budget(space, next(filter(is_hopper, space.starts)))


@pytest.mark.parametrize("m", [16, 4096])
@pytest.mark.matrix
def test_the_starts_fit_their_estimate_and_do_not_spill(m):
    space = space_of("sm_90", m=m)
    tiles = ("block_m", "block_n", "consumers", "take_turns")
    first_of_each = {config_key({n: c[n] for n in tiles}): c for c in reversed(space.starts) if is_hopper(c)}
    assert len(first_of_each) > 1
    for config in first_of_each.values():
        check_budget(space, config)


@pytest.mark.parametrize(
    "fields",
    [
        {"epilogue": "relu", "scale": True, "layout": "tn"},
        {"epilogue": "gelu_tanh", "layout": "nn"},
        {"epilogue": "silu", "residual": True},
        {"out_dtype": "float32"},
        {"epilogue": "causal_softcap"},
        {"epilogue": "split_heads"},
    ],
    ids=str,
)
@pytest.mark.matrix(keep="gelu_tanh")
def test_the_default_with_an_epilogue_fits_its_estimate_and_does_not_spill(fields):
    space = space_of("sm_90", **fields)
    check_budget(space, space.default())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.matrix(keep="0")
def test_a_random_config_fits_its_estimate(seed):
    chance = random.Random(seed)
    options = chance.choice([{}, {"residual": True}, {"epilogue": "swiglu"}, {"out_dtype": "float32"}])
    space = space_of("sm_90", m=chance.choice([64, 4096]), layout=chance.choice(["nt", "nn", "tn", "tt"]), **options)
    [part] = [part for part in space.parts if part["implementation"] == ["hopper"]]
    check_budget(space, drawn(space, part, chance), may_spill=True)


def test_no_barrier_goes_unused():
    """Triton would give its memory to split-K's arrival count, without invalidating it."""
    assert ptx(split_k=2).count("mbarrier.init") == 2 * BASE["num_stages"]
