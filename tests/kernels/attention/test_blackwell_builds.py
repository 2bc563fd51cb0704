"""The Blackwell attention, never run on hardware: its instructions, its budgets, and its source on the emulator."""

import functools
import random
import re

import pytest
import torch
from support.cases.matmul_builds import built
from support.emulator.blackwell import Blackwell
from support.emulator.launch import check_attention, emulating, small_device
from support.kernels.attention import with_huge_logits

from warptune.kernels.attention.blackwell import configs as blackwell_budget
from warptune.kernels.attention.blackwell import configs as blackwell_space
from warptune.kernels.attention.blackwell import launch as blackwell
from warptune.kernels.attention.inputs import random_tensors
from warptune.kernels.attention.kernel import Attention
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.compile import assembly_of, resources_of

pytestmark = pytest.mark.compiles
LARGE = {"batch": 4, "heads": 32, "kv_heads": 8, "q_len": 4096, "kv_len": 4096, "head_dim": 128}
SMALL = {"batch": 1, "heads": 1, "kv_heads": 1, "q_len": 300, "kv_len": 300, "head_dim": 32}
TWO_SLABS = {
    "implementation": "blackwell",
    "block_m": 256,
    "block_n": 128,
    "num_stages": 2,
    "q_stages": 1,
    "score_stages": 1,
    "chunk_columns": 32,
    "lazy_rescale": True,
    "order": "paired",
    "band": 1,
}
ONE_SLAB = TWO_SLABS | {
    "block_m": 128,
    "block_n": 64,
    "num_stages": 3,
    "score_stages": 2,
    "chunk_columns": 64,
    "lazy_rescale": False,
    "order": "longest_first",
    "band": 8,
}
BUILDS = {
    "usual": ({"causal": True}, TWO_SLABS),
    "all options": (
        {"head_dim": 192, "v_head_dim": 96, "dtype": "float16", "window": 100, "lengths": True, "lse": True},
        ONE_SLAB,
    ),
}


def problem_of(**fields):
    return parse_problem(Attention(), LARGE | fields)


def space_of(**fields):
    return Space(Attention(), problem_of(**fields), nominal_device("sm_100"))


@functools.cache
def binary_of(name):
    fields, config = BUILDS[name]
    return built(space_of(**fields), config)


def found(pattern, name):
    return re.findall(pattern, assembly_of(binary_of(name)))


@pytest.mark.parametrize("name", BUILDS)
def test_a_build_takes_the_memory_that_was_estimated(name):
    (fields, config), metadata = BUILDS[name], binary_of(name).metadata
    problem = problem_of(**fields)
    estimate = blackwell_budget.shared_bytes(problem, config)
    assert estimate - 2048 <= metadata.shared <= estimate
    columns = blackwell_budget.tensor_memory_columns(problem, config)
    assert columns <= metadata.tmem_size < 2 * columns  # it is allocated in powers of two


@pytest.mark.parametrize("name", BUILDS)
def test_no_more_than_a_few_of_the_schedulers_integers_spill(name):
    assert resources_of([binary_of(name)]).spills <= 32


@pytest.mark.parametrize(("name", "for_scores", "for_values"), [("usual", 2 * 8, 2 * 8), ("all options", 12, 4)])
def test_queries_are_multiplied_from_shared_memory_and_weights_from_tensor_memory(name, for_scores, for_values):
    """An instruction is 16 deep, so 192 takes 12."""
    left_operands = found(r"tcgen05\.mma\.cta_group::1\.kind::f16 \[[^]]+\], (.)", name)
    assert (left_operands.count("%"), left_operands.count("[")) == (for_scores, for_values)
    assert found(r"\bmma\.sync|ldmatrix", name) == []


@pytest.mark.parametrize(("name", "width", "of_scores", "of_total"), [("usual", 32, 8, 8), ("all options", 64, 1, 2)])
def test_tensor_memory_is_read_and_written_in_chunks(name, width, of_scores, of_total):
    """The total is read to be rescaled and to be stored. Two weights share a column."""
    reads, writes = (sorted(map(int, found(rf"tcgen05\.{way}\S+32x32b\.x(\d+)", name))) for way in ("ld", "st"))
    assert reads == [width] * (of_scores + 2 * of_total)
    assert writes == [width // 2] * of_scores + [width] * of_total


def test_only_the_lengths_and_the_log_sum_exp_go_around_tma():
    assert found(r"(?:ld|st)\.global", "usual") == []
    assert len(found(r"st\.global", "all options")) == 1
    assert set(found(r"cp\.async\.bulk\.tensor\.(\dd)", "usual")) == {"4d"}


@pytest.mark.parametrize(
    ("name", "barriers", "elements"),
    [
        ("usual", 2 * (1 + 2 + 2) + 2 * (2 + 1), [128 * 128, 128 * 128, 256 * 128]),
        ("all options", 2 * (1 + 3 + 3) + (4 + 1), [64 * 128, 64 * 192, 128 * 192]),
    ],
)
def test_each_barrier_takes_one_arrival_and_each_stage_expects_its_whole_blocks(name, barriers, elements):
    assert found(r"mbarrier\.init.*, (\d+);", name) == ["1"] * barriers
    assert sorted(int(size) // 2 for size in found(r"mbarrier\.arrive\.expect_tx.*, (\d+);", name)) == elements


@pytest.mark.parametrize("name", BUILDS)
def test_all_warps_meet_before_one_thread_hands_over_the_weights(name):
    """The compiler puts the barrier and the waits in, and nothing in the source asks for them."""
    steps = found(r"tcgen05\.st|bar\.sync|mbarrier\.arrive\.(?!expect)", name)
    before = [steps[place - 1] for place, step in enumerate(steps) if step.startswith("mbarrier")]
    assert before == ["bar.sync"] * blackwell_budget.slabs(BUILDS[name][1])
    assert found(r"tcgen05\.wait::st", name)


def test_the_usual_build_is_the_first_start_but_never_the_default():
    space = space_of(causal=True)
    assert blackwell_space.starts(space.problem, space.device)[0] == TWO_SLABS
    assert TWO_SLABS in space.starts
    assert space.default()["implementation"] != "blackwell"
    assert not space.kernel.run_on_hardware("blackwell", "sm_100")
    assert blackwell_space.space(nominal_device("sm_90")) is None


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(32, 32), (64, 64), (80, 80), (96, 96), (192, 128), (256, 256)])
def test_each_usual_head_has_a_start(head_dim, v_head_dim):
    space = space_of(head_dim=head_dim, v_head_dim=v_head_dim)
    assert {space.rejects(config) for config in blackwell_space.starts(space.problem, space.device)} == {None}


