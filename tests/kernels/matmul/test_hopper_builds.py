"""The Hopper matmul, compiled only: the instructions that each option should bring, and what it takes of an SM."""

import random
import re

import pytest
from support.cases.matmul_builds import built, check_occupancy, drawn, matmul, serialises_products, space_of

from warptune.kernels.common.wgmma import PRODUCER_REGISTERS
from warptune.kernels.matmul.hopper.configs import tile_of
from warptune.tuner.compile import assembly_of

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
    "persistent": False,
    "split_k": 1,
    "store": "direct",
    "store_chunks": 1,
}
TMA_LOAD = r"cp\.async\.bulk\.tensor\.2d\.shared"
TMA_STORE = r"cp\.async\.bulk\.tensor\.4d\.global"


def ptx(problem=None, **changes):
    return assembly_of(built(space_of("sm_90", **problem or {}), BASE | changes))


def count(pattern, code):
    return len(re.findall(pattern, code))


def products(code, width=128):
    """Of one step, in the case for a width."""
    return re.findall(rf"wgmma\.mma_async\S*?\.(m\d+n{width}k\d+)", code)


def test_operands_come_by_tma_and_go_straight_to_wgmma():
    code = ptx()
    assert products(code) == ["m64n128k16"] * 4
    assert count(TMA_LOAD, code) == 2
    assert count(r"ld\.global|ldmatrix", code) == 0


def test_multicast_launches_pairs_and_loads_one_operand_for_both():
    binary = built(space_of("sm_90", m=256, n=256), BASE | {"multicast": "b", "group_m": 4})
    assert binary.packed_metadata[1] == 2
    assert (count(TMA_LOAD, binary.asm["ptx"]), count("multicast::cluster", binary.asm["ptx"])) == (2, 1)


def test_swapping_puts_a_small_m_on_wgmmas_narrow_side():
    assert products(ptx(swap=True, block_m=16, block_n=64), 16) == ["m64n16k16"] * 4


def test_a_stage_of_two_k_tiles_has_one_barrier():
    code = ptx(k_tiles=2)
    assert (len(products(code)), count(TMA_LOAD, code)) == (8, 4)
    assert count("expect_tx", code) == 1


def test_each_producer_expects_its_own_bytes():
    assert count("expect_tx", ptx(producers=2)) == 2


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
def test_a_bias_in_pairs_is_loaded_before_the_products(n, early):
    assert (re.search(r"wgmma\.mma_async|ld\.global", ptx({"bias": True, "n": n}))[0] == "ld.global") == early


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


@pytest.mark.parametrize(("overlap", "pending"), [(True, {0, 1}), (False, {0})])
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
    check_occupancy(built(space, config), tile_of(space.problem, config), may_spill)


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
    tiles = [(tile_of(space.problem, config), config) for config in reversed(space.starts) if is_hopper(config)]
    first_of_each = {(tile.rows, tile.padded, tile.slabs, c["consumers"], c["swap"]): c for tile, c in tiles}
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


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.matrix(keep="False")
def test_the_stages_leave_room_for_an_epilogue_that_reduces_across_warps(swap):
    space = space_of("sm_90", epilogue="add_up")
    config = BASE | {"swap": swap, "block_m": 128, "consumers": 2, "consumer_registers": 232}
    check_budget(space, space.complete(config), may_spill=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.matrix(keep="0")
def test_a_random_config_fits_its_estimate(seed):
    chance = random.Random(seed)
    options = chance.choice([{}, {"residual": True}, {"epilogue": "swiglu"}, {"out_dtype": "float32"}])
    space = space_of("sm_90", m=chance.choice([64, 4096]), layout=chance.choice(["nt", "nn", "tn", "tt"]), **options)
    [part] = [part for part in space.parts if part["implementation"] == ["hopper"]]
    check_budget(space, drawn(space, part, chance), may_spill=True)


@pytest.mark.parametrize("swap", [False, True])
def test_the_widths_of_a_class_share_a_build_and_each_has_its_own_boxes(swap):
    """So do all numbers of stages, as long as the same number of programs fits in an SM."""
    sizes = {"m": 8200, "n": 8200}
    space, config = space_of("sm_90", **sizes), BASE | {"swap": swap, "block_n": 64, "consumer_registers": 232}
    binaries = {
        width: built(space, config | {"block_m" if swap else "block_n": width, "num_stages": stages})
        for width, stages in ((40, 2), (48, 5), (56, 3), (64, 4))
    }
    assert len({id(binary.asm) for binary in binaries.values()}) == 1  # It is read once, too.
    for width, binary in binaries.items():
        boxes = [each["block_size"] for each in binary.metadata.tensordesc_meta]
        assert boxes == [[64, 64], [width, 64]][:: -1 if swap else 1]
        assert products(binary.asm["ptx"], width) == [f"m64n{width}k16"] * 4
