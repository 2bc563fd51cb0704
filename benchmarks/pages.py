"""Times every page of the dashboard on a large database. Exits with 1 if a median is above 300 ms.

python benchmarks/pages.py                     100,000 results and a million trials, in SQLite
python benchmarks/pages.py --db URL            in this database, which is seeded if it is empty

On top of the seeded rows, a quarter of the problems are measured again on a second device, for the comparisons, and
a job of 10,000 problems waits. A time runs from the request to the last byte of the HTML.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from statistics import median
from urllib.parse import urlencode

import httpx
from seeding import DEVICES, seed
from sqlalchemy import select
from tune_suite import service

from warptune import Result
from warptune.db.core import tables
from warptune.db.problems import KeyedProblem
from warptune.db.results import publish_results
from warptune.kernels.lookup.rank import precedence
from warptune.records import device_key
from warptune.service.operations import Operations
from warptune.service.operations.catalog import keyed

_TARGET_MS = 300
_SWEPT_PROBLEMS = 10_000
_DEFAULTS = "dtype=bf16 layout=nt epilogue=none bias=false scale=false residual=false out_dtype=null aligned=true"
_FIRST = DEVICES[0]
_SECOND = _FIRST.model_copy(update={"name": "NVIDIA H200"})


def prepare(url: str, results: int, trials: int) -> None:
    with Operations(url) as operations:
        is_empty = not any(operations.counts().results.values())
    if is_empty:  # Seeding needs an SQLite file to itself.
        seed(url, results, trials)
    with Operations(url) as operations:
        if _SECOND.name not in (device.name for device in operations.devices()):
            _measure_again(operations, sum(operations.counts().results.values()) // 4)
            sweep = [{"m": m, "n": 4096, "k": 4096} for m in range(1, _SWEPT_PROBLEMS + 1)]
            operations.tune("matmul", sweep, device=_FIRST.name)


def _measure_again(operations: Operations, count: int) -> None:
    kernel, chance = operations.catalog.get("matmul"), random.Random(0)

    def again(record: object) -> tuple[KeyedProblem, Result]:
        result = Result.model_validate(record)
        result.device, result.provenance.device, result.source = _SECOND.name, _SECOND, "imported"
        result.time_us *= chance.gauss(1, 0.02)
        return keyed(kernel, kernel.Problem.model_validate(result.problem)), result

    query = select(tables.results.c.record).where(tables.results.c.device == device_key(_FIRST.name)).limit(count)
    with operations.database.read() as connection:
        records = iter(connection.scalars(query).all())
    while batch := list(itertools.islice(records, 500)):
        publish_results(operations.database, [*map(again, batch)], precedence)


def pages(results: int, sweep: int) -> dict[str, str]:
    def at(path: str, **query: object) -> str:
        return f"{path}?{urlencode({name.replace('_', '.'): value for name, value in query.items()})}"

    devices = {"a_device": _FIRST.name, "b_device": _SECOND.name}
    return {
        "overview": "/",
        "jobs": "/jobs",
        "a job": "/jobs/1",
        "a job: failed trials": "/jobs/1?status=failed",
        "a job: one problem, fastest first": "/jobs/1?problem=2&order=fastest",
        "a job: effects and heat map": "/jobs/1/parameters?problem={round}",
        "a job of 10,000 problems": f"/jobs/{sweep}?problems_page=400",
        "new job": "/jobs/new",
        "results": "/results",
        "results by ratio": "/results?sort=ratio&order=asc",
        "results: a middle page by TFLOP/s": at("/results", sort="tflops", page=results // 100),
        "results: all on a device": at("/results", kernel="matmul", device=_FIRST.name, show="all"),
        "results: a rare size": at("/results", problem="m=16"),
        "results: two common options": at("/results", kernel="matmul", problem="dtype=bf16 layout=nt", sort="gain"),
        "results: every field": at("/results", kernel="matmul", problem=f"m=16 n=4096 k=4096 {_DEFAULTS}"),
        "a result": "/results/{round}",
        "shapes": "/tokens",
        "a shape across token counts": at("/tokens", kernel="matmul", device=_FIRST.name, problem="n=4096 k=4096"),
        "API reference": "/docs",
        "kernels": "/kernels",
        "a kernel": "/kernels/matmul",
        "compare": "/compare",
        "compare devices": at("/compare", **devices),
        "compare devices: a later page": at("/compare", **devices, kernel="matmul", page=results // 400),
        "compare Triton versions": at(
            "/compare", a_device=_FIRST.name, a_triton="3.5.0", b_device=_SECOND.name, b_triton="3.6.0"
        ),
        "compare dates": at("/compare", a_device=_FIRST.name, a_date="2026-01-10", b_device=_FIRST.name),
        "compare a job": at("/compare", a_device=_SECOND.name, b_job=1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db")
    parser.add_argument("--results", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7, choices=range(2, 9))
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        url = options.db or f"sqlite:///{folder}/pages.db"
        prepare(url, options.results, options.trials)
        with Operations(url) as operations:
            counts = operations.counts()
        results = sum(counts.results.values())
        print(f"{results:,} results, {sum(counts.trials.values()):,} trials")
        with service(url, "--no-workers") as client, httpx.Client(base_url=client.url, timeout=60) as http:
            paths = pages(results, sweep=sum(counts.jobs.values()))
            times: dict[str, list[float]] = {name: [] for name in paths}
            for number, (name, path) in itertools.product(range(1, options.rounds + 1), paths.items()):
                started = time.perf_counter()
                http.get(path.format(round=number)).raise_for_status()
                times[name].append(1e3 * (time.perf_counter() - started))

    print(f"{'ms':36}{'first':>8}{'median':>8}{'worst later':>13}")
    for name, (first, *later) in times.items():
        print(f"{name:36}{first:8.0f}{median([first, *later]):8.0f}{max(later):13.0f}")
    slowest = max(times, key=lambda name: median(times[name]))
    print(f"The slowest median is {median(times[slowest]):.0f} ms ({slowest}); the target is {_TARGET_MS} ms.")
    sys.exit(median(times[slowest]) > _TARGET_MS)


if __name__ == "__main__":
    main()
