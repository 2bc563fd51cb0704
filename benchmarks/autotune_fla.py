"""The first forward and backward call of `fla-core`'s chunked linear attention, under each tuner.

Two processes run under `warptune run` and share a service, and a third uses Triton's tuner. All have empty caches.

pip install --no-deps --target FOLDER fla-core einops
PYTHONPATH=FOLDER python benchmarks/autotune_fla.py
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

LEAST_SPEEDUP = 3.0
# For each element, of its value plus the tensor's RMS. Other tile sizes round bfloat16 at other places.
TOLERANCE = 2**-5


def prepare(shape: list[int]) -> Callable[[], dict[str, torch.Tensor]]:
    from fla.ops import chunk_linear_attn

    place, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
    torch.manual_seed(0)
    inputs = {name: torch.randn(shape, device=place, dtype=dtype, requires_grad=True) for name in "qkv"}
    upstream = torch.randn(shape, device=place, dtype=dtype)

    def step() -> dict[str, torch.Tensor]:
        out = chunk_linear_attn(**inputs, normalize=False)[0]
        gradients = torch.autograd.grad(out, list(inputs.values()), upstream)
        return {"out": out.detach(), **{f"d{name}": each for name, each in zip(inputs, gradients, strict=True)}}

    # Autograd's own first use is no part of tuning.
    torch.autograd.grad(inputs["q"] * 2, inputs["q"], upstream)
    return step


def device_time_us(step: Callable[[], object]) -> float:
    """A warm call waits on the host, so its wall time would not tell one tuner's winners from the other's."""
    from warptune.tuner.measure.timer import GpuTimer

    return statistics.median(GpuTimer().samples(step, lambda: None, 51))


def measure(shape: list[int], file: str) -> None:
    """What each process does. It imports nothing of warptune until its kernels are tuned."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    on_gpu, launches = torch.cuda.is_available(), []
    launcher = triton.JITFunction if on_gpu else InterpretedFunction
    real_run = launcher.run

    def counted(kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        launches.append(not warmup)
        return real_run(kernel, *args, warmup=warmup, **kwargs)

    launcher.run = counted
    step, started = prepare(shape), time.perf_counter()
    outputs = step()
    if on_gpu:
        torch.cuda.synchronize()
    first_s, first_launches = time.perf_counter() - started, sum(launches)
    launches.clear()
    step()
    figures = {"first_s": first_s, "trial_launches": first_launches - sum(launches)}
    launcher.run = real_run
    figures["warm_us"] = device_time_us(step) if on_gpu else float("nan")
    torch.save((figures, {name: each.cpu() for name, each in outputs.items()}), file)


def in_new_process(label: str, prefix: list[str], env: dict[str, str]) -> tuple[dict[str, float], dict[str, Any]]:
    print(f"{label} ...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("TRITON_CACHE_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"), folder)
        command = [*prefix, sys.executable, *sys.argv, f"--measure={folder}/figures"]
        subprocess.run(command, env=os.environ | caches | env, check=True)
        figures, outputs = torch.load(f"{folder}/figures")
    line = "first call {first_s:.1f} s, {trial_launches} trial launches, then {warm_us:.0f} µs on the device"
    print(f"{label}: {line.format(**figures)}", flush=True)
    return figures, outputs


def error_of(outputs: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> float:
    pairs = [(outputs[name].float(), each.float()) for name, each in expected.items()]
    errors = [((ours - theirs).abs() / (theirs.abs() + theirs.square().mean().sqrt())).max() for ours, theirs in pairs]
    return float(torch.stack(errors).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=4, default=[4, 4096, 16, 128], help="batch, length, heads, head_dim")
    parser.add_argument("--no-baseline", action="store_true", help="leave out Triton's tuner, which needs a GPU")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.shape, options.measure)
    from tune_suite import service

    with tempfile.TemporaryDirectory() as folder, service(f"sqlite:///{folder}/a.db", "--no-workers") as client:
        client.kernels()  # It is then ready to answer.
        run = [sys.executable, "-m", "warptune.cli", "run", f"--server={client.url}", "--"]
        cold, cold_outputs = in_new_process("warptune run", run, {"TRITON_PRINT_AUTOTUNING": "1"})
        again, again_outputs = in_new_process("warptune run again", run, {})
    checks = {f"the second process made {again['trial_launches']} trial launches": again["trial_launches"] == 0}
    expected = cold_outputs
    if not options.no_baseline:
        baseline, expected = in_new_process("Triton's tuner", [], {})
        speedup = baseline["first_s"] / cold["first_s"]
        checks[f"the first call is {speedup:.2f}× as quick, of {LEAST_SPEEDUP:g} wanted"] = speedup >= LEAST_SPEEDUP
    error = float(torch.tensor([error_of(cold_outputs, expected), error_of(again_outputs, expected)]).max())
    checks[f"the outputs' worst element differs by {error:.2g}, of {TOLERANCE:.2g} allowed"] = error <= TOLERANCE
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
