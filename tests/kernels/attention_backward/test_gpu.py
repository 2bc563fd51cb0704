"""The backward pass on a real GPU."""

import pytest
from support.cases import attention_backward_gpu as on_gpu
from support.cases.attention_backward import CASES, case
from support.cases.attention_backward_gpu import MEASURED
from support.cases.attention_check import LOAD_S, checking

from warptune.kernels.core.coverage import covering_configs

pytestmark = pytest.mark.gpu

# More tiles than SMs and more blocks than stages, with a ragged edge on every axis.
_MANY = {"batch": 9, "heads": 16, "kv_heads": 8, "q_len": 700, "kv_len": 900, "head_dim": 128, "causal": True}
# With no groups, tiles have odd numbers of steps, so the next one starts at every phase of the rings.
EVERY_VALUE = {f"a head of {dim}": case(**_MANY | {"head_dim": dim, "kv_heads": 16}) for dim in (256, 128, 64)}
LARGE = {
    "left padding in a window": case(**_MANY, window=300, layout="bshd", lengths=True, left_padding=True),
    "packed, with sinks": case(**_MANY | {"kv_len": 700, "head_dim": 64}, packed=True, sinks=True),
    "a cap": case(**_MANY, softcap=5.0),
    "long, at head_dim 256": case(batch=4, heads=8, q_len=4096, kv_len=4096, head_dim=256, causal=True),
    "a cap, at head_dim 256": case(**_MANY | {"head_dim": 256}, softcap=50.0),
    "deterministic, with more queries than keys": case(**_MANY | {"kv_len": 300}, deterministic=True),
    "70,000 short sequences": case(batch=70_000, heads=1, q_len=20, kv_len=24, causal=True, lengths=True),
    "sums past 2**31 elements": case(batch=520, heads=64, kv_heads=1, q_len=512, kv_len=16, head_dim=128),
}
_PACKED = {"batch": 4, "heads": 4, "kv_heads": 4, "q_len": 900, "kv_len": 900, "head_dim": 64, "causal": True}
REPLAYED = {
    "packed": case(**_PACKED, packed=True, sinks=True),
    "deterministic": case(**_PACKED, packed=True, sinks=True, deterministic=True),
}


def configs_of(case, device):
    space = case.space(device)
    configs = covering_configs(space, every_value=case in EVERY_VALUE.values())
    if case in CASES.values():
        others = (each for each in configs if each["implementation"] != "portable")
        return [case.portable_config(device), *(each | {"splits": case.portable.get("splits", 1)} for each in others)]
    return configs


@pytest.fixture(scope="module")
def check(request):
    yield from checking(request, configs_of)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case(check, case):
    check(case)


@pytest.mark.parametrize("case", EVERY_VALUE.values(), ids=EVERY_VALUE)
def test_every_value_of_every_parameter(check, case):
    check(case)


@pytest.mark.parametrize("case", MEASURED.values(), ids=MEASURED)
def test_the_error_is_at_most_twice_that_of_flash(check, case):
    measured = [
        (config["implementation"], *which, *ratios)
        for config, found in check(case, on_gpu.errors_against_flash, LOAD_S)
        for which, ratios in found.items()
    ]
    for implementation, deviation, name, largest, typical in measured:
        print(f"{implementation}, logits ±{deviation}, d{name}: largest {largest:.2f}, rms {typical:.2f}")
    assert [each for each in measured if not all(ratio <= 2 for ratio in each[3:])] == []


@pytest.mark.parametrize("case", REPLAYED.values(), ids=REPLAYED)
def test_a_captured_graph_follows_new_offsets(check, case):
    check(case, on_gpu.replay_with_new_offsets)


@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_a_large_case(check, case):
    check(case)
