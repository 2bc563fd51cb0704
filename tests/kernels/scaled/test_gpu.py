"""The scaled and grouped matmul on a real GPU, in a child, so that a hang or a fault fails one test alone."""

from contextlib import closing

import pytest
from support.cases.matmul_gpu import LONG, checking, every_width
from support.cases.scaled import CASES, dense, grouped
from support.cases.scaled_gpu import REPLAYED, replay_with_new_offsets, replayed_configs, vendors_errors
from support.services.gpu_child import GpuChild

from warptune.kernels.core.coverage import covering_configs
from warptune.kernels.core.launching import gpu_device
from warptune.kernels.scaled.weight_only.mainloop import WIDTHS

pytestmark = pytest.mark.gpu

# More tiles than SMs and more steps than stages, with a ragged edge on every axis.
EVERY_VALUE = {
    "large fp8_block": dense("fp8_block", m=2056, n=2600, k=1104),
    "long experts in bfloat16": grouped("bfloat16", "700 0 1 129 1226", m=2056, n=2600, k=1096),
    "short experts in fp8_block": grouped("fp8_block", "7 0 1 29 19", m=56, n=2600, k=1104),
    "short experts in fp8_row": grouped("fp8_row", "7 0 1 129 19", m=156, n=2600, k=1104),
    "short experts in nvfp4": grouped("nvfp4", "7 0 1 129 19", m=156, n=520, k=1120),
    "short experts in int4": grouped("int4", "7 0 1 29 19", m=56, n=2600, k=1104, zero_points=True),
}
LARGE = {
    "dense output of nvfp4": dense("nvfp4", m=2**16 + 8, n=2**15),
    "dense output": dense("fp8_block", m=2**16 + 8, n=2**15),
    # Not a twisted kernel, whose starting values would take as much memory again.
    "grouped output": dense("bfloat16", experts=4, m=2**16 + 8, n=2**15),
    "stacked weights": dense("fp8_block", experts=33, m=140, n=2**13, k=2**13),
    "packed weights": dense("int4", experts=65, m=140, n=2**13, k=2**13),
}
_UPRIGHT, _SWAPPED = {"swap": False, "overlap": False}, {"swap": True, "overlap": False}
_NAN_AROUND = {"twist": "with_nan_around_scales"}
# Beside one long expert, rows that end on and off every kind of edge. The last rows are no expert's.
_ROWS, _M = f"7 0 {LONG - 3} 1 129 0 64 300 33", LONG + 540
EVERY_WIDTH = {
    "fp8_block": (dense("fp8_block", m=131, n=LONG, k=400, **_NAN_AROUND), _UPRIGHT),
    "fp8_block, swapped": (dense("fp8_block", m=LONG - 3, n=136, k=400, bias=True), _SWAPPED),
    "fp8_row, split": (
        dense("fp8_row", m=131, n=LONG - 3, k=400),
        _UPRIGHT | {"store": "direct", "split_k": 2, "widest": 64},
    ),
    "experts in layout nn": (grouped("bfloat16", n=LONG, k=192, layout="nn"), {"swap": False, "overlap": True}),
    "experts in bfloat16, swapped": (grouped("bfloat16", _ROWS, m=_M, k=200), {"swap": True, "overlap": True}),
    "experts in fp8_block, swapped": (grouped("fp8_block", _ROWS, m=_M, k=400, **_NAN_AROUND), _SWAPPED),
}
MANY_EXPERTS = {"300 experts": grouped("fp8_block", "", experts=300, m=2056, n=264, k=400)}
_TWO = {"block_n": 128, "consumer_registers": 232, "store_chunks": 1, "store": "direct"}
DECODED_WIDTHS = {
    "int4, streamed": (dense("int4", m=LONG - 3, n=136, k=400, group_size=64), _TWO | {"split_k": 3}),
    "experts in mxfp4_weights": (grouped("mxfp4_weights", _ROWS, m=_M, k=400), _TWO | {"split_k": 1}),
}
TABLES = CASES | EVERY_VALUE | LARGE | MANY_EXPERTS


def configs_of(name, device):
    """Portable builds are slow, so its values are gone through only where no other implementation is its match."""
    if name in EVERY_WIDTH:
        case, options = EVERY_WIDTH[name]
        return case, every_width(case.space(device), **options)
    if name in DECODED_WIDTHS:
        case, usual = DECODED_WIDTHS[name]
        space, usual = case.space(device), {"implementation": "weight_only", "num_stages": 2} | usual
        return case, [space.complete(usual | {"block_m": width}) for width in WIDTHS]
    case = TABLES[name]
    space, own = case.space(device), case.portable_config(device)
    for part in space.parts:
        if part["implementation"] == ["hopper"]:  # in FP8 each width is a build, and `test_every_width` has them all
            part |= dict.fromkeys(("block_m", "block_n"), (8, 16, 32, 64, 104, 128, 192, 256))
        if part["implementation"] == ["weight_only"]:  # each power of two is a build for each number of consumers
            part["block_m"] = 8, 16
    configs = covering_configs(space, every_value=name in EVERY_VALUE)
    specialised = [config for config in configs if config["implementation"] != "portable"]
    if {config["implementation"] for config in specialised} - {"widened"}:
        configs = [*specialised, space.complete({"implementation": "portable"})]
    else:  # `widened` has the builds of bfloat16
        configs = [config for config in configs if config not in specialised[1:]]
    return case, configs if own in configs else [*configs, own]


def replayed(device):
    return [(case, config) for case in REPLAYED for config in replayed_configs(case, device)]


@pytest.fixture(scope="module")
def check(request):
    with checking(request, replayed) as function:
        yield function


@pytest.mark.parametrize("name", CASES | MANY_EXPERTS)
def test_a_case(check, name):
    check(name)


@pytest.mark.parametrize("name", EVERY_VALUE)
def test_every_value_of_every_parameter(check, name):
    check(name)


@pytest.mark.parametrize("name", EVERY_WIDTH | DECODED_WIDTHS)
def test_every_width(check, name):
    check(name)


def test_a_captured_graph_follows_new_offsets():
    with closing(GpuChild()) as child:
        mismatches = child.call(60, replay_with_new_offsets)
    assert len(mismatches) >= 8 * len(REPLAYED)
    assert {replay: mismatch for replay, mismatch in mismatches.items() if mismatch} == {}


def test_the_vendors_calls_compute_the_same_product():
    with closing(GpuChild()) as child:
        errors, device = child.call(60, vendors_errors), child.call(60, gpu_device, 0)
    assert max(errors.values()) < 2**-7, errors
    assert device.target != "sm_90" or all(name.startswith("torch.") for name, _ in errors), errors


@pytest.mark.parametrize("name", LARGE)
def test_past_two_to_the_31_elements(check, name):
    check(name)
