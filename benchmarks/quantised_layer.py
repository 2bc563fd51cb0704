"""Races `rms_norm` and `quantise` against a copy and `torch.compile`, and a quantised layer against bfloat16 cuBLAS.

python benchmarks/quantised_layer.py rms_norm                   the suite `llm`
python benchmarks/quantised_layer.py quantise --suite large     every format, alone and fused
python benchmarks/quantised_layer.py layer                      `quantise` and `scaled_matmul`, on the latter's `llm`

With TRITON_INTERPRET=1, `--suite selftest --without torch.compile` needs no GPU.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import triton

from warptune import runtime
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.problems import parse_problem, suite
from warptune.kernels.core.tensors import tensors_in
from warptune.kernels.rowwise.tensors import Inputs
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.records import Problem
from warptune.runtime.lookup.resolver import registry
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer, Timing, time_in_rounds

OURS = "warptune"
LARGE_BYTES = 100e6  # Twice an H100's L2.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_CALLS = 3 if DEVICE.type == "cuda" else 1  # The third call is the first to be replayed.

Calls = Mapping[str, Callable[[], Any]]


def public_call(name: str, problem: Any, inputs: Inputs) -> list[torch.Tensor]:
    norm: dict[str, Any] = {"eps": inputs.eps, "weight_offset": inputs.weight_offset, "residual": inputs.residual}
    if name == "rms_norm":
        found = runtime.rms_norm(inputs.x, inputs.weight, **norm)
        return list(found) if problem.residual else [found]
    layout = {"offsets": inputs.offsets, "swizzled": problem.swizzled}
    found = runtime.quantise(inputs.x, problem.format, fused=problem.fused, norm_weight=inputs.weight, **norm, **layout)
    return tensors_in((*found[0][:3], found[1]) if problem.residual else found[:3])


def row_contest(name: str, fields: Problem) -> tuple[Calls, bool]:
    """The contestants, and whether the problem is large."""
    kernel = registry().get(name)
    problem = parse_problem(kernel, fields)
    inputs = Inputs(*kernel.inputs(problem, DEVICE))
    ours = partial(public_call, name, problem, inputs)
    for found, expected in zip(ours(), kernel.reference(problem, *inputs), strict=True):
        exactly: Any = {"rtol": 0, "atol": 0} if name == "quantise" else {}
        torch.testing.assert_close(bits_of(found).view(expected.shape), expected, **exactly)
    cost = kernel.cost(problem)
    return {OURS: ours, **kernel.baselines(problem, *inputs)}, cost is not None and cost.bytes_moved >= LARGE_BYTES


def layer_contest(fields: Problem) -> tuple[Calls, bool]:
    problem: Any = parse_problem(registry().get("scaled_matmul"), fields)
    x, weight = (torch.randn(rows, problem.k, dtype=torch.bfloat16, device=DEVICE) for rows in (problem.m, problem.n))
    b = runtime.quantise(weight.T, problem.format, weights=True)

    def ours() -> torch.Tensor:
        return runtime.scaled_matmul(runtime.quantise(x, problem.format), b)

    expected = (x @ weight.T).float()
    if not (error := float((ours() - expected).norm() / expected.norm())) < (0.2 if "4" in problem.format else 0.05):
        sys.exit(f"the layer is wrong for {fields}: its error is {error:.3g} of the output's norm")
    return {OURS: ours, "cuBLAS in bfloat16": partial(torch.mm, x, weight.T)}, False


def race(calls: Calls, timer: Any, rounds: int) -> dict[str, float]:
    """Microseconds by contestant."""
    for call in [*calls.values()] * WARM_CALLS:
        call()
    timings = [Timing(contestant) for contestant in calls]
    time_in_rounds(timings, rounds, lambda timing: timer.samples(calls[timing.subject], lambda: None, WARM_CALLS))
    return {timing.subject: timing.time_us for timing in timings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", choices=["rms_norm", "quantise", "layer"])
    parser.add_argument("--suite", default="llm")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--without", action="append", default=[], metavar="BASELINE")
    options = parser.parse_args()

    is_layer = options.subject == "layer"
    contest = layer_contest if is_layer else partial(row_contest, options.subject)
    timer = GpuTimer() if DEVICE.type == "cuda" else InterpreterTimer()
    print(f"{device_of(torch.empty(0, device=DEVICE)).name}, torch {torch.__version__}, Triton {triton.__version__}")
    problems = suite(registry().get(kernel := "scaled_matmul" if is_layer else options.subject), options.suite)
    runtime.warmup({kernel: problems})
    ratios: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for fields in problems:
        calls, is_large = contest(fields)
        times = race({name: call for name, call in calls.items() if name not in options.without}, timer, options.rounds)
        ours, label = times.pop(OURS), " ".join(f"{name}={value}" for name, value in fields.items())
        print(f"{label:48} {ours:8.1f} µs", *(f"{us / ours:.3f}× {name}" for name, us in times.items()), sep="  ")
        for rival, time_us in times.items():
            ratios["copy, when large" if rival == "copy" and is_large else rival].append((time_us / ours, label))
    for rival, found in ratios.items():
        mean, (worst, label) = statistics.geometric_mean(ratio for ratio, _ in found), min(found)
        print(f"Against {rival}, on {len(found)}: {mean:.3f}×, worst {worst:.3f}× at {label}")


if __name__ == "__main__":
    main()
