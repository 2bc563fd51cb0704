"""The scaled and grouped matmul on a real GPU, through a worker, so that a hang or a fault fails one test alone."""

from contextlib import closing

import pytest
from support.cases.scaled import CASES, SOURCES, dense, grouped
from support.cases.scaled_gpu import REPLAYED, replay_with_new_offsets, replayed_configs, vendors_errors
from support.services.gpu_child import GpuChild, build_all

from warptune.kernels.core.coverage import covering_configs
from warptune.tuner.process.worker import Worker

pytestmark = pytest.mark.gpu

# More tiles than SMs and more steps than stages, with a ragged edge on every axis.
EVERY_VALUE = {
    "large fp8_block": dense("fp8_block", m=2056, n=2600, k=1104),
    "long experts in bfloat16": grouped("bfloat16", "700 0 1 129 1226", m=2056, n=2600, k=1096),
    "short experts in fp8_block": grouped("fp8_block", "7 0 1 29 19", m=56, n=2600, k=1104),
    "short experts in fp8_row": grouped("fp8_row", "7 0 1 129 19", m=156, n=2600, k=1104),
    "short experts in nvfp4": grouped("nvfp4", "7 0 1 129 19", m=156, n=520, k=1120),
}
LARGE = {
    "dense output of nvfp4": dense("nvfp4", m=2**16 + 8, n=2**15),
    "dense output": dense("fp8_block", m=2**16 + 8, n=2**15),
    # Not a twisted kernel, whose starting values would take as much memory again.
    "grouped output": dense("bfloat16", experts=4, m=2**16 + 8, n=2**15),
    "stacked weights": dense("fp8_block", experts=33, m=140, n=2**13, k=2**13),
}
TABLES = CASES | EVERY_VALUE | LARGE


def configs_of(name, device):
    """Portable builds are slow, so its values are gone through only where no other implementation is its match."""
    space, own = TABLES[name].space(device), TABLES[name].portable_config(device)
    configs = covering_configs(space, every_value=name in EVERY_VALUE)
    specialised = [config for config in configs if config["implementation"] != "portable"]
    if {config["implementation"] for config in specialised} - {"widened"}:
        configs = [*specialised, space.complete({"implementation": "portable"})]
    return configs if own in configs else [*configs, own]


@pytest.fixture(scope="module")
def worker():
    with closing(Worker(SOURCES)) as running:
        yield running


@pytest.fixture(scope="module")
def check(request, worker):
    """A worker builds one task's configs at a time. Building all the selected tests' first keeps every core busy."""
    tests = [item for item in request.session.items if item.module is request.module]
    names = [test.callspec.params["name"] for test in tests if hasattr(test, "callspec")]
    device = worker.ready().device
    configs = {name: configs_of(name, device) for name in names}
    replayed = [(case, config) for case in REPLAYED for config in replayed_configs(case, device)]
    build_all(device, replayed + [(TABLES[name], config) for name in names for config in configs[name]])
    return lambda name: TABLES[name].check(worker, configs[name])


@pytest.mark.parametrize("name", CASES)
def test_a_case(check, name):
    check(name)


@pytest.mark.parametrize("name", EVERY_VALUE)
def test_every_value_of_every_parameter(check, name):
    check(name)


def test_a_captured_graph_follows_new_offsets():
    with closing(GpuChild()) as child:
        mismatches = child.call(60, replay_with_new_offsets)
    assert len(mismatches) >= 8 * len(REPLAYED)
    assert {replay: mismatch for replay, mismatch in mismatches.items() if mismatch} == {}


def test_the_vendors_calls_compute_the_same_product(worker):
    with closing(GpuChild()) as child:
        errors = child.call(60, vendors_errors)
    assert max(errors.values()) < 2**-7, errors
    assert worker.ready().device.target != "sm_90" or all(name.startswith("torch.") for name, _ in errors), errors


@pytest.mark.parametrize("name", LARGE)
def test_past_two_to_the_31_elements(check, name):
    check(name)
