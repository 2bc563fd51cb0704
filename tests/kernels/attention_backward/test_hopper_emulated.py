"""The launcher and the source of the backward pass for Hopper, on the emulator."""

import math
import random

import pytest
import torch
from support.cases.attention_backward import CASES, case
from support.emulator.backward import emulating_backward
from support.emulator.launch import CPU, small_device

from warptune.tuner.measure.verify import Expectation

ACTORS = [0, 1, 2, 3, "copies"]
SEPARATE = {"dq": "separate", "late_dq": False}
_LONG = {"q_len": 200, "kv_len": 330, "head_dim": 72}
TILED = {
    "causal, paired": (case(**_LONG, causal=True), {"paired": True, "late_dq": False}),
    "a head of 64": (case(**_LONG | {"head_dim": 64}, causal=True, window=150), {}),
    "a head of 256": (case(**_LONG | {"head_dim": 256, "kv_len": 100}, causal=True), {}),
    "left padding, paired": (case(**_LONG | {"q_len": 70}, batch=3, causal=True, left_padding=True), {"paired": True}),
    "packed, paired": (case(batch=3, q_len=300, kv_len=300, causal=True, packed=True), {"paired": True} | SEPARATE),
    "a pass for dQ": (case(**_LONG, heads=2, kv_heads=1, window=70, softcap=3.0), SEPARATE),
}


def check(case, changes, priorities, sm_count=2):
    space = case.space(device := small_device("sm_90", sm_count))
    kernel, problem = space.kernel, space.problem
    config = space.complete({"implementation": "hopper", "persistent": True} | changes)
    torch.manual_seed(0)
    inputs, outputs = kernel.inputs(problem, CPU), [out.fill_(math.nan) for out in kernel.output(problem, CPU)]
    with emulating_backward(priorities, device):
        kernel.launch(problem, config, outputs, *inputs)
    for out, *wanted in zip(outputs, kernel.reference(problem, *inputs), kernel.tolerance(problem), strict=True):
        assert Expectation("out", out, *wanted).mismatch(out) is None


@pytest.mark.parametrize("name", CASES)
def test_a_case(name):
    changes = {"splits": CASES[name].portable.get("splits", 1)}
    check(CASES[name], changes, random.Random(name).sample(ACTORS, len(ACTORS)))


@pytest.mark.parametrize("name", ["scores far below zero", "ragged", "more queries than keys"])
def test_a_case_with_a_pass_for_dq(name):
    check(CASES[name], SEPARATE, ACTORS)


@pytest.mark.parametrize("name", TILED)
def test_several_tiles(name):
    check(*TILED[name], random.Random(name).sample(ACTORS, len(ACTORS)))


@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("slowest", ACTORS)
def test_the_barriers_hold_whoever_is_slowest(slowest, head_dim):
    """One program has a tile that no query sees, and then tiles with more steps than there are stages."""
    priorities = [*(actor for actor in reversed(ACTORS) if actor != slowest), slowest]
    windowed = case(heads=2, kv_heads=1, q_len=100, kv_len=300, head_dim=head_dim, causal=True, window=70)
    check(windowed, {}, priorities, sm_count=1)
