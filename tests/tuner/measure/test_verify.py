"""What verification lets pass. The launches are PyTorch's, which can make every mistake exactly."""

import math

import pytest
import torch
from support.kernels.tiny import Tiny

from warptune import WarptuneError
from warptune.kernels import Tolerance
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.tuner.measure.repeat import LAUNCHES
from warptune.tuner.measure.verify import Verifier
from warptune.tuner.process.child import Failure


def verdict(launch, runs=1, check=Verifier.verify, **methods):
    """None if it passes. By default the kernel copies 100 floats. Each method gets only what follows the problem."""
    methods["launch"] = lambda config, *tensors: launch(*tensors)
    bound = {name: lambda self, problem, *rest, call=call: call(*rest) for name, call in methods.items()}
    verifier = Verifier(
        type("Probe", (Tiny,), bound)(), Tiny.Problem(n=100), INTERPRETER_DEVICE, torch.device("cpu"), 0
    )
    verifier.require_telling_data()
    try:
        for _ in range(runs):
            check(verifier, verifier.candidate({}))
    except Failure as failure:
        return f"{failure.status}: {failure.detail}"
    return None


def copy(out, x):
    out.copy_(x)


def beside(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda out, x: beside(out, 100).zero_(), "4 bytes past the end"),
        (lambda out, x: beside(out, -1000).zero_(), "4,000 bytes before the start"),
        (lambda out, x: beside(out, 100).copy_(beside(x, 100)), "past the end"),
        (lambda out, x: x[3].neg_(), "changed input 0"),
        (lambda out, x: beside(x, 100).zero_(), "changed input 0"),
        (lambda out, x: out[99].add_(0 * beside(x, 100)[0]), "at [99], is nan"),
        (lambda out, x: out[7].fill_(math.inf), "at [7], is inf"),
        (lambda out, x: out[42].add_(0.001), "1 of 100 elements of the output are wrong. The worst, at [42]"),
    ],
)
def test_one_small_mistake_is_wrong(mistake, message):
    found = verdict(lambda out, x: (copy(out, x), mistake(out, x)))
    assert found.startswith("wrong")
    assert message in found


def test_a_small_row_among_huge_ones_keeps_its_own_tolerance_unless_it_is_rounding_error():
    def inputs(device):
        return torch.randn(32, 64) * torch.where(torch.arange(32) == 0, 1, 1e6)[:, None]

    def cancelled(x):
        return torch.cat([(x[1:2] / 7 + x[2:3]) - x[2:3] - x[1:2] / 7, x[1:]])

    def slip(out, x):
        out.copy_(x)[0] *= 1.1

    methods = {"inputs": inputs, "output": lambda device: torch.empty(32, 64)}
    assert verdict(copy, **methods) is None
    assert "64 of 2,048 elements" in verdict(slip, **methods)
    assert verdict(lambda out, x: out.copy_(x)[0].zero_(), reference=cancelled, **methods) is None


def test_the_gaps_of_a_strided_output_are_guarded():
    strided = {"output": lambda place: torch.empty(201)[1::2]}
    assert verdict(copy, **strided) is None
    assert "gaps" in verdict(lambda out, x: (copy(out, x), beside(out, 1).zero_()), **strided)


def test_inputs_keep_their_strides_alignment_and_sharing():
    def launch(out, left, right):
        assert (left.stride(), left.data_ptr() % 16, right.data_ptr() - left.data_ptr()) == ((2,), 4, 4)
        copy(out, left)

    pair = {"inputs": lambda place: torch.randn(201)[1:].view(100, 2).unbind(1), "reference": lambda left, right: left}
    assert verdict(launch, **pair) is None


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_an_unwritten_element_is_wrong_in_every_type_even_where_zero_is_expected(dtype, tolerance):
    typed = {
        "inputs": lambda place: [(torch.arange(100) % 2).to(dtype)],
        "output": lambda place: torch.zeros(100, dtype=dtype),
        "tolerance": lambda: tolerance,
    }
    assert verdict(copy, **typed) is None
    assert "2 of 100" in verdict(lambda out, x: copy(out[2:], x[2:]), **typed)


def test_integers_match_exactly_however_large():
    large = {
        "inputs": lambda place: [2**60 + torch.arange(100)],
        "output": lambda place: torch.empty(100, dtype=torch.int64),
        "reference": lambda x: x,
    }
    assert verdict(copy, **large) is None
    assert "100 of 100" in verdict(lambda out, x: copy(out, x + 1), **large)


def test_a_config_that_writes_only_on_its_first_run_is_wrong_on_its_second():
    left = [True]
    assert "100 of 100" in verdict(lambda out, x: left and left.pop() and copy(out, x), runs=2)


