"""Cases for how `autotune` tells right configs from wrong ones, and for what its trials leave alone."""

import contextlib
import itertools
import random
import threading

import pytest
import torch
import triton
import triton.language as tl
from autotune import PLACE, N, blocks, favouring, launch, run_named, stored, tuned, warnings
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune import InvalidInput, WarptuneError
from warptune.runtime import autotune
from warptune.runtime.autotuning import sandbox
from warptune.runtime.autotuning.cache import fingerprint_of
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.compare import Expected
from warptune.runtime.autotuning.dataflow import uses_of
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.zeros import unproven_zeros
from warptune.runtime.lookup.sources import source
from warptune.tuner.measure import repeat

torch.manual_seed(0)
torch.set_default_device(PLACE)
KEYS = itertools.count(1000)


def configs(name, *values, **options):
    return [triton.Config({name: value}, **options) for value in values]


def tried(kernel, candidates, grid, *args, **options):
    """Tunes under a new key. Returns the first value of each config that passed, and whether a winner was stored."""
    tuner, case = autotune(candidates, key=["case"], **options)(kernel), next(KEYS)
    tuner[grid](*args, case=case)
    device = "cpu-interpreter" if PLACE == "cpu" else torch.cuda.get_device_name()
    results = source().results(f"triton:autotune_checks.{kernel.fn.__name__}", device)
    passed = sorted({next(iter(config.kwargs.values())) for config in tuner.configs_timings})
    return passed, any(result.problem["case"] == case for result in results)


@triton.jit
def row_sum(x, out, n, case, B: tl.constexpr):
    """Right only where B >= n."""
    at = tl.arange(0, B)
    tl.store(out + tl.program_id(0), tl.sum(tl.maximum(tl.load(x + tl.program_id(0) * n + at, at < n, 0), 0)))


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


@triton.jit
def whole_row_sum(x, out, case, B: tl.constexpr):
    tl.static_assert(B >= 100, "too narrow")
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, B), tl.arange(0, B) < 100, 0)))


def a_static_assertion_rules_out_one_config():
    with few_repeats():
        assert tried(whole_row_sum, configs("B", 64, 128), (1,), torch.rand(100), torch.zeros(1)) == ([128], True)


def a_back_ends_own_options_add_no_votes():
    candidates = [triton.Config({"B": 64, "enable_fp_fusion": each}) for each in (False, True)] + configs("B", 128)
    with pytest.raises(WarptuneError, match="nothing tells which is right"):
        tried(row_sum, candidates, (2,), torch.rand(2, 100), torch.zeros(2), 100)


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


