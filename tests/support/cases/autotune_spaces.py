"""Cases for `autotune(space=…)`."""

import itertools
import math

import pytest
import torch
import triton
import triton.language as tl
from autotune import PLACE, product, run_named, warnings
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune import InvalidInput, WarptuneError
from warptune.runtime import autotune
from warptune.runtime.autotuning import standalone
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.standalone import ConfigSpace, record_of
from warptune.runtime.lookup.sources import source

torch.manual_seed(0)
torch.set_default_device(PLACE)
WIDE = {"B": [64, 128, 256], "U": range(1, 41), "V": range(1, 41), "num_warps": [1, 2, 4]}


@triton.jit
def total(x, out, n, case, U, V, B: tl.constexpr):
    """Right only where B >= n. U and V change nothing but the scripted time, and need no build."""
    at = tl.arange(0, B)
    tl.store(out, tl.load(out) + tl.sum(tl.load(x + at, at < n, 0)))


def bowl(B, U, V):
    return 1 + math.log(U / 9) ** 2 + math.log(V / 25) ** 2 + math.log2(B) / 100


def searched(case, n=50, cost=bowl, x=None, space=WIDE, using=autotune, **options):
    """As a new process. Returns the winner's values, and those of the configs that were timed."""
    kernel, timed = using(space=space, key=["n", "case"], **options)(total), []
    kernel._do_bench = "scripted"
    bench = lambda *args, config, **kwargs: timed.append(config.kwargs) or [cost(**config.kwargs)] * 3  # noqa: E731
    kernel._bench = bench
    x, out = torch.rand(n) if x is None else x, torch.ones(1)
    kernel[(1,)](x, out, n, case)
    assert out.allclose(1 + x.sum())
    return kernel.best_config.kwargs, timed


def job_of(case):
    jobs = source().jobs("triton:autotune_spaces.total")
    [job] = [job for job in jobs if job.problems[0]["case"] == case]
    return job, source().trials(job.id)


def a_search_finds_the_best_of_a_large_space_and_teaches_the_next_key():
    best, _ = searched(1, trials=40)
    assert bowl(**best) < 1.1
    job, trials = job_of(1)
    assert (job.trials, job.progress[0].trials, len(trials)) == (40, 40, 40)
    assert min(trials, key=lambda trial: trial.time_us).config == job.results[0].config
    assert bowl(**searched(2, trials=5)[0]) <= bowl(**best)
    assert searched(1, trials=40) == (best, [])
    assert searched(1, trials=4)[1]


def a_stored_winner_of_a_space_is_found_without_listing_it():
    huge, made = WIDE | {"U": range(1, 1001), "V": range(1, 1001)}, itertools.count()
    best, _ = searched(3, space=huge, trials=3)
    with pytest.MonkeyPatch.context() as patch:
        make = ConfigSpace._config
        patch.setattr(ConfigSpace, "_config", lambda *args: (next(made), make(*args))[1])
        assert searched(3, space=huge, trials=3) == (best, [])
        patch.setenv("WARPTUNE_AUTOTUNE", "never")
        assert searched(3, n=60, space=huge, trials=3) == (best, [])
    assert next(made) < 50
    with pytest.raises(InvalidInput, match="has 9,000,000"):
        searched(3, space=huge, prune_configs_by={"early_config_prune": lambda configs, named, **_: configs})


def the_least_budget_still_gives_a_result_that_other_configs_confirm():
    searched(4, seconds=1e-3)
    assert (job_of(4)[0].seconds, job_of(4)[0].progress[0].trials) == (1e-3, 3)
    assert len(searched(12, trials=1)[1]) == 3


def pruning_functions_see_the_whole_space():
    sizes, small = [], WIDE | {"U": [1, 9, 40], "num_warps": 4}

    def prune(configs, named, **_):
        sizes.append(len(configs))
        return [config for config in configs if config.kwargs["B"] >= named["n"]]

    pruning = {"early_config_prune": prune, "perf_model": lambda B, U, V, **_: bowl(B, U, V), "top_k": 4}
    best, timed = searched(5, n=200, space=small, trials=20, prune_configs_by=pruning)
    assert (best, sizes) == ({"B": 256, "U": 9, "V": 25}, [360])
    assert {each["V"] for each in timed} == {24, 25, 26, 27}
    assert searched(5, n=200, space=small, trials=20, prune_configs_by=pruning) == (best, [])


def wrong_configs_that_are_fast_neither_win_nor_outvote():
    def cost(B, U, V):
        return bowl(B, U, V) * (1 if B == 32 else 10)

    space = WIDE | {"B": [32, 64, 128, 256, 512], "num_warps": 4}
    for case, options in (6, {}), (7, {"reference": lambda args: {"out": args["out"] + args["x"].sum()}}):
        with warnings() as said:
            assert searched(case, cost=cost, space=space, trials=16, **options)[0]["B"] != 32
        assert "dropped" in said[0]
        assert all((trial.status == "wrong") == (trial.config["B"] == 32) for trial in job_of(case)[1])
    for halves in {"B": [32, 64], "U": [1, 2], "V": 1}, space | {"B": [32, 64]}:
        with pytest.raises(WarptuneError, match="nothing tells which is right"):
            searched(8, cost=cost, space=halves, trials=8)


def a_wrong_launch_option_gains_no_votes_from_being_tried_more():
    for wrong in 4, 8:
        short = triton.heuristics({"B": lambda args, wrong=wrong: 32 if args["num_warps"] == wrong else 64})(total)
        kernel = autotune(space={"U": [1, 2, 3], "V": 1, "num_warps": [4, 8]}, key=["n", "case"], trials=3)(short)
        with pytest.raises(WarptuneError, match="nothing tells which is right"):
            kernel[(1,)](torch.rand(50), torch.ones(1), 50, 13)


