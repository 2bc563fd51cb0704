"""Cases for `autotune`, on a GPU or in the interpreter. As a script it runs those named, and prints how each ended."""

import contextlib
import json
import logging
import runpy
import socket
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune import InvalidInput, WarptuneError
from warptune.kernels import Tolerance
from warptune.records import Trial, Tuning
from warptune.runtime import autotune
from warptune.runtime.autotuning import timing
from warptune.runtime.autotuning.cache import fingerprint_of
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.trials import Trials
from warptune.runtime.lookup.sources import source

PLACE = "cpu" if triton.knobs.runtime.interpret else "cuda"
N = 200


@triton.jit
def add_to(x, out, n, case, BLOCK: tl.constexpr, SLIP: tl.constexpr = 0):
    """`case` gives each case a key of its own."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + at, tl.load(x + at, at < n) + tl.where(at == 7, SLIP, 0), at < n)


@triton.jit
def copy_tiles(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK
    target.store([at, 0], source.load([at, 0]) + target.load([at, 0]))


def blocks(*sizes, slip=0, **options):
    return [triton.Config({"BLOCK": size, "SLIP": slip}, **options) for size in sizes]


def tuned(configs=None, **options):
    return autotune(configs or blocks(64, 128, 256), key=["n", "case"], **options)(add_to)


def launch(kernel, case, x=None, out=None, n=N):
    """By default it adds ones to ones."""
    x, out = (torch.ones(n, device=PLACE) if given is None else given for given in (x, out))
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, case=case)
    return out


def favouring(kernel, **wanted):
    """Gives the kernel a `do_bench` by which these options win. Returns the configs that it is asked about."""
    asked, bench = [], kernel._bench

    def scripted(*args, config, **kwargs):
        asked.append(config)
        return bench(*args, config=config, **kwargs)

    def do_bench(call, quantiles):
        call()
        return [1e5 if wanted.items() <= asked[-1].kwargs.items() else 2e5] * 3

    kernel._bench, kernel._do_bench = scripted, do_bench
    return asked


def stored(case):
    device = "cpu-interpreter" if PLACE == "cpu" else torch.cuda.get_device_name()
    return [each for each in source().results("triton:autotune.add_to", device) if each.problem["case"] == case]


@contextlib.contextmanager
def warnings():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("warptune").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("warptune").removeHandler(handler)


def an_atomic_kernel_changes_its_tensors_once():
    kernel, x, out = tuned(), torch.ones(N, device=PLACE), torch.ones(N, device=PLACE, requires_grad=True)
    assert launch(kernel, 1, x, out).eq(2).all()
    assert launch(kernel, 1, x, out).eq(3).all()
    assert x.eq(1).all()
    assert out._version == x._version == 0
    [result] = stored(1)
    assert result.problem == {"n": N, "case": 1, "x:dtype": "float32", "out:dtype": "float32"}
    assert (result.config, result.provenance.verified) == (kernel.best_config.all_kwargs(), "consensus")


def views_of_one_storage_change_once_even_beyond_their_ends():
    whole = torch.ones(3 * N, device=PLACE)
    launch(tuned(), 2, whole[:N], whole[N : N + 1])
    assert whole.tolist() == [1] * N + [2] * N + [1] * N
    launch(tuned(), 3, whole, whole)
    assert whole.tolist() == [2] * 2 * N + [1] * N


def descriptors_are_restored_and_their_hooks_run():
    def shape_blocks(args):
        args["source"].block_shape = args["target"].block_shape = [args["BLOCK"], 32]

    kernel = autotune([triton.Config({"BLOCK": size}, pre_hook=shape_blocks) for size in (8, 16)], key=[])(copy_tiles)
    x, out = torch.ones(2, 32, 32, device=PLACE)
    kernel[lambda meta: (32 // meta["BLOCK"],)](*(TensorDescriptor.from_tensor(each, [1, 32]) for each in (x, out)))
    assert out.eq(2).all()


def a_stored_winner_is_not_timed_again_unless_the_candidates_change():
    first, second, other = tuned(), tuned(), tuned(blocks(64, 256))
    asked = [favouring(first, BLOCK=128), favouring(second, BLOCK=64), favouring(other, BLOCK=64)]
    for kernel in (first, second, other):
        assert launch(kernel, 4).eq(2).all()
    assert [len(each) for each in asked] == [3, 0, 2]
    assert [kernel.best_config.kwargs["BLOCK"] for kernel in (first, second, other)] == [128, 128, 64]


def a_stored_config_from_outside_the_list_is_not_used():
    launch(tuned(), 5)
    [result] = stored(5)
    foreign = {"problem": result.problem | {"case": 6}, "config": result.config | {"SLIP": 9}}
    trial = Trial(problem={}, config=foreign["config"], status="ok", time_us=1)
    assert source().publish(Tuning(result=result.model_copy(update=foreign), trials=[trial], elapsed_s=1))
    assert launch(tuned(), 6).eq(2).all()


def the_majority_outvotes_a_quick_config_with_one_wrong_element():
    kernel = tuned(blocks(256, slip=1) + blocks(64, 128))
    favouring(kernel, SLIP=1)
    out = torch.full((2 * N,), 1e30, device=PLACE)
    out[:N], out[-1] = 1, torch.nan
    with warnings() as said:
        assert launch(kernel, 7, out=out)[:N].eq(2).all()
    assert "dropped 1 of 3" in said[0]
    assert "1 of 400 elements of out are wrong" in stored(7)[0].notes[0]


def rounding_and_nan_in_the_data_are_no_disagreement():
    x = torch.ones(N, device=PLACE)
    x[3], x[4] = torch.nan, torch.inf
    configs = blocks(64, 128, slip=0.0) + blocks(256, slip=1e-4)
    with warnings() as said:
        launch(tuned(configs), 8, x)
        assert not said
        launch(tuned(configs, tolerance=1e-6), 8, x)
        assert "dropped 1 of 3" in said[0]


def with_no_majority_the_error_names_two_configs_the_tensor_and_the_remedies():
    out = torch.ones(N, device=PLACE)
    wrong = [config for warps in (2, 4, 8) for config in blocks(128, slip=1, num_warps=warps)]
    with pytest.raises(WarptuneError) as raised:
        launch(tuned(wrong + blocks(64)), 9, out=out)
    for part in ("BLOCK: 64", "BLOCK: 128", "on out", "reference=", 'scratch=["out"]', "run --scratch add_to:out"):
        assert part in str(raised.value)
    assert out.eq(1).all()
    assert not stored(9)


def a_reference_outvotes_the_majority_and_its_stored_winner():
    configs = blocks(64, 128, slip=1) + blocks(256)
    assert not launch(tuned(configs), 10).eq(2).all()
    kernel = tuned(configs, reference=lambda args: {"out": args["out"].add_(args["x"])})
    assert launch(kernel, 10).eq(2).all()
    assert stored(10)[0].provenance.verified == "reference"


def a_reference_sees_what_the_hook_did():
    options = {"pre_hook": lambda args, reset_only=False: args["out"].fill_(3)}
    assert launch(tuned(reference=lambda args: {"out": args["out"] + args["x"]}, **options), 24).eq(4).all()


def an_empty_batch_chooses_nothing():
    configs = blocks(256, slip=1) + blocks(64, 128)
    kernel, empty = autotune(configs, key=["case"])(add_to), torch.ones(0, device=PLACE)
    favouring(kernel, SLIP=1)
    launch(kernel, 25, empty, empty, n=0)
    assert not stored(25)
    assert launch(kernel, 25).eq(2).all()
    assert stored(25)[0].config["SLIP"] == 0


def a_call_that_changes_nothing_stores_nothing_and_the_next_is_checked():
    kernel = autotune(blocks(256, slip=1) + blocks(64, 128), key=["case"])(add_to)
    favouring(kernel, SLIP=1)
    with warnings() as said:
        for _ in range(2):
            kernel[(1,)](*torch.ones(2, N, device=PLACE), 0, case=26)
    assert ["none could be checked" in each for each in said] == [True]
    assert not stored(26)
    assert launch(kernel, 26).eq(2).all()
    assert stored(26)


def a_key_that_is_no_argument_is_passed_over_with_a_warning():
    with warnings() as said:
        assert launch(autotune(blocks(64, 128), key=["case", "BT"])(add_to), 27).eq(2).all()
    assert "unknown argument 'BT'" in said[0]


def a_fingerprint_follows_a_partial_reference():
    def times(args, factor):
        return {"out": args["x"] * factor}

    def plus(args, factor):
        return {"out": args["x"] + factor}

    references = [partial(times, factor=1), partial(times, factor=1), partial(times, factor=9), partial(plus, factor=1)]
    first, *others = (
        fingerprint_of(KernelCall(tuned(), (), {}, reference), Candidates([])) for reference in references
    )
    assert [first == other for other in others] == [True, False, False]


def errors_name_their_cause_and_leave_the_tensors_alone():
    out = torch.ones(N, device=PLACE)
    for reference, message in [
        (lambda args: {"out": args["x"]}, "no config of add_to agrees with its reference"),
        (lambda args: args["x"], "dict of tensors by argument name, not a Tensor"),
        (lambda args: {"oot": args["x"]}, "Did you mean 'out'"),
        (lambda args: {"out": args["x"][:3]}, r"of shape \(200,\)"),
    ]:
        with pytest.raises(WarptuneError, match=message):
            launch(tuned(reference=reference), 11, out=out)
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        tuned()[(1,)](out, out, N, 11, BLOCK=64)
    with pytest.raises(InvalidInput, match="unknown argument 'm'"):
        autotune(blocks(64), key=[], restore_value=["m"])(add_to)
    with pytest.raises(InvalidInput, match=r"above @triton\.jit"):
        autotune(blocks(64), key=[])(add_to.fn)
    for tolerance in ("0.1", -1, Tolerance(absolute=float("nan"))):
        with pytest.raises(InvalidInput, match="tolerance must be finite"):
            tuned(tolerance=tolerance)
    assert out.eq(1).all()
    assert not stored(11)


def a_config_that_does_not_fit_is_passed_over():
    def too_large(args):
        raise OutOfResources(2, 1, "shared memory")

    assert launch(tuned(blocks(256, pre_hook=too_large) + blocks(64, 128)), 12).eq(2).all()
    assert "OutOfResources" in stored(12)[0].notes[0]
    with pytest.raises(OutOfResources):
        launch(tuned(blocks(64, 128, pre_hook=too_large)), 13)


def hooks_come_in_pairs_and_a_first_call_resets_whoever_tuned():
    events = []
    hooks = {
        "pre_hook": lambda args, reset_only=False: events.append("reset" if reset_only else "before"),
        "post_hook": lambda args, exception: events.append("after"),
    }
    launch(tuned(**hooks), 14)
    assert len(events) > 6
    assert events == ["before", "after"] * (len(events) // 2) + ["reset"]
    for _ in ("tuned", "found"):
        assert launch(tuned(reset_to_zero=["out"]), 15).eq(1).all()
    assert launch(tuned(blocks(256, slip=1) + blocks(64, 128), restore_value=["out"]), 16).eq(2).all()
    assert stored(16)[0].notes
    assert launch(tuned(blocks(64, 128, pre_hook=lambda args: args["out"].mul_(3))), 17).eq(4).all()


def pruning_and_heuristics_are_honoured():
    pruning = {
        "early_config_prune": lambda configs, args, case, **rest: [c for c in configs if c.kwargs["BLOCK"] < args["n"]],
        "perf_model": lambda BLOCK, **rest: -BLOCK,
        "top_k": 2,
    }
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64, 128, 256)]
    inner = triton.heuristics({"SLIP": lambda args: 5})(add_to)
    kernel = autotune(configs, key=["n", "case"], prune_configs_by=pruning)(inner)
    asked = favouring(kernel, BLOCK=64)
    assert launch(kernel, 18)[7] == 7
    assert {config.kwargs["BLOCK"] for config in asked} == {64, 128}
    assert stored(18)[0].config["BLOCK"] == 64


def hopeless_configs_are_timed_once_and_kept_from_a_do_bench_that_agrees():
    times_us, sampled = {16: 900.0, 32: 15.0, 64: 10.0, 128: 10.5, 256: 11.5}, []

    class Timer:
        method = "scripted"

        def samples(self, launch, restore, count):
            sampled.append(launch.args[0].kwargs["BLOCK"])
            return [times_us[sampled[-1]]] * count

    kernel = tuned(blocks(*times_us))
    kernel._bench = lambda config: times_us[config.kwargs["BLOCK"]] / 1e3
    kernel._do_bench = kernel._bench
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "GpuTimer", Timer)
        ranked, _ = timing.rank(Trials(KernelCall(kernel, (), {})), kernel.configs, on_gpu=True)
    assert [sampled.count(block) for block in times_us] == [1, 3, 19, 19, 7]
    assert [timed.config.kwargs["BLOCK"] for timed in ranked] == [64, 128, 256]


def a_do_bench_times_bare_launches_on_copies_while_other_threads_launch_as_usual():
    x, out = torch.ones(2, N, device=PLACE)
    address, launches, benchmarks = out.data_ptr(), [], []
    noting = triton.heuristics({"SLIP": lambda args: launches.append((args["out"], out.data_ptr())) or 0})(add_to)

    def do_bench(call, quantiles):
        call(), call()
        with ThreadPoolExecutor(1) as other:
            other.submit(noting[(1,)], x, out, N, 0, BLOCK=256).result()
        benchmarks.append(launches[-3:])
        return [1.0] * 3

    configs = [triton.Config({"BLOCK": size}) for size in (256, 512)]
    autotune(configs, key=["case"], do_bench=do_bench)(noting)[(1,)](x, out=out, n=N, case=977)
    assert len(benchmarks) == 2
    for (first, seen), (second, _), (others, _) in benchmarks:
        assert (first is second, seen) == (True, address)  # Nothing is made or redirected for a launch.
        assert (first.data_ptr() != address, others is out) == (True, True)
    assert out.eq(4).all()
    assert "run" not in vars(noting)


def a_benchmark_may_launch_inside_an_op():
    @torch.library.custom_op("cases::add_to", mutates_args=["out"])
    def op(x: torch.Tensor, out: torch.Tensor) -> None:
        add_to[(1,)](x, out, N, 0, BLOCK=256)

    kernel = tuned()
    kernel._do_bench, kernel._bench = "scripted", lambda x, out, *_, **__: op(x, out) or 1.0
    assert launch(kernel, 978).eq(2).all()


def a_benchmarks_descriptors_follow_their_hook_on_one_view_of_the_copy():
    source, target = (TensorDescriptor.from_tensor(torch.ones(32, 16, device=PLACE), [8, 16]) for _ in range(2))
    seen, benchmarks = [], []

    def hook(args):
        args["source"].block_shape = args["target"].block_shape = [args["BLOCK"], 16]

    def do_bench(call, quantiles):
        call(), call()
        benchmarks.append(seen[-2:])
        return [1.0] * 3

    noting = triton.heuristics({"BLOCK": lambda args: seen.append(args["target"]) or args["BLOCK"]})(copy_tiles)
    configs = [triton.Config({"BLOCK": size}, pre_hook=hook) for size in (16, 32)]
    autotune(configs, key=[], do_bench=do_bench)(noting)[lambda meta: (32 // meta["BLOCK"],)](source, target)
    assert sorted(first.block_shape for first, _ in benchmarks) == [[16, 16], [32, 16]]
    assert all(first.base is second.base is not target.base for first, second in benchmarks)
    assert target.base.eq(2).all()


def with_no_room_for_copies_the_first_config_runs():
    def exhaust(args, reset_only=False):
        if not reset_only:
            args["out"].zero_()
            raise torch.OutOfMemoryError

    with warnings() as said:
        assert launch(tuned(pre_hook=exhaust), 22).eq(2).all()
    assert "no room" in said[0]
    assert not stored(22)


def integers_must_be_equal():
    x, out = torch.full((2, N), 10**6, dtype=torch.int32, device=PLACE)
    with warnings() as said:
        assert launch(tuned(blocks(256, slip=1) + blocks(64, 128)), 23, x, out).eq(2 * 10**6).all()
    assert "1 of 200 elements of out are wrong" in said[0]


def a_fingerprint_follows_code_and_not_comments():
    def fingerprint(body):
        with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
            print(f"import triton\n@triton.jit\ndef inner(x):\n    {body}", file=file)
            print("@triton.jit\ndef outer(x):\n    inner(x)", file=file, flush=True)
            outer = runpy.run_path(file.name)["outer"]
            return fingerprint_of(KernelCall(autotune([], key=[])(outer), (), {}), Candidates([]))

    assert fingerprint("return x") == fingerprint("# Why.\n    return x") != fingerprint("return -x")


def after_a_graph_break_tuning_is_not_traced():
    graphs, kernel = [], tuned(pre_hook=lambda args, reset_only=False: None)  # torch.compile refuses hooks

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def compiled(x):
        out = x + 1
        kernel[(4,)](x, out, N, 19)
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.utils._triton.has_triton", lambda: True)  # So it sees an autotuner, as with a GPU.
        assert compiled(torch.ones(N, device=PLACE)).eq(3).all()
    assert stored(19)
    assert not graphs[1:]


def a_service_that_is_down_costs_one_warning():
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch, warnings() as said:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("WARPTUNE_SERVER", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert launch(tuned(), 20).eq(2).all()
        assert launch(tuned(), 21).eq(2).all()
    assert len(said) == 1


def gpu_threads_that_miss_together_tune_once():
    kernel = tuned()
    asked = favouring(kernel, BLOCK=64)
    with ThreadPoolExecutor(4) as threads:
        assert all(out.eq(2).all() for out in threads.map(lambda _: launch(kernel, 30), range(4)))
    assert len(asked) == 3


def gpu_a_captured_call_is_not_tuned_and_a_later_one_is():
    kernel, graph = tuned(), torch.cuda.CUDAGraph()
    x, out = torch.ones(2, N, device=PLACE)
    add_to[(1,)](x, x.clone(), N, 31, BLOCK=256)
    with warnings() as said, torch.cuda.graph(graph):
        launch(kernel, 31, x, out)
    assert "CUDA graph" in said[0]
    graph.replay()
    assert out.eq(2).all()
    assert not stored(31)
    assert launch(kernel, 31, x, out).eq(3).all()
    later = tuned()
    with warnings() as said, torch.cuda.graph(torch.cuda.CUDAGraph()):
        launch(later, 31, x, out)
    assert not said
    assert later.best_config.all_kwargs() == stored(31)[0].config


def gpu_torch_compile_takes_the_kernel_whole():
    kernel = tuned(restore_value=["out"])

    @torch.compile(fullgraph=True)
    def compiled(x):
        out = x + 1
        kernel[lambda meta: (triton.cdiv(N, meta["BLOCK"]),)](x, out, N, 32)
        return out

    assert compiled(torch.ones(N, device=PLACE)).eq(3).all()


@triton.jit
def product(a, b, out, K: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    tl.static_assert(DEPTH >= 16)
    row, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        total = tl.dot(tl.load(a + row[:, None] * K + depth), tl.load(b + depth[:, None] * K + column), total)
    tl.store(out + row[:, None] * K + column, total)


# Block, depth and stages: the third needs too much shared memory, and the fourth does not build.
TILES = [(16, 16, 2), (128, 64, 3), (128, 128, 8), (64, 8, 2), (32, 32, 2)]
PRODUCTS = [triton.Config({"BLOCK": block, "DEPTH": depth}, num_stages=stages) for block, depth, stages in TILES]


def gpu_a_matmul_gets_its_quickest_tile_that_fits():
    for size, options in [(2048, {}), (4096, {"do_bench": triton.testing.do_bench})]:
        kernel = autotune(PRODUCTS, key=["K"], **options)(product)
        a, b, out = torch.randn(3, size, size, device=PLACE, dtype=torch.bfloat16)
        with warnings() as said:
            kernel[lambda meta: (meta["K"] // meta["BLOCK"],) * 2](a, b, out, size)
        torch.testing.assert_close(out.float(), a.float() @ b.float(), rtol=1e-2, atol=0.1)
        assert not said
        assert (kernel.best_config, len(kernel.configs_timings)) == (PRODUCTS[1], 3)


def run_named(cases):
    endings = {}
    for name in sys.argv[1:]:
        try:
            endings[name] = cases[name]()
        except BaseException:
            endings[name] = traceback.format_exc()
    print(json.dumps(endings))


if __name__ == "__main__":
    run_named(globals())