@pytest.mark.parametrize("bad", [0, 17, LAUNCHES - 1])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda out, x: copy(out[1:], x[1:]), f"wrong in 1 of {LAUNCHES} launches"),
        (lambda out, x: (copy(out, x), out[3].add_(1)), f"wrong in 1 of {LAUNCHES} launches"),
        (lambda out, x: (copy(out, x), beside(out, 100).zero_()), "past the end"),
    ],
)
def test_one_bad_launch_of_many_is_caught(bad, mistake, message):
    launches = iter([copy] * bad + [mistake] + [copy] * LAUNCHES)
    assert message in verdict(lambda *tensors: next(launches)(*tensors), check=Verifier.verify_repeatedly)


def test_a_right_config_passes_enough_launches_to_catch_one_bad_in_ten_99_times_in_100():
    launches, accumulating = [], {"initial": lambda x: torch.ones(100), "reference": lambda x: x.double() + 1}
    assert (
        verdict(lambda out, x: launches.append(out.add_(x)), check=Verifier.verify_repeatedly, **accumulating) is None
    )
    assert 0.9 ** len(launches) < 0.01


def test_inputs_that_by_chance_prove_nothing_are_drawn_again():
    draws = iter([-torch.ones(100), torch.ones(100)])
    rectifying = {"inputs": lambda place: [next(draws)], "reference": torch.relu}
    assert "100 of 100" in verdict(lambda out, x: out.zero_(), **rectifying)


def test_a_kernel_that_reads_nothing_may_write_zeros():
    assert verdict(torch.Tensor.zero_, inputs=lambda place: [], reference=lambda: torch.zeros(100)) is None


def test_starting_values_are_restored_before_each_run():
    accumulating = {"initial": lambda x: torch.ones(100), "reference": lambda x: x.double() + 1}
    assert verdict(lambda out, x: out.add_(x), runs=3, **accumulating) is None
    assert "100 of 100" in verdict(lambda out, x: None, **accumulating)


def test_prepared_inputs_reach_the_launch_and_must_not_change():
    packed = {"prepare": lambda config, x: [x.flip(0)]}
    assert verdict(lambda out, x: copy(out, x.flip(0)), **packed) is None
    assert "changed prepared input 0" in verdict(lambda out, x: (copy(out, x.flip(0)), x.zero_()), **packed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_the_default_tolerance_passes_rounding_and_catches_one_dropped_term_of_a_thousand(dtype, scale):
    sums = {
        "inputs": lambda place: [(scale * torch.randn(100, 1000)).to(dtype)],
        "output": lambda place: torch.empty(100, dtype=dtype),
        "reference": lambda x: x.double().sum(1),
    }
    assert verdict(lambda out, x: copy(out, x.float().sum(1)), **sums) is None
    assert "are wrong" in verdict(lambda out, x: copy(out, x[:, 1:].float().sum(1)), **sums)


def test_each_output_has_its_own_tolerance():
    def verdict_within(*tolerances):
        return verdict(
            lambda out, x: [copy(each, x + 0.05) for each in out],
            output=lambda place: (torch.empty(100), torch.empty(100)),
            reference=lambda x: (x, x),
            tolerance=lambda: tolerances,
        )

    assert verdict_within(Tolerance(absolute=0.06), 0.1) is None
    assert "of output 1" in verdict_within(Tolerance(absolute=0.06), None)


def test_an_expected_infinity_must_be_met_and_loosens_nothing_else():
    def masked(x):
        return x.index_fill(0, torch.tensor(0), -math.inf)

    assert verdict(lambda out, x: copy(out, masked(x)), reference=masked) is None
    assert "1 of 100" in verdict(copy, reference=masked)
    assert "99 of 100" in verdict(lambda out, x: copy(out, masked(x) + 1), reference=masked)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reference": lambda x: x[:1]}, r"is \(1,\), but the output's shape is \(100,\)"),
        ({"reference": lambda x: x * math.nan}, "holds NaN"),
        ({"inputs": lambda place: [torch.zeros(100)], "reference": torch.exp}, "only zeros or NaN"),
        ({"inputs": lambda place: [torch.full([100], math.nan)], "reference": torch.ones_like}, "only zeros or NaN"),
        ({"reference": lambda x: 0 * x}, "zeros would pass"),
        ({"tolerance": lambda: Tolerance(absolute=10)}, "zeros would pass"),
        ({"reference": lambda x: x * math.inf}, "infinite everywhere"),
        ({"initial": lambda x: x.clone()}, "initial values already pass"),
        ({"reference": lambda x: x.mul_(2)}, "changed input 0"),
        ({"reference": lambda x: (x, x)}, "2 values for 1 outputs"),
        ({"tolerance": lambda: math.inf}, "must be finite"),
        ({"output": lambda place: None}, "must return a tensor"),
        ({"output": lambda place: torch.empty(100, dtype=torch.complex64)}, "complex"),
    ],
)
def test_a_kernel_that_cannot_be_judged_is_refused(methods, message):
    with pytest.raises(WarptuneError, match=message):
        verdict(copy, **methods)
