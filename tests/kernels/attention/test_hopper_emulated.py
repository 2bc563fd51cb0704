"""The Hopper attention's launcher and source, on the emulator."""

import math
import random

import pytest
import torch
from support.emulator.launch import CPU, check_attention, emulating, small_device
from support.emulator.sm import Emulator
from support.emulator.swizzled import Atoms
from support.emulator.warps import WarpHopper
from support.kernels.attention import with_huge_logits

from warptune.kernels.attention.hopper import launch as hopper
from warptune.kernels.attention.hopper.tiling import HEADER_BYTES
from warptune.kernels.attention.inputs import empty_outputs, random_tensors
from warptune.kernels.attention.kernel import Attention
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space

ACTORS = [0, 1, 2, 3, "copies"]
SMALL = {"batch": 1, "heads": 1, "q_len": 70, "kv_len": 150, "head_dim": 32, "lse": True}
USUAL = {
    "implementation": "hopper",
    "consumers": 1,
    "block_n": 64,
    "num_stages": 2,
    "q_stages": 1,
    "swizzle": 128,
    "overlap": True,
    "hold_q": False,
    "take_turns": True,
    "pack_heads": True,
    "sum_by_mma": False,
    "splits": 1,
    "persistent": True,
    "order": "longest_first",
    "band": 1,
}
GROUPED = {"heads": 2, "kv_heads": 1}
CASES = {
    "one query and one key": ({"q_len": 1, "kv_len": 1, "lse": False}, {}),
    "head of 88, in threes": (
        {"heads": 6, "kv_heads": 2, "q_len": 30, "kv_len": 70, "head_dim": 88, "layout": "bshd", "causal": True},
        {"swizzle": 64, "band": 8, "hold_q": True, "q_stages": 2},
    ),
    "192 with 128": (
        {"head_dim": 192, "v_head_dim": 128, "causal": True},
        {"order": "paired", "overlap": False, "block_n": 80, "hold_q": True},
    ),
    "window": ({"window": 40, "q_len": 200}, {"consumers": 3, "num_stages": 3, "persistent": False}),
    "causal window": ({"window": 70, "causal": True, "kv_len": 300}, {"consumers": 2, "take_turns": False}),
    "more queries than keys": ({"q_len": 150, "kv_len": 40, "causal": True, "sinks": True}, {"block_n": 176}),
    "NaN around the keys": ({"batch": 4, "q_len": 40, "lengths": True, "left_padding": True}, {"num_stages": 4}),
    "packed": (GROUPED | {"batch": 4, "q_len": 40, "kv_len": 70, "packed": True, "causal": True}, {"band": 2}),
    "an odd band": ({"heads": 3, "q_len": 130, "kv_len": 20}, {"order": "paired", "band": 2, "block_n": 32}),
    "scores near the cap and far from it": ({"softcap": 18.0, "dtype": "float16", "causal": True}, {}),
    "more splits than blocks": (GROUPED | {"q_len": 20, "causal": True, "sinks": True}, {"splits": 4}),
    "two rounds of merging": ({"q_len": 5, "kv_len": 620}, {"splits": 20, "block_n": 32}),
    "packed splits": (GROUPED | {"batch": 2, "q_len": 20, "kv_len": 70, "packed": True}, {"splits": 2, "block_n": 32}),
    "padded splits": ({"batch": 2, "q_len": 20, "kv_len": 70, "lengths": True, "lse": False}, {"splits": 2}),
    "sums by the matrix units": ({"head_dim": 64, "causal": True, "sinks": True}, {"sum_by_mma": True, "block_n": 80}),
}


def check(fields, changes, priorities=ACTORS, sm_count=2, **inputs):
    problem, config, device = (
        parse_problem(Attention(), SMALL | fields),
        USUAL | changes,
        small_device("sm_90", sm_count),
    )
    assert Space(Attention(), problem, device).rejects(config) is None
    with (
        emulating(hopper, "hopper_attention", WarpHopper, priorities, device),
        emulating(hopper, "merge_attention", Emulator, [], device),
    ):
        check_attention(hopper.launch, problem, config, **inputs)


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right(name):
    check(*CASES[name], random.Random(name).sample(ACTORS, len(ACTORS)))


@pytest.mark.parametrize("changes", [{}, {"q_stages": 2, "hold_q": True}], ids=str)
@pytest.mark.parametrize("slowest", [0, 1, 2, "copies"])
def test_the_barriers_hold_whoever_is_slowest(slowest, changes):
    """One program has a tile of three blocks, one in which only some rows see a key, and three in which none does."""
    priorities = [*(actor for actor in reversed(ACTORS) if actor != slowest), slowest]
    fields = {"q_len": 560, "kv_len": 80, "causal": True, "lse": False}
    check(fields, {"consumers": 2, "block_n": 32} | changes, priorities, sm_count=1)


@pytest.mark.parametrize("logit_gain", [0.1, 30.0])
def test_float16_weights_stay_in_range(logit_gain):
    check({"dtype": "float16", "q_len": 64, "kv_len": 400}, {}, logit_gain=logit_gain)


@pytest.mark.parametrize("changes", [{}, {"splits": 2, "sum_by_mma": True, "swizzle": 64}], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_huge_logits_give_the_mean_of_the_top_keys(dtype, changes):
    check({"dtype": dtype, "q_len": 64, "kv_len": 200, "causal": True}, changes, twist=with_huge_logits)


def test_the_rows_of_q_after_the_last_whole_pack_are_zeros(monkeypatch):
    memories, allocate = [], Atoms.__init__
    monkeypatch.setattr(Atoms, "__init__", lambda self, *sizes: (allocate(self, *sizes), memories.append(self))[0])
    check({"heads": 5, "kv_heads": 1, "q_len": 9, "kv_len": 20, "head_dim": 128}, {"q_stages": 2}, sm_count=1)
    strips = memories[0].units.flatten()[HEADER_BYTES:][: 4 * 64 * 128].view(4, 64, 128)
    assert not strips[:, 60:].any()
    assert strips[:, 0].any(1).all()


def test_a_sink_that_is_nan_shows_in_its_head_alone():
    problem = parse_problem(Attention(), SMALL | {"heads": 2, "q_len": 3, "kv_len": 5, "sinks": True})
    out, lse = empty_outputs(problem, CPU)
    tensors = random_tensors(problem, CPU)._replace(out=out, lse=lse, sinks=torch.tensor([math.nan, -math.inf]))
    with emulating(hopper, "hopper_attention", WarpHopper, ACTORS, small_device("sm_90", 1)):
        hopper.launch(problem, USUAL, tensors)
    assert out[0, 0].isnan().all()
    assert out[0, 1].isfinite().all()


def test_a_rows_bits_do_not_depend_on_the_rows_that_make_its_warp_rescale():
    def outputs(gain):
        kept = []

        def twist(tensors):
            tensors.q[:, :, 1::2] *= gain
            return tensors

        def launch(problem, config, tensors):
            real(problem, config, tensors)
            kept.append(tensors.out[:, :, ::2])

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hopper, "launch", launch)
            check({"q_len": 64}, {"block_n": 32}, twist=twist)
        return kept[0]

    real = hopper.launch
    assert torch.equal(outputs(1), outputs(64))
