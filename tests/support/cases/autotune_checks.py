"""Cases for how `autotune` tells right configs from wrong ones, and for what its trials leave alone."""

import contextlib
import itertools
import random
import threading
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from autotune import PLACE, N, blocks, favouring, launch, stored, tuned, warnings
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune import InvalidInput, WarptuneError
from warptune.runtime import autotune
from warptune.runtime.autotuning import sandbox
from warptune.runtime.autotuning.cache import fingerprint_of
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.compare import Expected
from warptune.runtime.autotuning.kernel_call import KernelCall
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
    module = Path(kernel.fn.__code__.co_filename).stem
    results = source().results(f"triton:{module}.{kernel.fn.__name__}", device)
    passed = sorted({next(iter(config.kwargs.values())) for config in tuner.configs_timings})
    return passed, any(result.problem["case"] == case for result in results)


@contextlib.contextmanager
def few_repeats():
    """The interpreter would spend most of a case on the winner's 48 launches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeat, "_INTERPRETER_SECONDS", 0)
        yield


@triton.jit
def row_sum(x, out, n, case, B: tl.constexpr):
    """Right only where B >= n."""
    at = tl.arange(0, B)
    tl.store(out + tl.program_id(0), tl.sum(tl.maximum(tl.load(x + tl.program_id(0) * n + at, at < n, 0), 0)))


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
