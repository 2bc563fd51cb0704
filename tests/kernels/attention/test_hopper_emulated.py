"""The Hopper attention's launcher and source, on the emulator."""

import random

import pytest
from support.emulator.hopper import Hopper
from support.emulator.launch import check_attention, emulating, small_device
from support.kernels.attention import with_huge_logits

from warptune.kernels.attention.hopper import launch as hopper
from warptune.kernels.attention.kernel import Attention
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space

ACTORS = [0, 1, 2, 3, "copies"]
SMALL = {"batch": 1, "heads": 1, "q_len": 150, "kv_len": 150, "head_dim": 32, "lse": True}
USUAL = {
    "implementation": "hopper",
    "consumers": 2,
    "block_n": 64,
    "num_stages": 2,
    "q_stages": 1,
    "swizzle": 128,
    "overlap": True,
    "hold_q": False,
    "persistent": True,
    "order": "longest_first",
    "band": 1,
}
NEXT_Q = {"q_stages": 2}
CASES = {
    "one query and one key": ({"q_len": 1, "kv_len": 1, "lse": False}, {"consumers": 1}),
    "head of 80, grouped": (
        {"heads": 4, "kv_heads": 2, "q_len": 50, "kv_len": 70, "head_dim": 80, "layout": "bshd"},
        {"consumers": 1, "swizzle": 64, "band": 8, "hold_q": True} | NEXT_Q,
    ),
    "192 with 128": ({"head_dim": 192, "v_head_dim": 128, "causal": True}, {"order": "paired", "overlap": False}),
    "window": ({"window": 40}, {"consumers": 3, "num_stages": 3, "persistent": False} | NEXT_Q),
    "causal window": ({"window": 70, "causal": True, "kv_len": 300}, {}),
    "NaN past the lengths": ({"batch": 4, "lengths": True, "q_len": 100}, NEXT_Q | {"block_n": 128}),
    "whole blocks": ({"q_len": 192, "kv_len": 256, "causal": True, "head_dim": 128}, NEXT_Q),
    "whole blocks, but more queries": ({"q_len": 256, "kv_len": 128, "causal": True}, {"consumers": 1}),
    "whole blocks, but of half a tile": (
        {"q_len": 128, "kv_len": 256, "causal": True},
        {"consumers": 1, "block_n": 128},
    ),
}


def check(fields, changes, priorities=ACTORS, sm_count=2, **inputs):
    problem, config, device = (
        parse_problem(Attention(), SMALL | fields),
        USUAL | changes,
        small_device("sm_90", sm_count),
    )
    assert Space(Attention(), problem, device).rejects(config) is None
    with emulating(hopper, "hopper_attention", Hopper, priorities, device):
        check_attention(hopper.launch, problem, config, **inputs)


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right(name):
    check(*CASES[name], random.Random(name).sample(ACTORS, len(ACTORS)))


@pytest.mark.parametrize("q_stages", [1, 2])
@pytest.mark.parametrize("slowest", [0, 1, 2, "copies"])
def test_the_barriers_hold_whoever_is_slowest(slowest, q_stages):
    """One program has a tile of three blocks, one that sees no key, and one in which only some rows do."""
    priorities = [*(actor for actor in reversed(ACTORS) if actor != slowest), slowest]
    check({"q_len": 330, "causal": True}, {"order": "paired", "q_stages": q_stages}, priorities, sm_count=1)


@pytest.mark.parametrize("logit_gain", [0.1, 30.0])
def test_float16_weights_stay_in_range(logit_gain):
    fields = {"dtype": "float16", "q_len": 64, "kv_len": 400}
    check(fields, {"consumers": 1}, logit_gain=logit_gain)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_huge_logits_give_the_mean_of_the_top_keys(dtype):
    check({"dtype": dtype, "q_len": 64, "kv_len": 200, "causal": True}, {"consumers": 1}, twist=with_huge_logits)