@pytest.mark.parametrize(
    ("fields", "changes", "reason"),
    [
        ({"page_size": 64}, {}, "paged cache"),
        ({"head_dim": 512}, {}, "at most 256 columns"),
        ({}, {"block_n": 64, "chunk_columns": 128}, "wider than a block"),
        ({}, {"score_stages": 2}, "768 columns of tensor memory"),
        ({}, {"num_stages": 3}, "shared memory"),
        ({"batch": 2**25}, {}, "32 bits"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused_with_the_reason(fields, changes, reason):
    assert reason in space_of(**fields).rejects(TWO_SLABS | changes)


def test_a_scale_that_is_not_positive_is_refused():
    problem = problem_of()
    with pytest.raises(ValueError, match="must be positive"):
        blackwell.launch(problem, TWO_SLABS, random_tensors(problem, torch.device("meta"))._replace(scale=0.0))


def check_emulated(fields, config, priorities, sm_count=2, **inputs):
    with emulating(blackwell, "blackwell_attention", Blackwell, priorities, small_device("sm_100", sm_count)):
        check_attention(blackwell.launch, problem_of(**SMALL | fields | {"lse": True}), config, **inputs)


ACTORS = [0, 1, 2, 3, "copies", "products"]


@pytest.mark.parametrize("slowest", ACTORS)
@pytest.mark.parametrize("score_stages", [1, 2])
def test_the_barriers_hold_whoever_is_slowest(score_stages, slowest):
    """One program has a tile of four blocks, one that sees no key, and one of three blocks."""
    others = [actor for actor in ACTORS if actor != slowest]
    random.Random(f"{score_stages} {slowest}").shuffle(others)
    config = TWO_SLABS | {"block_n": 64, "chunk_columns": 64, "score_stages": score_stages, "lazy_rescale": False}
    check_emulated({"q_len": 600, "kv_len": 250, "causal": True}, config, [*others, slowest], 1)


@pytest.mark.parametrize(
    ("fields", "config"),
    [
        ({"q_len": 1, "kv_len": 1}, TWO_SLABS),
        ({"heads": 4, "kv_heads": 2, "q_len": 70, "layout": "bshd", "head_dim": 80}, ONE_SLAB | {"q_stages": 2}),
        ({"head_dim": 192, "v_head_dim": 128, "causal": True}, ONE_SLAB),
        ({"window": 70, "head_dim": 96}, TWO_SLABS | {"chunk_columns": 16}),
        ({"window": 150, "causal": True, "kv_len": 500}, ONE_SLAB | {"score_stages": 1}),
        ({"batch": 5, "lengths": True, "q_len": 140, "kv_len": 200}, ONE_SLAB | {"lazy_rescale": True}),
        ({"batch": 4, "lengths": True, "causal": True}, TWO_SLABS | {"chunk_columns": 128, "q_stages": 2}),
    ],
    ids=lambda each: str(each.get("block_m", each)),
)
def test_the_result_is_right_and_takes_in_no_nan_from_past_an_end(fields, config):
    check_emulated(fields, config, ACTORS)


@pytest.mark.parametrize("logit_gain", [0.1, 1.0, 30.0])
def test_a_lazy_peak_keeps_float16_weights_in_range(logit_gain):
    fields = {"dtype": "float16", "q_len": 128, "kv_len": 512}
    check_emulated(fields, ONE_SLAB | {"lazy_rescale": True}, ACTORS, logit_gain=logit_gain)


@pytest.mark.parametrize(("dtype", "lazy"), [("bfloat16", False), ("float16", True)])
def test_huge_logits_give_the_mean_of_the_top_keys(dtype, lazy):
    fields = {"dtype": dtype, "q_len": 128, "kv_len": 300, "causal": True}
    check_emulated(fields, ONE_SLAB | {"lazy_rescale": lazy}, ACTORS, twist=with_huge_logits)
