"""Cases for the data that `autotune` makes up where a call's own would hide an error.

As a script it runs the cases of `autotune_checks` too, which saves starting a process.
"""

import itertools

import autotune_checks
import torch
import triton
import triton.language as tl
from autotune import favouring, run_named
from autotune_checks import configs, few_repeats, row_sum, tried

from warptune.runtime import autotune
from warptune.runtime.autotuning.dataflow import uses_of
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.zeros import unproven_zeros


def data_that_hides_errors_is_replaced_for_the_check():
    short = padded(torch.rand(2, 100), 20, 0)
    state = torch.get_rng_state()
    for x in torch.zeros(2, 100), short, torch.full((2, 100), torch.nan), -1 - torch.arange(200.0).view(2, 100):
        for options in {}, {"reference": lambda args: {"out": args["x"].relu().sum(1)}}:
            if not (options and x.isnan().any()):  # `tl.maximum` treats NaN in its own way.
                before, out = x.clone(), torch.zeros(2)
                assert tried(row_sum, configs("B", 32, 128, 256), (2,), x, out, 100, **options) == ([128, 256], True)
                assert x.allclose(before, 0, 0, equal_nan=True)
    assert torch.get_rng_state().equal(state)
    zeros = torch.zeros(2, 100, dtype=torch.int32)
    assert tried(row_sum, configs("B", 32, 128, 256), (2,), zeros, torch.ones(2).int(), 100) == ([128, 256], True)


@triton.jit
def doubled_rows(x, out, n, case, B: tl.constexpr):
    """Reads row 0 for every row if B is 512, and is otherwise right where B >= n."""
    row, at = tl.program_id(0), tl.arange(0, B)
    tl.store(out + row * n + at, 2 * tl.load(x + row * n * (B != 512) + at, at < n), at < n)


def padded(x, start, value):
    x[:, start:] = value
    return x


def padding_and_equal_rows_hide_no_error():
    with few_repeats():
        for x in [
            padded(torch.randn(2, 70), 60, 0),
            padded(torch.randn(2, 70), 40, -1e9),
            padded(torch.randn(2, 70), 64, -torch.inf),
            padded(torch.randint(1, 9, (2, 70)), 30, 0),
        ]:
            for options in {}, {"reference": lambda args: {"out": args["x"].relu().sum(1)}}:
                found = tried(row_sum, configs("B", 64, 128, 256), (2,), x, torch.zeros(2).to(x), 70, **options)
                assert found == ([128, 256], True)
        in_place, rows = padded(torch.randn(2, 70), 30, 0), torch.randn(70).repeat(2, 1)
        assert tried(doubled_rows, configs("B", 64, 128, 256), (2,), in_place, in_place, 70) == ([128, 256], True)
        assert tried(doubled_rows, configs("B", 512, 128, 256), (2,), rows, 0 * rows, 70) == ([128, 256], True)


@triton.jit
def unmasked_sum(x, out, n, case, B: tl.constexpr):
    """Needs zeros from n to the end of its last block."""
    total = tl.zeros((B,), tl.float32)
    for start in tl.static_range(0, 128, B):
        if start < n:
            total += tl.load(x + start + tl.arange(0, B))
    tl.store(out, tl.sum(total))


