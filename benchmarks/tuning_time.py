"""How long tuning takes on this machine's GPU, with an empty compile cache, no history and the processes' start.

python benchmarks/tuning_time.py --db sqlite:///results.db
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tune_suite import service

from warptune import Client, Job, Result

CUBE = ["m=4096", "n=4096", "k=4096"]
NEW_SHAPES = [{"m": m, "n": n, "k": k} for m, n, k in [(8, 5120, 5120), (256, 6144, 4096), (2048, 4096, 11008)]]


@contextmanager
def empty_caches() -> Iterator[str]:
    """For the processes that start inside. Gives a folder."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        os.environ["WARPTUNE_SHIPPED"] = "none"
        yield folder


def warptune(*arguments: str) -> Job:
    command = [sys.executable, "-m", "warptune.cli", *arguments, "--json"]
    return Job(**json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def ratios(results: list[Result]) -> list[float]:
    return [min(result.baselines.values()) / result.time_us for result in results]


def report(title: str, seconds: float, tuned: Job, benched: Job) -> None:
    trials, found = sum(progress.trials for progress in tuned.progress), ratios(benched.results)
    mean = statistics.geometric_mean(found)
    print(f"{title}: {seconds:.1f} s, {trials:,} trials, {mean:.3f}× the baseline, worst {min(found):.3f}", flush=True)


def cold_cube(seconds: float) -> None:
    with empty_caches() as folder:
        db, started = f"--db=sqlite:///{folder}/cube.db", time.monotonic()
        tuned = warptune("tune", "matmul", *CUBE, db, f"--seconds={seconds}")
        report("4096³, cold", time.monotonic() - started, tuned, warptune("bench", "matmul", *CUBE, db))


def on_service(client: Client, title: str, problems: list, started: float, seconds: float | None) -> None:
    tuned = client.wait(client.tune("matmul", problems, seconds=seconds).id)
    report(title, time.monotonic() - started, tuned, client.wait(client.bench("matmul", problems).id))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", required=True, help="a new one")
    parser.add_argument("--seconds", type=float, default=3, help="for each problem of a cold job")
    options = parser.parse_args()

    cold_cube(options.seconds)
    started = time.monotonic()
    with empty_caches(), service(options.db) as client:
        suite = client.kernel("matmul").suites["llm"]
        on_service(client, "llm, cold", suite, started, options.seconds)
        for shape in NEW_SHAPES:
            on_service(client, f"{shape}, no budget", [shape], time.monotonic(), None)
        on_service(client, "llm again, no budget", suite, time.monotonic(), None)


if __name__ == "__main__":
    main()