@contextlib.contextmanager
def few_repeats():
    """The interpreter would spend most of a case on the winner's 48 launches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeat, "_INTERPRETER_SECONDS", 0)
        yield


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


@triton.jit
def scale_rows(x, out, case, SLIP: tl.constexpr):
    """Wrong in the first row if SLIP is 1."""
    at = tl.arange(0, 32)[:, None] * 64 + tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at) * tl.where(at < 64, 2 + (SLIP == 1), 2))


def an_error_shows_in_one_small_row_among_huge_ones():
    x = torch.randn(32, 64)
    x[1:] *= 1e6
    for options in {}, {"reference": lambda args: {"out": 2 * args["x"]}}:
        assert tried(scale_rows, configs("SLIP", 0, 1, 2), (1,), x, torch.zeros(32, 64), **options) == ([0, 2], True)


def a_reference_that_ignores_its_arguments_still_serves():
    options = {"reference": lambda args: {"out": torch.full((2,), 100.0)}}
    found = tried(row_sum, configs("B", 32, 128), (2,), torch.ones(2, 100), torch.zeros(2), 100, **options)
    assert found == ([128], True)


def an_output_that_is_right_already_hides_no_idle_config():
    def grid(meta):
        return (2 if meta["B"] < 512 else 0,)

    x = torch.rand(2, 100)
    row_sum[(2,)](x, out := torch.zeros(2), 100, 0, 128)
    assert tried(row_sum, configs("B", 128, 256, 512), grid, x, out, 100) == ([128, 256], True)
    assert not tried(row_sum, configs("B", 128, 512, 1024), grid, x, out, 100)[1]
    with pytest.raises(WarptuneError, match="nothing tells which is right"):
        tried(row_sum, configs("B", 128, 512, 1024), grid, x, torch.zeros(2), 100)


def a_winner_that_is_sometimes_wrong_is_dropped():
    launches = itertools.count(1)

    def spoil(args):
        args["x"][0] += next(launches) % 10 == 0

    kernel = tuned(blocks(256, pre_hook=spoil) + blocks(64, 128))
    favouring(kernel, BLOCK=256)
    launch(kernel, 100, torch.rand(N))
    assert kernel.best_config.kwargs["BLOCK"] != 256
    assert "launches on the same inputs" in stored(100)[0].notes[0]


def a_mask_value_hides_no_error():
    x = torch.randn(N)
    x[100:] = -1e9
    for case, options in (101, {}), (102, {"reference": lambda args: {"out": args["out"] + args["x"]}}):
        launch(tuned(blocks(256, slip=1) + blocks(64, 128), **options), case, x)
        assert "SLIP: 1" in stored(case)[0].notes[0]


def planted_errors_show_in_outputs_of_mixed_magnitude():
    rng = random.Random(0)
    for _ in range(20):
        scales = 10.0 ** torch.tensor([[rng.randint(0, 6)] for _ in range(32)])
        right, unwritten = torch.randn(32, 64) * scales, torch.arange(64).expand(32, 64) >= 48
        right[unwritten] = 1e30
        expected, out = Expected("out", right, 4e-3, unwritten), right * (1 + 1e-4 * torch.randn(32, 64))
        assert expected.mismatch(out) is None
        row = rng.randrange(32)
        out[row, rng.randrange(48)] += scales[row, 0]
        assert expected.mismatch(out).startswith("1 of")


@triton.jit
def residual(x, out, case, B: tl.constexpr):
    """Zero but for rounding, which depends on B."""
    row, total = x + tl.program_id(0) * 64, tl.zeros((B,), tl.float32)
    for start in tl.static_range(0, 64, B):
        total += tl.load(row + start + tl.arange(0, B))
    tl.store(out + tl.program_id(0), tl.sum(total))


def an_output_of_mere_rounding_error_is_no_disagreement():
    x = torch.randn(8, 64)
    assert tried(residual, configs("B", 2, 32), (8,), x - x.mean(1, True), torch.zeros(8)) == ([2, 32], True)


@triton.jit
def partial_sums(x, parts, n, row_stride, part_stride, case, B: tl.constexpr, FAULT: tl.constexpr = 0):
    part, row = tl.program_id(0), tl.program_id(1)
    at = part * B + tl.arange(0, B)
    total = tl.sum(tl.load(x + row * n + at, at < n - (FAULT == 1) * 9, 0))
    stride = row_stride if row_stride else tl.num_programs(0)
    tl.store(parts + (row ^ (FAULT == 2)) * stride + part * part_stride, total)


def by_blocks(meta):
    return triton.cdiv(100, meta["B"]), 2


def partial_sums_are_recognised_in_any_layout():
    x = torch.randn(2, 100)
    x[:, 32:64] = 0
    for data, parts, strides in [
        (x, torch.zeros(2, 8), (8, 1)),
        (x, torch.full((8, 2), torch.nan), (1, 2)),
        (x, torch.randn(16), (0, 1)),
        (x.bfloat16().float(), torch.zeros(2, 8).bfloat16(), (8, 1)),
        ((9 * x).abs().int(), torch.zeros(2, 8).int(), (8, 1)),
    ]:
        found = tried(partial_sums, configs("B", 32, 64, 128), by_blocks, data, parts, 100, *strides)
        assert found == ([32, 64, 128], True)


def partial_sums_that_are_short_or_in_the_wrong_row_are_outvoted():
    for fault in 1, 2:
        candidates = [triton.Config({"B": 128, "FAULT": fault}), *configs("B", 32, 64)]
        found = tried(partial_sums, candidates, by_blocks, torch.rand(2, 100).cumsum(0), torch.zeros(2, 8), 100, 8, 1)
        assert found == ([32, 64], True)


@triton.jit
def misplace(x, out, case, B: tl.constexpr, FOLD: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.atomic_add(out + (at % B if FOLD else at ^ (B // 64)), tl.load(x + at))


def misplaced_values_with_the_same_sum_are_no_partial_sums():
    for fold in False, True:
        candidates = [triton.Config({"B": size, "FOLD": fold}) for size in (32, 64)]
        with pytest.raises(WarptuneError, match="disagree on out"):
            tried(misplace, candidates, lambda meta: (128 // meta["B"],), torch.randn(128), torch.zeros(128))


@triton.jit
def with_workspace(x, out, work, case, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(work + at, at // B)
    tl.store(out + at, tl.load(x + at))


def scratch_is_left_out_of_the_comparison():
    call = with_workspace, configs("B", 32, 64), lambda meta: (64 // meta["B"],), *torch.randn(3, 64)
    with pytest.raises(WarptuneError, match="--scratch with_workspace:work"):
        tried(*call)
    assert tried(*call, scratch=["work"]) == ([32, 64], True)
    constant = {"reference": lambda args: {"out": torch.ones(64)}}  # The configs must then agree on made-up data.
    assert tried(*call[:3], *torch.ones(3, 64) * torch.tensor([[1], [0], [9]]), **constant) == ([32, 64], True)
    with pytest.raises(InvalidInput, match="Did you mean 'work'"):
        tried(*call, scratch=["wrk"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPTUNE_SCRATCH", "other:x workspace:x with_workspace:work")
        assert tried(*call) == ([32, 64], True)
        patch.setenv("WARPTUNE_SCRATCH", "autotune_checks.with_workspace:wrk")
        with pytest.raises(InvalidInput, match="Did you mean 'work'"):
            tried(*call)


@triton.jit
def spilling(x, out, case, SPILL: tl.constexpr):
    """Stores nothing to x if SPILL is negative, and leaves other values there if it is 9."""
    at = tl.arange(0, 64)
    doubled = 2 * tl.load(x + at)
    if SPILL > 0:
        place = x + at
        tl.store(place, doubled + (SPILL == 9))
        tl.debug_barrier()
        doubled = tl.load(place) - (SPILL == 9)
    tl.store(out + at, doubled)


def an_input_may_be_spilled_to_only_if_it_is_declared_overwritten():
    call = spilling, configs("SPILL", -1, 1), (1,)
    assert tried(*call, *torch.randn(2, 64), restore_value=["x"]) == ([1], True)
    assert tried(*call, *torch.randn(2, 64), scratch=["x"]) == ([-1, 1], True)
    with pytest.raises(WarptuneError, match="disagree on x"):
        tried(*call, *torch.randn(2, 64))


def what_looks_like_a_spill_is_still_checked_as_an_output():
    candidates = configs("SPILL", -1, -2, -3, 9, 1, 2)
    assert tried(spilling, candidates, (1,), *torch.randn(2, 64), restore_value=["x"]) == ([1, 2], True)


@triton.jit
def scribbling(x, out, case, WAY: tl.constexpr):
    at = tl.arange(0, 64)
    values = tl.load(x + at)
    if WAY == 3:
        tl.store(x + 63, 0)
    tl.debug_barrier()
    tl.store(out + at, values + tl.load(x))


def a_store_that_is_not_read_back_is_no_spill():
    assert tried(scribbling, configs("WAY", 1, 2, 3), (1,), *torch.randn(2, 64), restore_value=["x"]) == ([1, 2], True)


@triton.jit
def counting(x, counts, n, case, B: tl.constexpr):
    """Counts twice if B is 8."""
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(counts + tl.program_id(0), tl.sum((tl.load(x + at, at < n, 0) > 1).to(tl.int32)) * (1 + (B == 8)))


def partial_counts_may_be_zero():
    x = torch.rand(200)
    x[[3, 40, 41, 150]] = 2

    def grid(meta):
        return (triton.cdiv(200, meta["B"]),)

    counts = torch.zeros(25, dtype=torch.int32)
    assert tried(counting, configs("B", 8, 16, 32, 128), grid, x, counts, 200) == ([16, 32, 128], True)


@triton.jit
def histogram(x, bins, case, B: tl.constexpr):
    """Folds the upper bins into one if B is 64."""
    values = tl.load(x + tl.program_id(0) * B + tl.arange(0, B))
    tl.atomic_add(bins + tl.minimum(values, 7 - 4 * (B == 64)), 1)


def counts_in_the_wrong_bins_are_no_partial_counts():
    x, bins = torch.arange(256, dtype=torch.int32) % 8, torch.zeros(64, dtype=torch.int32)
    with pytest.raises(WarptuneError, match="disagree on bins"):
        tried(histogram, configs("B", 8, 64), lambda meta: (256 // meta["B"],), x, bins)


@triton.jit
def split_sum(x, out, case, S: tl.constexpr):
    """Adds three matrices, and leaves one out if S is 2."""
    at, total = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
    for step in tl.static_range(3 // S):
        total += tl.load(x + (tl.program_id(0) * (3 // S) + step) * 256 + at)
    out.store([tl.program_id(0) * 16, 0], total)


def a_workspace_that_a_hook_puts_in_place_of_the_output_is_checked():
    out, workspace = torch.zeros(16, 16), torch.zeros(48, 16)

    def aim(args):
        args["out"].base = out if args["S"] == 1 else workspace[: 16 * args["S"]]
        args["out"].shape = list(args["out"].base.shape)

    def finish(args, exception):
        if args["out"].base is not out:
            out.copy_(args["out"].base.view(-1, 16, 16).sum(0))

    for options in {}, {"post_hook": finish}:
        args = torch.randn(3, 16, 16), TensorDescriptor.from_tensor(out, [16, 16])
        found = tried(split_sum, configs("S", 2, 1, 3, pre_hook=aim), lambda meta: (meta["S"],), *args, **options)
        assert found == ([1, 3], True)


@triton.jit
def scale(x, out, case, FACTOR: tl.constexpr):
    tl.store(out + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) * FACTOR)


def a_reinterpreted_output_is_compared_as_its_type():
    candidates, out = configs("FACTOR", 1.0, 1.001, 1.5), triton.reinterpret(torch.zeros(64).short(), tl.float16)
    for options in {}, {"reference": lambda args: {"out": args["x"]}}:
        found = tried(scale, candidates, (1,), torch.randn(64), out, restore_value=["out"], **options)
        assert found == ([1.0, 1.001], True)


@triton.jit
def through_table(table, x, absent, case, B: tl.constexpr):
    at = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.program_id(0) * B + tl.arange(0, B)
    tl.store(at, tl.load(at) + 1)


def a_table_may_point_to_an_argument_and_a_restored_one_may_be_none():
    x = torch.arange(64.0)
    args, options = (torch.tensor([x.data_ptr()]), x, None), {"restore_value": ["absent"], "reset_to_zero": ["absent"]}
    found = tried(through_table, configs("B", 32, 64), lambda meta: (64 // meta["B"],), *args, **options)
    assert found == ([32, 64], True)
    assert x.equal(torch.arange(64.0) + 1)


@contextlib.contextmanager
def writing_meanwhile(target):
    """Gives a hook, at each call of which another thread adds one to the target."""
    calls = []

    def write():
        with torch.cuda.stream(torch.cuda.Stream()) if target.is_cuda else contextlib.nullcontext():
            calls.append(float(target.add_(1).min()))

    def hook(args):
        thread = threading.Thread(target=write)
        thread.start()
        thread.join()

    yield hook
    assert len(calls) > 3
    assert target.eq(len(calls)).all()


def what_others_write_meanwhile_is_kept():
    for case, is_copied in enumerate([True, False], 110):
        halves, cache = torch.zeros(8, N), torch.zeros(2 * N)
        with pytest.MonkeyPatch.context() as patch:
            if not is_copied:
                patch.setattr(sandbox, "_private_copy", lambda views: None)
            with writing_meanwhile(halves[1]) as hook:
                assert launch(tuned(blocks(64, 128, pre_hook=hook)), case, out=halves[0]).eq(1).all()
        assert stored(case)
    with writing_meanwhile(cache[N:]) as hook:  # even inside an argument
        kernel = tuned(blocks(64, 128, pre_hook=hook))
        favouring(kernel, BLOCK=64)
        assert launch(kernel, 112, out=cache)[:N].eq(1).all()


def a_small_view_of_a_large_cache_needs_no_copy_of_it():
    cache = torch.empty(1 << 29)
    view = cache[4096 : 4096 + N].zero_()
    with pytest.MonkeyPatch.context() as patch, warnings() as said:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 32))
        assert not sandbox.Sandbox([("out", view)]).buffers[0].is_private
        assert launch(tuned(), 113, out=view).eq(1).all()
    assert not said
    assert stored(113)


def a_fingerprint_follows_the_benchmark_the_hooks_and_the_scratch():
    def median(call, quantiles):
        return triton.testing.do_bench(call, quantiles=quantiles)

    class Repeated:
        def __init__(self, rep):
            self.rep = rep

        def __call__(self, call, quantiles):
            return triton.testing.do_bench(call, rep=self.rep, quantiles=quantiles)

    benchmarks = None, median, Repeated(5), Repeated(6), triton.testing.do_bench, triton.testing.do_bench_cudagraph
    calls = [KernelCall(tuned(do_bench=each), (), {}) for each in benchmarks]
    calls += [KernelCall(tuned(rep=rep), (), {}) for rep in (5, 6)] + [KernelCall(tuned(), (), {}, scratch=["x"])]
    calls += [KernelCall(tuned(blocks(64, pre_hook=lambda args: args["x"].zero_())), (), {})]
    assert len({fingerprint_of(call, Candidates([])) for call in calls}) == len(calls)


def the_listener_hears_of_first_calls_and_nargs_is_set_in_the_real_launch():
    heard, seen = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.knobs.autotuning, "listener", lambda **event: heard.append(event), raising=False)
        for _ in "tuned", "found":
            kernel = tuned()
            launch(kernel, 114)
        kernel[lambda meta: seen.append(kernel.nargs["n"]) or (1,)](*torch.ones(2, N), N, case=114)
    assert (seen, kernel.nargs) == ([N], None)
    assert [(each["cache_hit"], each["duration"] is None, len(each["configs_timings"])) for each in heard] == [
        (False, False, 3),
        (True, True, 1),
    ]
    assert all(each["fn"] is kernel.fn and each["best_config"] == kernel.best_config for each in heard)
    for candidates in {"BLOCK": [64, 128]}, [{"BLOCK": 64}]:
        with pytest.raises(InvalidInput, match=r"list of triton\.Config"):
            tuned(candidates)


if __name__ == "__main__":
    run_named(globals())