@triton.jit
def lower_sums(x, out, case, B: tl.constexpr):
    """Skips the tiles above the diagonal."""
    row, at = tl.arange(0, 16)[:, None], tl.arange(0, 16)
    tl.store(out + at, tl.sum(tl.load(x + row * 16 + at, at // B <= row // B, 0), 1))


def zeros_that_a_right_kernel_may_rely_on_are_left():
    with few_repeats():
        x = padded(torch.randn(1, 128), 110, 0)
        assert tried(unmasked_sum, configs("B", 16, 64), (1,), x, torch.zeros(1), 110) == ([16, 64], True)
        call = lower_sums, configs("B", 4, 8), (1,)
        for diagonal in 0, -1:
            assert tried(*call, torch.randn(16, 16).tril(diagonal), torch.zeros(16)) == ([4, 8], True)
        assert not tried(*call, torch.eye(16), torch.zeros(16))[1]


@triton.jit
def causal_softmax(x, bias, out, case, B: tl.constexpr):
    """Skips the tiles above the diagonal."""
    row, at = tl.arange(0, 16)[:, None], tl.arange(0, 16)
    scores = tl.where(at // B <= row // B, tl.load(x + row * 16 + at) + tl.load(bias + row * 16 + at), -1e30)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    tl.store(out + row * 16 + at, weights / tl.sum(weights, 1)[:, None])


@triton.jit
def count_below(x, out, case, B: tl.constexpr):
    """Stops after the first block that has a value of at least a half."""
    count = 0
    for start in tl.static_range(0, 64, B):
        count += tl.sum((tl.load(x + start + tl.arange(0, B)) < 0.5).to(tl.int32)) * (count == start)
    tl.store(out, count + 0.0)


def finite_masks_and_order_survive_in_made_up_data():
    with few_repeats():
        for value, window in itertools.product((-1e4, -1e9, -3e38), (16, 3)):
            mask = torch.full((16, 16), value)
            args = torch.randn(16, 16), mask.triu(1) + mask.tril(-window), torch.zeros(16, 16)
            assert tried(causal_softmax, configs("B", 4, 8), (1,), *args) == ([4, 8], True)
        rising = torch.linspace(0, 1, 64).clamp(max=0.6)
        assert tried(count_below, configs("B", 16, 64), (1,), rising, torch.zeros(1)) == ([16, 64], True)


@triton.jit
def look_up(table, shares, out, case, B: tl.constexpr):
    """Takes row 0 for any other if B is 16."""
    at = tl.program_id(0) * B + tl.arange(0, B)
    row = (tl.load(shares + at) * 2).to(tl.int32)
    tl.store(out + at, tl.load(table + row * (B != 16) * 64 + at))


def floats_that_become_indices_are_not_made_up():
    table, out, seen = torch.randn(2, 64), torch.zeros(64), []
    kernel = autotune(configs("B", 16, 32, 64), key=["case"], pre_hook=lambda args, **_: seen.append(+args["shares"]))
    kernel = kernel(look_up)
    favouring(kernel, B=16)
    with few_repeats():
        for shares in torch.zeros(64), padded(torch.rand(1, 64), 32, 0)[0]:
            seen.clear()
            kernel[lambda meta: (64 // meta["B"],)](table, shares, out, 0)
            assert out.equal(table.gather(0, (2 * shares).long()[None])[0])
            assert set(map(shares.equal, seen)) == {True}


def what_made_up_data_cannot_settle_is_not_stored():
    zeros, reference = torch.zeros(2, 100), lambda args: {"out": args["x"].relu().sum(1)}
    assert tried(row_sum, configs("B", 32, 128), (2,), zeros, torch.zeros(2), 100) == ([32, 128], False)
    assert not tried(row_sum, configs("B", 32, 64), (2,), zeros, torch.zeros(2), 100, reference=reference)[1]


@triton.jit
def biased_sum(x, factors, bias, out, alpha, beta, case, B: tl.constexpr):
    """Right only where B >= 100. At 512 it leaves the sum out."""
    row, at = tl.program_id(0), tl.arange(0, B)
    terms = tl.load(x + row * 100 + at, at < 100, 0) * tl.load(factors + at, at < 100, 0)
    tl.store(out + row, alpha * (1 - beta) * tl.sum(terms) * (B != 512) + tl.load(bias + row))


def biased_reference(args):
    return {"out": args["alpha"] * (1 - args["beta"]) * (args["x"] * args["factors"]).sum(1) + args["bias"]}


def a_term_that_the_data_mutes_is_checked_all_the_same():
    usual = {"x": torch.rand(2, 100), "factors": torch.rand(100), "bias": 1 + torch.rand(2), "out": torch.zeros(2)}
    usual |= {"alpha": 0.5, "beta": 0.5}
    for muting in [
        {"alpha": 0.0},
        {"alpha": 0},
        {"alpha": 1e-12},
        {"beta": 1.0},
        {"factors": torch.zeros(100, dtype=torch.int32)},
        {"factors": torch.zeros(100, dtype=torch.bool)},
        {"x": torch.randint(2, (2, 100)), "bias": 1e9 * usual["bias"]},
        {"x": 1e-15 * usual["x"], "factors": 1e-15 * usual["factors"]},
        {"x": torch.zeros(2, 100), "alpha": 0.0},
    ]:
        for options, wrong in ({}, 512), ({"reference": biased_reference}, 32):
            args = (usual | muting).values()
            with few_repeats():
                found = tried(biased_sum, configs("B", wrong, 128, 256), (2,), *args, **options)
            assert found == ([128, 256], True), muting
            assert usual["out"].allclose(biased_reference(usual | muting)["out"])


@triton.jit
def growing(x, rate, out, alpha, case, B: tl.constexpr):
    """Right only where B >= 100. It overflows unless the rate is small."""
    at = tl.arange(0, B)
    tl.store(out, tl.exp(200 * tl.load(rate)) + alpha * tl.sum(tl.load(x + at, at < 100, 0)))


def made_up_sizes_that_overflow_are_not_used():
    with few_repeats():
        args = torch.rand(100), torch.tensor([1e-3]), torch.zeros(1), 0.0
        assert tried(growing, configs("B", 32, 128, 256), (1,), *args) == ([128, 256], True)


def a_reference_may_have_a_negligible_scalar_as_a_constant():
    args = 1e3 * torch.rand(2, 100), torch.rand(100), 1 + torch.rand(2), torch.zeros(2), 1e-12, 0.5
    options = {"reference": lambda args: biased_reference(args | {"alpha": 1e-12})}
    assert tried(biased_sum, configs("B", 32, 128, 256), (2,), *args, **options) == ([128, 256], True)


@triton.jit
def row_of(table, index, at):
    return tl.load(table + index * 64 + at)


@triton.jit
def gather(table, indices, out, offset, case, B: tl.constexpr):
    """Takes row 0 for any other if B is 16."""
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, row_of(table, (tl.load(indices + at) + offset) * (B != 16), at))


def a_winner_that_met_only_zero_indices_answers_only_for_those():
    table, zeros, out = torch.randn(2, 64), torch.zeros(64, dtype=torch.int32), torch.zeros(64)
    for case, indices, offset in (120, zeros + 1, 0), (121, zeros, 1):
        for is_first in True, False:  # as two processes
            kernel = autotune(configs("B", 16, 32, 64), key=["case"])(gather)
            asked, call = favouring(kernel, B=16), kernel[lambda meta: (64 // meta["B"],)]
            for _ in range(2):
                call(table, zeros, out, 0, case)
                assert out.equal(table[0])
                call(table, indices, out, offset, case)
                assert out.equal(table[1])
            assert len(asked) == (5 if is_first else 0)


@triton.jit
def steered(x, index, lock, counts, work, out, n, flag, alpha, seed, relayed, unused):
    at = tl.arange(0, 64)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(work, relayed)
    total, place = tl.load(counts + at).to(x.dtype.element_ty), out + tl.load(work)
    if flag:
        total += row_of(x, index=tl.load(index), at=at) * alpha
    tl.store(place + at, tl.where(tl.rand(seed, at) > 0.5, total, 0), mask=at < n)


def only_what_reaches_no_address_mask_or_branch_is_made_up():
    uses = uses_of(steered, steered.arg_names[:6])
    assert [*filter(uses.is_only_computed_with, steered.arg_names)] == ["x", "counts", "alpha", "seed"]
    assert uses.written == {"lock", "work", "out"}
    call = KernelCall(autotune([], key=["n"])(steered), (*torch.zeros(6, 64, dtype=torch.int32), *[0] * 6), {})
    assert unproven_zeros(call) == ("flag", "index", "relayed")


def a_reference_that_ignores_its_arguments_still_serves():
    options = {"reference": lambda args: {"out": torch.full((2,), 100.0)}}
    found = tried(row_sum, configs("B", 32, 128), (2,), torch.ones(2, 100), torch.zeros(2), 100, **options)
    assert found == ([128], True)


if __name__ == "__main__":
    run_named(vars(autotune_checks) | globals())