def a_search_on_data_that_proves_nothing_waits_for_other_data():
    kernel = autotune(space={"B": [32, 64], "U": [1, 2], "V": 1}, key=["n", "case"])(total)
    for _ in range(2):
        kernel[(1,)](torch.zeros(50), torch.ones(1), 50, 9)
    assert not kernel.cache
    with pytest.raises(WarptuneError, match="nothing tells which is right"):
        kernel[(1,)](torch.rand(50), torch.ones(1), 50, 9)


@triton.jit
def double(source, target, ROWS: tl.constexpr):
    at = tl.program_id(0) * ROWS
    target.store([at, 0], 2 * source.load([at, 0]))


def a_space_may_have_a_hook_and_options_that_are_none():
    def shape_blocks(args):
        args["source"].block_shape = args["target"].block_shape = [args["ROWS"], 32]
        args["target"].base.zero_()

    kernel = autotune(space={"ROWS": [8, 16], "maxnreg": [None, 128], "pre_hook": shape_blocks}, key=[])(double)
    x, out = torch.randn(2, 32, 32)
    kernel[lambda meta: (32 // meta["ROWS"],)](*(TensorDescriptor.from_tensor(each, [1, 32]) for each in (x, out)))
    assert out.equal(2 * x)
    assert set(kernel.configs_timings) == set(kernel.warptune_space)
    [job] = source().jobs("triton:autotune_spaces.double")
    assert all(bool(trial.compile_s) == (PLACE == "cuda") for trial in source().trials(job.id))


def a_space_gives_each_config_once_in_every_way():
    space = ConfigSpace({"A": [1, 2, 3], "num_warps": [None, 8], "T": [tl.float16, (1, 2)], "C": "text"})
    configs = list(space)
    assert len(set(configs)) == len(space) == 12
    assert space[:] == configs == [space.find(record_of(config)) for config in configs]
    assert sum(math.prod(map(len, part.values())) for part in space.parts()) == 12
    listed, backwards, fewer = (Candidates(each, space) for each in (configs, configs[::-1], configs[1:]))
    assert listed.records == [*map(record_of, configs)]
    assert [*map(backwards.find, listed.records)] == configs
    assert listed.description == backwards.description != fewer.description
    for change in {"A": 4}, {"D": 1}, {"num_stages": 9}:
        assert space.find(record := record_of(configs[0]) | change) is listed.find(record) is None


def an_exported_autotune_takes_a_winner_from_a_space_or_times_a_sample():
    device = "cpu-interpreter" if PLACE == "cpu" else torch.cuda.get_device_name().casefold()
    problem = {"n": 50, "case": 10, "x:dtype": "float32", "out:dtype": "float32"}
    winner = standalone.Winner(triton.__version__, problem, record_of(triton.Config({"B": 64, "U": 7, "V": 8})))
    key = "triton:autotune_spaces.total", device, standalone.source_digest(total)
    options = {"using": standalone.autotune, "trials": 5}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(standalone.WINNERS, key, [winner])
        assert searched(10, **options)[0] == {"B": 64, "U": 7, "V": 8}
        pruning = {"early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["B"] > 64]}
        _, timed = searched(10, prune_configs_by=pruning, **options)
    assert [each["B"] > 64 for each in timed] == [True] * 5


def a_bad_space_or_budget_is_refused():
    for options, message in [
        ({}, "needs configs or a space"),
        ({"configs": [triton.Config({})], "space": WIDE}, "not both"),
        ({"configs": [triton.Config({})], "trials": 3}, "are for a space"),
        ({"space": [WIDE]}, "must be a dict"),
        ({"space": {"B": []}}, "B must have 1 to 1,000 values"),
        ({"space": {"B": range(10**12)}}, "B must have 1 to 1,000 values"),
        ({"space": {"B": {64, 128}}}, "not a set"),
        ({"space": {"num_warp": [4]}}, "Did you mean 'num_warps'"),
        ({"space": WIDE, "trials": 0}, "trials must be"),
        ({"space": WIDE, "seconds": math.nan}, "seconds must be"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            autotune(key=["n"], **options)(total)
    with pytest.raises(InvalidInput, match="U is a object, which has no stored form"):
        searched(11, space=WIDE | {"U": [object()]})


def gpu_a_search_passes_over_configs_that_do_not_build_or_fit():
    space = {"BLOCK": [32, 128], "DEPTH": [8, 128], "num_stages": [2, 8]}
    kernel, (a, b, out) = autotune(space=space, key=["K"])(product), torch.randn(3, 1024, 1024, dtype=torch.bfloat16)
    kernel[lambda meta: (1024 // meta["BLOCK"],) * 2](a, b, out, 1024)
    torch.testing.assert_close(out.float(), a.float() @ b.float(), rtol=1e-2, atol=0.1)
    [job] = [job for job in source().jobs("triton:autotune.product") if job.problems[0]["K"] == 1024]
    statuses = sorted(trial.status for trial in source().trials(job.id))
    assert statuses == ["compile_error"] * 4 + ["ok"] * 3 + ["out_of_resources"]
    with pytest.raises(WarptuneError, match=r"no config of product could run \(4 compile_error\)"):
        autotune(space=space | {"DEPTH": 8}, key=["K"])(product)[(1,)](a, b, out, 1024)


if __name__ == "__main__":
    run_named(globals())
