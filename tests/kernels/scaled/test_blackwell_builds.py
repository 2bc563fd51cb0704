"""The Blackwell kernel, compiled only: its instructions, its barriers, its budgets, and where it finds its scales."""

import re
from types import SimpleNamespace

import pytest
import torch
from support.cases.matmul_builds import PINNED, built
from torch.nn.functional import pad

from warptune.kernels.common import compat
from warptune.kernels.common.tensor_memory import scales_by_row
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.scaled.blackwell import configs
from warptune.kernels.scaled.blackwell import launch as blackwell
from warptune.kernels.scaled.kernel import GroupedMatmul, ScaledMatmul
from warptune.tuner.compile import assembly_of, resources_of

pytestmark = pytest.mark.compiles
BASE = {
    "implementation": "blackwell",
    "block_m": 128,
    "block_n": 128,
    "block_k": 128,
    "k_tiles": 1,
    "num_stages": 3,
    "swizzle": 128,
    "accumulator_stages": 2,
    "group_m": 8,
    "store": "tma",
    "store_columns": 64,
}
TMA_STORE = r"cp\.async\.bulk\.tensor\.2d\.global"
SCALES_COPY = r"tcgen05\.cp\S*32x128b"


def space_of(format, target="sm_100", **fields):
    kernel = GroupedMatmul() if "experts" in fields else ScaledMatmul()
    problem = parse_problem(kernel, {"m": 4096, "n": 4096, "k": 4096, "format": format} | fields)
    return Space(kernel, problem, nominal_device(target))


def ptx(space, **changes):
    """Every build is also held to its estimates."""
    config = BASE | changes
    binary = built(space, config)
    estimate = configs.shared_bytes(space.problem, config)
    assert estimate - 2048 <= binary.metadata.shared <= estimate, config
    columns = configs.tensor_memory_columns(space.problem, config)
    assert columns <= binary.metadata.tmem_size < 2 * columns, config  # it is allocated in powers of two
    return assembly_of(binary)


def count(pattern, code):
    return len(re.findall(pattern, code))


def products(code):
    return re.findall(r"tcgen05\.mma\.cta_group::\d\.kind::(\w+(?:\.block_scale)?)", code)


def arrivals(code):
    """Of the operands' full and empty barriers, then the accumulators'."""
    return list(map(int, re.findall(r"mbarrier\.init.*, (\d+);", code)))


def expected_bytes(code):
    [size] = re.findall(r"mbarrier\.arrive\.expect_tx.*, (\d+);", code)
    return int(size)


