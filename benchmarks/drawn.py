"""Races the public ops against their fastest baseline, on problems drawn from a seed or on a named suite.

python benchmarks/drawn.py matmul --seed 7                      untuned, with the shipped results
python benchmarks/drawn.py matmul --seed 7 --no-shipped         by the cost model alone
python benchmarks/drawn.py matmul --seed 7 --write drawn.json   for `warptune tune matmul --problems drawn.json`
python benchmarks/drawn.py matmul --seed 7 --db sqlite:///tuned.db
python benchmarks/drawn.py matmul --suite llm
python benchmarks/drawn.py attention --seed 7
python benchmarks/drawn.py matmul --builds llama-3-8b           `warmup` of every m, from an empty compile cache

With TRITON_INTERPRET=1 and `--suite selftest` the race needs no GPU. With none, `--builds` compiles for sm_90.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from warptune import runtime
from warptune.kernels import Quantised
from warptune.kernels.attention import suites as attention_suites
from warptune.kernels.core.problems import parse_problem, suite
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.models.public import EXPERTS, PROJECTIONS, drawn
from warptune.records import Answer, Problem
from warptune.runtime.lookup.resolver import configs, registry
from warptune.runtime.precompile import precompile
from warptune.runtime.snapshots import lookups_of
from warptune.tuner.compile import dry_run
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer, Timing, time_in_rounds

MODELS = {"matmul": PROJECTIONS, "scaled_matmul": PROJECTIONS, "grouped_matmul": EXPERTS}
OURS = "warptune"
LARGEST_ERROR = 0.01  # Of the whole output, by its norm. The tests check each element.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def public_call(name: str, problem: Any, inputs: Any) -> Callable[[], torch.Tensor]:
    if name == "attention":
        if problem.ragged or problem.page_size or problem.fp8 or problem.sinks:
            sys.exit("of attention's problems, only those with whole, contiguous 16-bit sequences are raced here")
        mask = {"causal": problem.causal, "window": problem.window}
        return partial(runtime.attention, *inputs[:3], **mask, softcap=problem.softcap or None)
    dtype = problem.output_dtype
    if name == "matmul":
        a, b, scale, bias, residual = inputs
        torch.backends.cuda.matmul.allow_tf32 = problem.dtype == "tf32"
        fused = {"scale": scale, "bias": bias, "residual": residual, "epilogue": problem.epilogue}
        return partial(runtime.matmul, a, b, **fused, out_dtype=dtype)
    a, b, scale_a, scale_b, tensor_scale_a, tensor_scale_b, bias, offsets, *zero_points = inputs
    if zero_points:
        b, scale_b = Quantised(b, scale_b, None, problem.format, True, zero_points=zero_points[0], k=problem.k), None
    options = {"tensor_scale_a": tensor_scale_a, "tensor_scale_b": tensor_scale_b, "out_dtype": dtype}
    options |= {"format": problem.format, "swizzled": problem.swizzled}
    if name == "scaled_matmul":
        return partial(runtime.scaled_matmul, a, b, scale_a, scale_b, bias=bias, **options)
    return partial(runtime.grouped_matmul, a, b, offsets, scale_a, scale_b, **options)


def race(name: str, fields: Problem, timer: Any, rounds: int, skipped: list[str]) -> dict[str, float]:
    """Microseconds by contestant."""
    kernel = registry().get(name)
    problem = parse_problem(kernel, fields)
    inputs = kernel.inputs(problem, DEVICE)
    expected, calls = kernel.reference(problem, *inputs).float(), {OURS: public_call(name, problem, inputs)}
    for _ in range(3 if DEVICE.type == "cuda" else 1):  # The third call is the first to be replayed.
        if not (error := float((calls[OURS]() - expected).norm() / expected.norm())) < LARGEST_ERROR:
            sys.exit(f"the op is wrong for {fields}: its error is {error:.3g} of the output's norm")
    for rival, call in kernel.baselines(problem, *inputs).items():
        try:
            if rival not in skipped:
                call()
                calls[rival] = call
        except Exception as error:
            print(f"{rival} is left out of {fields}: {error!s:.300}", file=sys.stderr)
    timings = [Timing(contestant) for contestant in calls]
    per_turn = 3 if DEVICE.type == "cuda" else 1
    time_in_rounds(timings, rounds, lambda timing: timer.samples(calls[timing.subject], lambda: None, per_turn))
    return {timing.subject: timing.time_us for timing in timings}


def report(name: str, problems: list[Problem], rounds: int, skipped: list[str]) -> None:
    started = time.monotonic()
    answers = runtime.warmup({name: problems})[-len(problems) :]
    print(f"{answers[0].device}, Triton {triton.__version__}: built in {time.monotonic() - started:.1f} s")
    timer = GpuTimer() if DEVICE.type == "cuda" else InterpreterTimer()
    ratios: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for fields, answer in zip(problems, answers, strict=True):
        times, label = race(name, fields, timer, rounds, skipped), " ".join(f"{k}={v}" for k, v in fields.items())
        ours, fastest = times.pop(OURS), min(times, key=times.__getitem__, default=None)
        against = "no baseline"
        if fastest:
            against = "  ".join(f"{times[rival] / ours:.3f}× {rival}" for rival in sorted(times, key=times.__getitem__))
            for rival, time_us in {**times, "the fastest": times[fastest]}.items():
                ratios[rival].append((time_us / ours, label))
        config = " ".join(str(value) for value in answer.config.values())
        print(f"{label:38} {ours:8.1f} µs  {against:26} {answer.match:8} {config}", flush=True)
    for rival, found in ratios.items():
        mean, (worst, label) = statistics.geometric_mean(ratio for ratio, _ in found), min(found)
        print(f"Against {rival}, on {len(found)} of {len(problems)}: {mean:.3f}×, worst {worst:.3f}× at {label}")
    print(f"{time.monotonic() - started:.0f} s in all")


def count_builds(name: str, shapes: list[Problem], most_m: int, cache: Path) -> None:
    kernel, wanted = registry().get(name), {name: [{"m": range(1, most_m + 1), **shape} for shape in shapes]}
    nominal, compiled = nominal_device("sm_90"), []

    def rehearse(answer: Answer) -> None:
        dry_run(kernel, parse_problem(kernel, answer.problem), answer.config, nominal)

    started = time.monotonic()
    if DEVICE.type == "cuda":
        answers = runtime.warmup(wanted)
    else:
        answers = precompile(lookups_of(wanted, nominal), nominal, rehearse)
    seconds, builds, cores = time.monotonic() - started, len(list(cache.rglob("*.cubin"))), len(os.sched_getaffinity(0))
    print(f"{len(answers):,} problems on {answers[0].device}: {builds} builds in {seconds:.1f} s on {cores} cores")

    triton.knobs.compilation.listener = lambda **event: compiled.append(event["src"].name)
    chance = random.Random(0)
    sizes = sorted({1, 2, 16, most_m, *(round(most_m ** chance.random()) for _ in range(150))})
    for fields in (called := [{"m": m, **shape} for shape in shapes for m in sizes if m <= most_m]):
        if DEVICE.type == "cuda":
            problem = parse_problem(kernel, fields)
            public_call(name, problem, kernel.inputs(problem, DEVICE))()
        else:
            rehearse(configs().answer(kernel, fields, nominal)[1])
    print(f"Then {len(called)} calls compiled or loaded {len(compiled)} binaries")
    sys.exit(bool(compiled))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel", choices=[*MODELS, "attention"])
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--seed", type=int, default=0, help="0 gives the suite `drawn`")
    which.add_argument("--suite")
    which.add_argument("--builds", metavar="MODEL", choices=[*PROJECTIONS, *EXPERTS])
    parser.add_argument("--most-m", type=int, default=8192, help="for --builds")
    parser.add_argument("--db", help="with your results; otherwise an empty one")
    parser.add_argument("--no-shipped", action="store_true")
    parser.add_argument("--skip", action="append", default=[], metavar="BASELINE", help="such as DeepGEMM")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", type=Path, metavar="FILE", help="writes the problems, and races nothing")
    options = parser.parse_args()
    name, models = options.kernel, MODELS.get(options.kernel, {})
    if options.builds and options.builds not in models:
        parser.error(f"the models of {name} are {', '.join(models)}" if models else "--builds is for the matmuls")

    draw = partial(drawn, models) if models else attention_suites.drawn
    problems = suite(registry().get(name), options.suite) if options.suite else draw(options.seed)
    if options.write:
        options.write.write_text(json.dumps(problems))
        return
    with tempfile.TemporaryDirectory() as folder:
        for variable in "WARPTUNE_SERVER", "WARPTUNE_SNAPSHOT":
            os.environ.pop(variable, None)
        os.environ["WARPTUNE_DB"] = options.db or f"sqlite:///{folder}/none.db"
        if options.no_shipped:
            os.environ["WARPTUNE_SHIPPED"] = "none"
        if options.builds:
            os.environ["TRITON_CACHE_DIR"] = folder
            count_builds(name, models[options.builds], options.most_m, Path(folder))
        else:
            report(name, problems, options.rounds, options.skip)


if __name__ == "__main__":
    main()
