"""Searches 6,000 configs of a plain Triton matmul with `autotune(space=…)`, and races the winners.

Each search starts from an empty Triton cache and an empty database, and writes its winner to a file. The race fails
unless each short search took under 30 s, from the start of its process, and came within 3% of the fastest config.

python benchmarks/autotune_space.py search --seconds 18 --out cold.json
python benchmarks/autotune_space.py search --seconds 240 --out long.json
python benchmarks/autotune_space.py race long.json cold.json
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from warptune.runtime import autotune
from warptune.runtime.lookup.sources import source
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer, Timing, time_in_rounds

SIZES = [16, 32, 64, 128, 256]
SPACE = {
    "BLOCK_M": SIZES,
    "BLOCK_N": SIZES,
    "BLOCK_K": SIZES,
    "GROUP_M": [1, 4, 8, 16],
    "num_warps": [2, 4, 8],
    "num_stages": [2, 3, 4, 5],
}
MOST_SECONDS, MOST_SLOWDOWN = 30.0, 1.03
PLACE = "cpu" if triton.knobs.runtime.interpret else "cuda"


@triton.jit
def matmul(
    a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr
):
    """Row-major matrices, with the programs in groups of rows that share tiles of `b` in L2."""
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    first_m, place = tl.program_id(0) // (GROUP_M * tiles_n) * GROUP_M, tl.program_id(0) % (GROUP_M * tiles_n)
    height = min(tiles_m - first_m, GROUP_M)
    rows = (first_m + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    left, right = a + (rows % M)[:, None] * K + depth, b + depth[:, None] * N + columns % N
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        inside = depth < K - step * BLOCK_K
        total = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), total)
        left += BLOCK_K
        right += BLOCK_K * N
    tl.store(c + rows[:, None] * N + columns, total.to(c.dtype.element_ty), (rows < M)[:, None] & (columns < N))


def tensors(m: int, n: int, k: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(shape, device=PLACE, dtype=torch.float16) for shape in ((m, k), (k, n), (m, n))]


def launch(kernel: Any, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, **config: Any) -> None:
    (m, k), n = a.shape, b.shape[1]
    kernel[lambda meta: (triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)](
        a, b, c, m, n, k, **config
    )


def search_in_this_process(options: argparse.Namespace) -> None:
    kernel = autotune(space=SPACE, key=["M", "N", "K"], trials=options.trials, seconds=options.seconds)(matmul)
    a, b, c = tensors(*options.sizes)
    started = time.monotonic()
    launch(kernel, a, b, c)
    first_call_s = time.monotonic() - started
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=1e-2, atol=0.1)
    [job] = source().jobs("triton:autotune_space.matmul")
    trials, [result] = source().trials(job.id), job.results
    found = {
        "sizes": options.sizes,
        "device": job.device,
        "first_call_s": first_call_s,
        "trials": job.progress[0].trials,
        "first_statuses": Counter(trial.status for trial in trials),
        "winner_found_at_s": next((trial.elapsed_s for trial in trials if trial.config == result.config), None),
        "time_us": result.time_us,
        "configs": [result.config, *(other.config for other in result.runners_up)],
    }
    options.out.write_text(json.dumps(found))


def search(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        empty = {"TRITON_CACHE_DIR": folder, "WARPTUNE_DB": f"sqlite:///{folder}/warptune.db", "WARPTUNE_SERVER": ""}
        started = time.monotonic()
        subprocess.run([sys.executable, *sys.argv, "--in-this-process"], env=os.environ | empty, check=True)
        found = json.loads(options.out.read_text()) | {"process_s": time.monotonic() - started}
    options.out.write_text(json.dumps(found))
    print(json.dumps(found))


def race(options: argparse.Namespace) -> None:
    """The long search's runners-up take part too, so that noise in its own race cannot flatter the short ones."""
    long, *short = (json.loads(file.read_text()) for file in (options.long, *options.short))
    if any((each["sizes"], each["device"]) != (long["sizes"], long["device"]) for each in short):
        sys.exit("the searches are not of the same sizes and device")
    configs = [*long["configs"], *(each["configs"][0] for each in short)]
    timings = {json.dumps(config, sort_keys=True): Timing(config) for config in configs}
    run, timer = (
        partial(launch, matmul, *tensors(*long["sizes"])),
        GpuTimer() if PLACE == "cuda" else InterpreterTimer(),
    )
    for timing in timings.values():
        run(**timing.subject)
    time_in_rounds(
        [*timings.values()], options.rounds, lambda each: timer.samples(partial(run, **each.subject), int, 1)
    )
    best_us, met = min(timing.time_us for timing in timings.values()), True
    print(f"{long['device']}, {' x '.join(map(str, long['sizes']))}; the fastest config takes {best_us:.1f} us")
    print(f"{'search':<24}{'process s':>10}{'call s':>10}{'trials':>10}{'us':>10}{'slower':>10}  config")
    for file, found in zip((options.long, *options.short), (long, *short), strict=True):
        time_us = timings[json.dumps(config := found["configs"][0], sort_keys=True)].time_us
        figures = f"{found['process_s']:>10.1f}{found['first_call_s']:>10.1f}{found['trials']:>10}{time_us:>10.1f}"
        print(f"{file.name:<24}{figures}{time_us / best_us - 1:>10.1%}  {json.dumps(config)}")
        met &= found is long or (found["process_s"] < MOST_SECONDS and time_us <= MOST_SLOWDOWN * best_us)
    sys.exit(not met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    searching, racing = verbs.add_parser("search"), verbs.add_parser("race")
    searching.add_argument("--out", type=Path, required=True)
    searching.add_argument("--seconds", type=float)
    searching.add_argument("--trials", type=int)
    searching.add_argument("--sizes", type=int, nargs=3, default=[4096] * 3, metavar=("M", "N", "K"))
    searching.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    racing.add_argument("long", type=Path)
    racing.add_argument("short", type=Path, nargs="+")
    racing.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    (race if options.verb == "race" else search_in_this_process if options.in_this_process else search)(options)


if __name__ == "__main__":
    main()