@pytest.mark.parametrize(
    ("format", "kind", "row_bytes", "scale_tiles"),
    [
        ("mxfp8", "mxf8f6f4.block_scale", 128, 2),
        ("mxfp4", "mxf4.block_scale", 64, 2),
        ("nvfp4", "mxf4nvf4.block_scale", 64, 4),
        ("fp8_row", "f8f6f4", 128, 0),
        ("fp8_block", "f8f6f4", 128, 0),
        ("bfloat16", "f16", 256, 0),
    ],
)
@pytest.mark.matrix(keep="mxfp8|fp8_block")
def test_each_format_has_its_instruction_and_its_scales_travel_with_their_tiles(format, kind, row_bytes, scale_tiles):
    code = ptx(space_of(format, experts=8) if format == "bfloat16" else space_of(format))
    assert products(code) == [kind] * (row_bytes // 32)
    assert count(SCALES_COPY, code) == scale_tiles
    assert expected_bytes(code) == 2 * 128 * row_bytes + 512 * scale_tiles


def test_a_dense_block_scaled_product_takes_nothing_through_registers():
    code = ptx(space_of("mxfp8"))
    assert count(r"ld\.global|st\.global|tcgen05\.st|ldmatrix", code) == 0
    assert count(TMA_STORE, code) == 2


def test_only_a_grouped_product_stores_some_tiles_with_a_mask():
    code = ptx(space_of("mxfp8", experts=8))
    assert count(TMA_STORE, code) == 2
    assert count(r"@%p\d+ st\.global", code) == count(r"st\.global", code) > 0


@pytest.mark.parametrize(("format", "commits"), [("mxfp8", 2), ("fp8_block", 3)])
def test_a_stage_of_two_k_tiles_is_released_once_and_only_promotion_publishes_both(format, commits):
    code = ptx(space_of(format), k_tiles=2)
    assert (len(products(code)), count(r"tcgen05\.commit", code)) == (8, commits)
    assert arrivals(code) == [1] * (2 * 3 + 2 * 2)


@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
def test_all_warps_have_read_an_accumulator_before_one_thread_releases_it(format):
    """The compiler puts the wait and the barrier in, and nothing in the source asks for them."""
    code = ptx(space_of(format))
    steps = re.findall(r"tcgen05\.ld|tcgen05\.wait::ld|bar\.sync|mbarrier\.arrive\.(?!expect)", code)
    [release] = [place for place, step in enumerate(steps) if step.startswith("mbarrier")]
    assert steps[release - 2 : release] == ["tcgen05.wait::ld", "bar.sync"]


@pytest.mark.parametrize(("layout", "flag"), [("nt", 0), ("nn", 1)])
def test_the_matrix_unit_is_told_how_b_is_stored(layout, flag):
    code = ptx(space_of("mxfp8", layout=layout))
    register = re.search(r"tcgen05\.mma\S+ \[[^]]+\], %\w+, %\w+, (%\w+)", code)[1]
    instruction = int(re.search(rf"mov\.b32\s+{register}, (-?\d+);", code)[1])
    assert instruction >> 15 & 0b11 == flag << 1  # bit 15 transposes A, and bit 16 B


@pytest.mark.parametrize(
    ("format", "fields"),
    [("fp8_block", {"experts": 32}), ("fp8_row", {"bias": True}), ("nvfp4", {"out_dtype": "float32"})],
    ids=str,
)
@pytest.mark.matrix
def test_the_first_start_fits_its_estimates_and_does_not_spill(format, fields):
    space = space_of(format, **fields)
    config = configs.starts(space.problem, space.device)[0]
    ptx(space, **config)
    assert not PINNED or resources_of([built(space, config)]).spills == 0


def test_a_narrow_swizzle_takes_more_copies_and_a_direct_store_no_shared_memory():
    code = ptx(space_of("fp8_row"), block_n=64, swizzle=64, store="direct", accumulator_stages=3)
    assert (count(r"cp\.async\.bulk\.tensor\.2d\.shared", code), count(TMA_STORE, code)) == (4, 0)


@pytest.mark.parametrize(("block_m", "pairs", "multicasts"), [(256, 1, 1), (512, 2, 2)])
def test_a_pair_shares_b_and_a_cluster_loads_it_once_or_this_triton_refuses_them(block_m, pairs, multicasts):
    if not compat.HAS_CTA_PAIRS:
        assert "Triton 3.9" in space_of("mxfp8").rejects(BASE | {"block_m": block_m})
        return
    code = ptx(space_of("mxfp8"), block_m=block_m)
    assert count(r"tcgen05\.(mma|cp|commit)\.cta_group::2", code) == 4 + 2 + 2
    assert count(r"cp\.async\.bulk\.tensor\S*multicast", code) == multicasts
    assert expected_bytes(code) == (128 + 64) * 128 + 2 * 512
    assert arrivals(code) == [2] * 3 + [pairs] * 3 + [1] * 2 + [2] * 2
    assert count(rf"%nctaid\.x;\s+shr\S+\s+%\w+, %\w+, {pairs};", code) == 3  # each role counts clusters, not CTAs
    assert "fence.mbarrier_init.release.cluster" in code


@pytest.mark.parametrize(
    ("format", "fields", "changes", "reason"),
    [
        ("mxfp8", {"k": 4096 - 32}, {}, "NaN in that padding"),
        ("nvfp4", {"k": 4096 - 32}, {}, "NaN in that padding"),
        ("mxfp8", {"k": 4096 - 16}, {}, None),
        ("nvfp4", {"k": 4096 - 64, "m": 1, "n": 8}, {"k_tiles": 2}, None),
        ("mxfp8", {"swizzled": False}, {}, "swizzled"),
        ("mxfp4", {}, {"block_k": 64}, "128 values of k"),
        ("mxfp8", {}, {"block_n": 64}, "128 rows"),
        ("mxfp8", {}, {"block_n": 256}, "524 columns of tensor memory"),
        ("fp8_block", {}, {"block_k": 256}, "must be fp8_block's 128"),
        ("fp8_row", {}, {"num_stages": 8}, "shared memory"),
        ("fp8_row", {"k": 4100}, {}, "16 bytes"),
        ("fp8_row", {"n": 4097}, {}, "TMA store"),
        ("bfloat16", {"experts": 2, "layout": "nn", "k": 192}, {}, "next expert's weights"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused_with_the_reason(format, fields, changes, reason):
    given = space_of(format, **fields).rejects(BASE | changes)
    assert given is None if reason is None else reason in given


def test_it_is_offered_on_blackwell_only_and_is_never_the_default():
    space = space_of("mxfp8")
    assert "blackwell" in {config["implementation"] for config in space.starts}
    assert space.default()["implementation"] != "blackwell"
    assert not space.kernel.run_on_hardware("blackwell", "sm_100")
    assert configs.space(nominal_device("sm_90")) is None


def held_scales(descriptor, matrix, down, across):
    """What a TMA load at these tiles puts in shared memory, seen as the kernel sees it."""
    _, height, width, *_ = descriptor.block_shape
    box = descriptor.base.view(torch.uint8)[matrix : matrix + 1, down : down + height, across : across + width]
    return scales_by_row.fn(pad(box, (0, 0, 0, 0, 0, width - box.shape[2], 0, height - box.shape[1])))


@pytest.mark.parametrize(("format", "block_k"), [("mxfp8", 128), ("mxfp4", 256), ("nvfp4", 256)])
def test_each_tile_finds_its_own_scales_and_zeros_past_k(format, block_k):
    ends = [130, 130, 131, 400]
    problem = space_of(format, experts=len(ends), m=400, n=300, k=384).problem
    config, offsets = BASE | {"block_n": 256, "block_k": block_k}, torch.tensor(ends)
    a, b = (
        torch.randint(1, 256, each.plain_shape, dtype=torch.uint8) for each in (problem.activations, problem.weights)
    )
    stored = SimpleNamespace(scale_a=problem.activations.from_plain(a, offsets), scale_b=problem.weights.from_plain(b))
    of_a, of_b = blackwell.scale_descriptors(problem, config, stored)

    def along_k(descriptor, matrix, down, rows):
        boxes = range(0, descriptor.shape[2], descriptor.block_shape[2])
        return torch.cat([held_scales(descriptor, matrix, down, across) for across in boxes], 1)[:rows]

    padding, down = -problem.k % block_k // problem.weights.block_k, 0
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        for rows in a[start:end].split(128) if end > start else ():
            assert torch.equal(along_k(of_a, 0, down, len(rows)), pad(rows, (0, padding)))
            down += 1
        for tile, rows in enumerate(b[expert].split(256)):
            assert torch.equal(along_k(of_b, expert, 2 * tile, len(rows)), pad(rows, (0, padding)))
