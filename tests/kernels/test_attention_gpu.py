"""Attention on a real GPU, through a worker or a child, so that a hang or a fault fails one test alone."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing

import pytest
from support.attention_cases import CASES, SOURCES, case, decode
from support.attention_gpu import (
    MEASURED,
    REPLAYED,
    build,
    errors_against_flash,
    replay_with_new_lengths,
    usual_configs,
)

from warptune.kernels.coverage import covering_configs
from warptune.tuner.worker import Worker

pytestmark = pytest.mark.gpu
SPAWN = multiprocessing.get_context("spawn")

# More tiles than SMs and more blocks than stages, with a ragged edge on every axis.
_RAGGED = {"batch": 5, "kv_heads": 4, "lengths": True, "lse": True}
EVERY_VALUE = {
    "prefill": case(heads=12, q_len=700, kv_len=900, causal=True, **_RAGGED),
    "paged decode": decode(heads=16, kv_len=3000, head_dim=128, page_size=64, **_RAGGED),
}
_MANY = {"batch": 3, "heads": 16, "kv_heads": 4, "q_len": 700, "kv_len": 900, "head_dim": 128}
_HUGE_CACHE = {"batch": 33, "heads": 8, "kv_heads": 8, "kv_len": 2**16, "head_dim": 128}
LARGE = {
    "a ragged window": case(**_MANY | _RAGGED, causal=True, window=300, layout="bshd"),
    "a window on both sides": case(**_MANY, window=200),
    "more queries than keys": case(**_MANY | {"kv_len": 300}, causal=True, lse=True),
    "large logits": case(**_MANY, twist="with_large_logits", causal=True, lse=True),
    "head_dim 192 with 128": case(**_MANY | {"head_dim": 192}, v_head_dim=128, causal=True),
    "head_dim 512": case(**_MANY | {"head_dim": 512}),
    "70,000 short sequences": case(batch=70_000, heads=2, kv_heads=1, q_len=20, kv_len=24, causal=True, lengths=True),
    "a cache past 2**31 elements": decode(**_HUGE_CACHE),
    "a paged cache past 2**31 elements": decode(**_HUGE_CACHE, page_size=16),
    "queries past 2**31 elements": case(batch=1030, heads=32, kv_heads=1, q_len=512, kv_len=16, head_dim=128),
}


def configs_of(case, device):
    configs = covering_configs(case.space(device), every_value=case in EVERY_VALUE.values())
    own = case.portable_config(device)
    return configs if own in configs or case not in CASES.values() else [*configs, own]


@pytest.fixture(scope="module")
def worker(request):
    """A worker builds one task's configs at a time. Building all the selected tests' first keeps every core busy."""
    tests = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    cases = [test.callspec.params["case"] for test in tests if "case" in test.callspec.params]
    with closing(Worker(SOURCES)) as running:
        device = running.ready().device
        with ProcessPoolExecutor(len(os.sched_getaffinity(0)), SPAWN) as pool:
            wanted = [(case, config) for case in cases for config in configs_of(case, device)]
            wanted += [
                (each, config) for each in (*MEASURED.values(), *REPLAYED) for config in usual_configs(each, device)
            ]
            wait([pool.submit(build, device, *each) for each in wanted])  # a build that fails does so again in its test
        yield running


@pytest.fixture(scope="module")
def in_a_child():
    with SPAWN.Pool(1) as child:
        yield lambda function, *arguments: child.apply_async(function, arguments).get(timeout=60)


def check(worker, case):
    case.check(worker, configs_of(case, worker.ready().device))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case(worker, case):
    check(worker, case)


@pytest.mark.parametrize("case", EVERY_VALUE.values(), ids=EVERY_VALUE)
def test_every_value_of_every_parameter(worker, case):
    check(worker, case)


@pytest.mark.parametrize("name", MEASURED)
def test_the_error_is_at_most_twice_that_of_flash(in_a_child, name):
    ratios = in_a_child(errors_against_flash, name)
    for deviation, config, (largest, typical) in ratios:
        print(f"{name}, {config['implementation']}, logits ±{deviation}: largest {largest:.2f}, rms {typical:.2f}")
    assert ratios
    assert [each for each in ratios if not all(ratio <= 2 for ratio in each[2])] == []


def test_a_captured_graph_follows_new_lengths_and_repeats_its_bits(in_a_child):
    assert in_a_child(replay_with_new_lengths) >= 6 * len(REPLAYED)


@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_a_large_case(worker, case):
    check(worker, case)
