"""The host's time for a warm op call, against a warm `triton.autotune` call of the portable matmul.

Triton's side is given all it can be: its arguments are made beforehand, and it only allocates the output and launches.

python benchmarks/host_time.py
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import triton

from warptune.kernels import quantise
from warptune.kernels.matmul.portable.device import portable_matmul
from warptune.runtime import attention, grouped_matmul, matmul, rms_norm, scaled_matmul
from warptune.runtime.ops.launch_recorder import diverted_launches
from warptune.tuner.measure.timer import Timing, time_in_rounds

PORTABLE = {"implementation": "portable", "loads": "pointer", "split_k": 1}
CALLS, ROUNDS = 200, 15  # Few enough calls that the GPU's queue never fills.
Call = Callable[[], object]


def autotuned(a: torch.Tensor, b: torch.Tensor) -> Call:
    seen = []

    def note(run, function, arguments, options):
        seen.append((arguments, options))
        return run(function, *arguments, **options)

    with diverted_launches(note):
        expected = matmul(a, b, config=PORTABLE)
    [((left, right, partner, (_, *strides), *rest), options)] = seen
    # With a single config Triton would look nothing up.
    configs = [triton.Config({}, num_warps=options["num_warps"], num_stages=stages) for stages in (2, 3)]
    kernel = triton.autotune(configs, key=["m", "n", "k"])(portable_matmul)
    grid, shape, dtype, device = options["grid"], expected.shape, a.dtype, a.device

    def call() -> torch.Tensor:
        out = torch.empty(shape, dtype=dtype, device=device)
        kernel[grid](left, right, partner, (out, *strides), *rest)
        return out

    return call


def host_us(calls: dict[str, Call]) -> dict[str, float]:
    def sample(timing: Timing[str]) -> list[float]:
        call = calls[timing.subject]
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(CALLS):
            call()
        return [(time.perf_counter() - started) / CALLS * 1e6]

    time_in_rounds(timings := [Timing(name) for name in calls], 1 + ROUNDS, sample)
    return {timing.subject: statistics.median(timing.samples[1:]) for timing in timings}


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def matmul_row(m: int, n: int, k: int) -> float:
    a, b = random(m, k), random(n, k).T
    calls = {
        "autotune": autotuned(a, b),
        "ours": lambda: matmul(a, b),
        "portable": lambda: matmul(a, b, config=PORTABLE),
        "torch": lambda: torch.matmul(a, b),
    }
    times = host_us(calls)
    ratio = times["ours"] / times["autotune"]
    print(f"| {m}×{n}×{k} |", *(f"{each:.1f} |" for each in times.values()), f"{ratio:.2f} |", flush=True)
    return ratio


def other_ops() -> dict[str, Call]:
    x, weights = random(128, 1024), random(4, 1024, 1024).mT
    a, b = quantise(x, "fp8_block"), quantise(weights[0], "fp8_block", weights=True)
    offsets = torch.tensor([10, 64, 64, 128], dtype=torch.int32, device=x.device)
    q, k, v = random(1, 8, 256, 128), random(1, 2, 256, 128), random(1, 2, 256, 128)
    step, gain = random(1, 8, 1, 128), random(1024)
    return {
        "scaled_matmul": lambda: scaled_matmul(a, b),
        "quantise": lambda: quantise(x, "fp8_block"),
        "rms_norm": lambda: rms_norm(x, gain),
        "grouped_matmul": lambda: grouped_matmul(x, weights, offsets),
        "attention, prefill": lambda: attention(q, k, v, causal=True),
        "attention, decode": lambda: attention(step, k, v),
    }


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; microseconds on the host for each call")
    print("| Problem | triton.autotune | matmul | matmul, portable | torch.matmul | matmul over triton.autotune |")
    ratios = [matmul_row(m, 4096, 4096) for m in (1, 16, 512)]
    for name, call in other_ops().items():
        print(f"{name}: {host_us({name: call})[name]:.1f}", flush=True)
    if max(ratios) > 1:
        sys.exit("a warm matmul takes the host longer than a warm triton.autotune call")


if __name__ == "__main__":
    main()
