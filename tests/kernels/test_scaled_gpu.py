"""The scaled and grouped matmul on a real GPU, through a worker, so that a hang or a fault fails one test alone."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing

import pytest
from support.scaled_cases import CASES, SOURCES, dense, grouped
from support.scaled_gpu import REPLAYED, build, replay_with_new_offsets, replayed_configs

from warptune.kernels.coverage import covering_configs
from warptune.tuner.worker import Worker

pytestmark = pytest.mark.gpu
SPAWN = multiprocessing.get_context("spawn")

# More tiles than SMs and more steps than stages, with a ragged edge on every axis.
EVERY_VALUE = {
    "dense fp8_block": dense("fp8_block", m=2056, n=2600, k=1104),
    "grouped bfloat16": grouped("bfloat16", "700 0 1 129 1226", m=2056, n=2600, k=1096),
    "grouped fp8_row": grouped("fp8_row", "7 0 1 129 19", m=156, n=2600, k=1104),
    "grouped nvfp4": grouped("nvfp4", "7 0 1 129 19", m=156, n=520, k=1120),
}
LARGE = {
    "dense output": dense("fp8_block", m=2**16 + 8, n=2**15),
    # Not a twisted kernel, whose starting values would take as much memory again.
    "grouped output": dense("bfloat16", experts=4, m=2**16 + 8, n=2**15),
    "stacked weights": dense("fp8_block", experts=33, m=140, n=2**13, k=2**13),
}


def configs_of(case, device):
    configs = covering_configs(case.space(device), every_value=case in EVERY_VALUE.values())
    own = case.portable_config(device)
    return configs if own in configs else [*configs, own]


@pytest.fixture(scope="module")
def worker(request):
    """A worker builds one task's configs at a time. Building all the selected tests' first keeps every core busy."""
    tests = [item for item in request.session.items if item.module is request.module]
    cases = [test.callspec.params["case"] for test in tests if hasattr(test, "callspec")]
    with closing(Worker(SOURCES)) as running:
        device = running.ready().device
        with ProcessPoolExecutor(len(os.sched_getaffinity(0)), SPAWN) as pool:
            wanted = [(case, config) for case in cases for config in configs_of(case, device)]
            wanted += [(case, config) for case in REPLAYED for config in replayed_configs(case, device)]
            wait([pool.submit(build, device, *each) for each in wanted])  # a build that fails does so again in its test
        yield running


def check(worker, case):
    case.check(worker, configs_of(case, worker.ready().device))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case(worker, case):
    check(worker, case)


@pytest.mark.parametrize("case", EVERY_VALUE.values(), ids=EVERY_VALUE)
def test_every_value_of_every_parameter(worker, case):
    check(worker, case)


def test_a_captured_graph_follows_new_offsets():
    with SPAWN.Pool(1) as child:
        assert child.apply_async(replay_with_new_offsets).get(timeout=120) >= 8 * len(REPLAYED)


@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_past_two_to_the_31_elements(worker, case):
    check(worker, case)
