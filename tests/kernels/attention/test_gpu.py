"""Attention on a real GPU. Every config is built first, on all cores, and then runs in a child that can be replaced."""

import pytest
from support.cases import attention_gpu as on_gpu
from support.cases.attention import CASES, case, decode
from support.cases.attention_check import LOAD_S, checking
from support.cases.attention_gpu import MEASURED, REPLAYED

from warptune.kernels.attention.hopper.configs import candidates
from warptune.kernels.core.coverage import covering_configs

pytestmark = pytest.mark.gpu

# More tiles than SMs and more blocks than stages, with a ragged edge on every axis.
_RAGGED = {"batch": 5, "kv_heads": 4, "lengths": True, "lse": True}
EVERY_VALUE = {
    "prefill": case(heads=12, q_len=700, kv_len=900, causal=True, **_RAGGED),
    "paged decode": decode(heads=16, kv_len=3000, head_dim=128, page_size=64, **_RAGGED),
}
_MANY = {"batch": 3, "heads": 16, "kv_heads": 4, "q_len": 700, "kv_len": 900, "head_dim": 128}
_HUGE_CACHE = {"batch": 33, "heads": 8, "kv_heads": 8, "kv_len": 2**16, "head_dim": 128}
_STEP = {"batch": 300, "kv_len": 1500, "lengths": True, "lse": True}
LARGE = {
    "causal, in whole blocks": case(**_MANY | {"q_len": 768, "kv_len": 1024}, causal=True),
    "full, in whole blocks": case(**_MANY | {"kv_len": 1024, "head_dim": 64}, dtype="float16"),
    "a ragged window": case(**_MANY | _RAGGED, causal=True, window=300, layout="bshd"),
    "a window on both sides": case(**_MANY, window=200),
    "more queries than keys": case(**_MANY | {"kv_len": 300}, causal=True, lse=True),
    "large logits": case(**_MANY, twist="with_large_logits", causal=True, lse=True),
    "head_dim 192 with 128": case(**_MANY | {"head_dim": 192}, v_head_dim=128, causal=True),
    "a padded head": decode(batch=2, heads=32, kv_heads=32, kv_len=1500, head_dim=96, layout="bshd"),
    "head_dim 512": case(**_MANY | {"head_dim": 512}),
    "left padding and sinks": case(**_MANY, left_padding=True, sinks=True, causal=True, lse=True),
    "packed and capped": case(**_MANY | {"batch": 9, "kv_len": 700}, packed=True, softcap=5.0, causal=True, lse=True),
    "a latent cache": decode(heads=16, head_dim=576, v_head_dim=512, latent=True, page_size=64, **_STEP),
    "an FP8 cache": decode(heads=16, kv_heads=4, head_dim=128, kv_dtype="float8_e4m3fn", page_size=16, **_STEP),
    "70,000 short sequences": case(batch=70_000, heads=2, kv_heads=1, q_len=20, kv_len=24, causal=True, lengths=True),
    "a cache past 2**31 elements": decode(**_HUGE_CACHE),
    "a paged cache past 2**31 elements": decode(**_HUGE_CACHE, page_size=16),
    "queries past 2**31 elements": case(batch=1030, heads=32, kv_heads=1, q_len=512, kv_len=16, head_dim=128),
}
# Each has a sequence with no queries and one with no keys, unless all are whole.
_UNEVEN = {"batch": 6, "heads": 8, "kv_heads": 2, "q_len": 500, "kv_len": 700}
_ENDS, _PACKED = _UNEVEN | {"lengths": True}, _UNEVEN | {"packed": True}
_HUGE = {"twist": "with_huge_logits", "heads": 2, "q_len": 200, "kv_len": 700, "causal": True, "lse": True}
OF_HOPPER = {
    "40, in a window": case(**_ENDS, head_dim=40, window=150, lse=True),
    "64": case(**_ENDS, head_dim=64, causal=True, sinks=True, lse=True),
    "80, padded on the left": case(**_ENDS, head_dim=80, left_padding=True, dtype="float16"),
    "96, packed": case(**_PACKED, head_dim=96, causal=True, sinks=True),
    "128, in sevens": case(**_ENDS | {"heads": 14}, head_dim=128, causal=True, left_padding=True, layout="bshd"),
    "128, packed and capped": case(**_PACKED, head_dim=128, softcap=5.0, causal=True, window=300, lse=True),
    "128, with few queries": case(**_ENDS | {"q_len": 13}, head_dim=128, causal=True, lse=True),
    "192 with 128": case(**_ENDS, head_dim=192, v_head_dim=128, causal=True),
    "256, capped": case(**_ENDS, head_dim=256, softcap=50.0, causal=True, lse=True),
    "huge logits": case(**_HUGE, head_dim=128),
    "huge logits in float16": case(**_HUGE, dtype="float16"),
}
SCHEDULED = case(**_MANY, causal=True, lengths=True, twist="with_large_logits", dtype="float16")
_SCHEDULES = [
    {"order": "paired", "hold_q": False, "q_stages": 2, "overlap": False, "sum_by_mma": False, "band": 8},
    {"persistent": False, "take_turns": False, "block_n": 144, "hold_q": False, "sum_by_mma": False},
]


def configs_of(case, device):
    space = case.space(device)
    if case in OF_HOPPER.values() or case == SCHEDULED:
        if device.target != "sm_90":
            return []
        whole = [config for config in candidates(space.problem, device) if config["splits"] == 1]
        if case == SCHEDULED:
            usual = next(config for config in whole if config["consumers"] == 2)
            whole = [usual | change for change in _SCHEDULES]
        return [config | {"splits": splits} for config in whole for splits in (1, 3, 20)]
    configs = covering_configs(space, every_value=case in EVERY_VALUE.values())
    if case in CASES.values():
        return [case.portable_config(device), *(each for each in configs if each["implementation"] != "portable")]
    if case in (*MEASURED.values(), *REPLAYED.values()):
        configs.append(space.complete({"implementation": "portable", "merge": "last"}))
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


@pytest.mark.parametrize("case", [*OF_HOPPER.values(), SCHEDULED], ids=[*OF_HOPPER, "other schedules"])
def test_each_build_of_a_hopper_head_whole_and_split(check, case):
    if not check(case):
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("case", MEASURED.values(), ids=MEASURED)
def test_the_error_is_at_most_twice_that_of_flash(check, case):
    measured = [
        (config["implementation"], deviation, *ratios)
        for config, by_deviation in check(case, on_gpu.errors_against_flash, LOAD_S)
        for deviation, ratios in by_deviation.items()
    ]
    for implementation, deviation, largest, typical in measured:
        print(f"{implementation}, logits ±{deviation}: largest {largest:.2f}, rms {typical:.2f}")
    assert [each for each in measured if not all(ratio <= 2 for ratio in each[2:])] == []


@pytest.mark.parametrize("case", REPLAYED.values(), ids=REPLAYED)
def test_a_captured_graph_follows_new_lengths_and_repeats_its_bits(check, case):
    check(case, on_gpu.replay_with_new_lengths)


@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_a_large_case(check, case):
    check(case)
