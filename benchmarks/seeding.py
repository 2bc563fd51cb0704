"""Fills an empty database with invented matmul results, jobs and trials, for the other benchmarks.

python benchmarks/seeding.py sqlite:///seeded.db --results 100000 --trials 1000000

Each result has a problem of its own and a legal config. Its times are made up. Rows are written in bulk, past the
service's checks; a test holds that they are what the service would have stored.
"""

import argparse
import itertools
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from sqlalchemy import Connection, select

from warptune import Device, Provenance, Result, __version__
from warptune.db.core import tables
from warptune.db.core.columns import as_json, digest
from warptune.db.core.database import Database
from warptune.db.devices import remember_device
from warptune.db.problems import KeyedProblem, value_digest
from warptune.db.result_metrics import add_metrics
from warptune.db.results import NewResult, add_to_tallies
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import essential_fields, family_key, parse_problem, problem_fields
from warptune.kernels.core.space import Space, config_key
from warptune.kernels.matmul import Matmul
from warptune.records import Config, JobRequest, Problem, device_key

# For each benchmark that imports this, and its servers: a database with the shipped results is not empty.
os.environ["WARPTUNE_SHIPPED"] = "none"

KERNEL = Matmul()
DEVICES = [
    Device(name="NVIDIA H100 80GB HBM3", target="sm_90", sm_count=132, memory_bytes=80 * 2**30),
    Device(name="NVIDIA A100-SXM4-80GB", target="sm_80", sm_count=108, memory_bytes=80 * 2**30),
    Device(name="AMD Instinct MI300X", target="gfx942", sm_count=304, memory_bytes=192 * 2**30),
]
OPTIONS: list[Problem] = [
    {},
    {"dtype": "float16"},
    {"layout": "nn"},
    {"layout": "tn"},
    {"epilogue": "gelu", "bias": True},
]
_SHARES = [(device, options) for device in (0, 0, 0, 1, 2) for options in (0, 0, 0, 0, 1, 2, 3, 4)]
_OLD_TRITON_SHARE = 0.1
_CONFIGS_PER_FAMILY = 400
_TRIALS_PER_PROBLEM = 125
_PROBLEMS_PER_JOB = 8
_BATCH = 8_000
_FIRST_DAY = datetime(2026, 1, 1, tzinfo=UTC)
_Rows = dict[str, list[dict[str, Any]]]


class Case(NamedTuple):
    """A problem on a device. `device` and `options` are places in `DEVICES` and `OPTIONS`."""

    device: int
    options: int
    m: int
    n: int
    k: int


def cases() -> Iterator[Case]:
    """Different problems without end, always in the same order. `seed` stores the first ones."""
    chance, seen = random.Random(0), set()
    while True:
        device, options = chance.choice(_SHARES)
        m, n, k = (round(2 ** chance.uniform(low, high)) for low, high in ((0, 16), (2, 9), (2, 9)))
        # With A transposed, m is the length of its rows.
        case = Case(device, options, 8 * m if OPTIONS[options].get("layout") == "tn" else m, 64 * n, 64 * k)
        if case[1:] not in seen:
            seen.add(case[1:])
            yield case


def seed(url: str, results: int, trials: int = 0) -> None:
    """The first results come from finished jobs, which hold the trials. The others are imported."""
    tuned = -(-trials // _TRIALS_PER_PROBLEM)
    if tuned > results:
        raise SystemExit(f"{trials:,} trials need at least {tuned:,} results")
    database, chance = Database(url), random.Random(1)
    with database.engine.connect() as connection:
        if connection.scalar(select(tables.problems.c.id).limit(1)):
            raise SystemExit(f"{database.name} is not empty")
    if database.is_sqlite:
        # A write-ahead log would hold all of it a second time. The next to open the file goes back to one.
        database.close()
        mark = Path(f"{database.url.database}-shared")
        mark.touch()
        database = Database(url)
        mark.unlink()
    with database.write() as connection:
        if database.is_sqlite:
            connection.exec_driver_sql("PRAGMA cache_size = -2000000")
        for device in DEVICES:
            remember_device(connection, device)
        source, rows = cases(), defaultdict[str, list[dict[str, Any]]](list)
        ordered = itertools.chain(sorted(itertools.islice(source, tuned), key=lambda case: case.device), source)
        jobs = _Jobs(chance, trials)
        for number, case in enumerate(itertools.islice(ordered, results), 1):
            record = _add_result(rows, number, case, chance, tuned=number <= tuned)
            if number <= tuned:
                jobs.add_task(rows, number, case, record)
            if number == results or len(rows["results"]) + len(rows["trials"]) >= _BATCH:
                _write(connection, rows)
        add_to_tallies(connection, "results", Counter(tuned=tuned, imported=results - tuned))
        add_to_tallies(connection, "trials", jobs.statuses)
        if not database.is_sqlite:
            for name in ("problems", "jobs", "tasks", "results"):
                connection.exec_driver_sql(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")
            connection.exec_driver_sql("ANALYZE")
    database.close()


class _Family(NamedTuple):
    fields: Problem
    essential: Problem
    key: str
    configs: list[tuple[Config, str]]  # With their fingerprints.


@cache
def _family(device: int, options: int) -> _Family:
    problem = parse_problem(KERNEL, {"m": 4096, "n": 4096, "k": 4096, **OPTIONS[options]})
    space, chance, found = Space(KERNEL, problem, DEVICES[device]), random.Random(2), {}
    while len(found) < _CONFIGS_PER_FAMILY:
        config = {name: chance.choice(values) for name, values in chance.choice(space.parts).items()}
        # Multicast needs an even number of tiles, so it would not fit all of the family's sizes.
        if space.rejects_member(config) is None and config.get("multicast", "none") == "none":
            found[config_key(config)] = config, fingerprint(KERNEL, problem, config)
    return _Family(problem_fields(problem), essential_fields(problem), family_key(problem), list(found.values()))


def _add_result(rows: _Rows, number: int, case: Case, chance: random.Random, tuned: bool) -> dict[str, Any]:
    device, family = DEVICES[case.device], _family(case.device, case.options)
    sizes = {"m": case.m, "n": case.n, "k": case.k}
    keys = KeyedProblem(KERNEL.name, family.fields | sizes, config_key(family.essential | sizes), family.key, sizes)
    (config, code), *others = chance.sample(family.configs, 4)
    flops = 2.0 * case.m * case.n * case.k
    moved = 2.0 * (case.m * case.k + case.k * case.n + case.m * case.n)
    time_us = 3 + max(flops / 7e8, moved / 2.8e6) * chance.uniform(1, 1.3)
    origin = Provenance(
        device=device,
        triton="3.5.0" if chance.random() < _OLD_TRITON_SHARE else triton.__version__,
        fingerprint=code,
        measured_at=_FIRST_DAY + timedelta(seconds=10 * number),
        torch="2.11.0",
        driver="580.65.06",
        warptune=__version__,
        timing="invented for a benchmark",
    )
    result = Result(
        kernel=KERNEL.name,
        problem=keys.fields,
        device=device.name,
        config=config,
        time_us=time_us,
        baselines={"torch": time_us * chance.uniform(0.85, 1.4)},
        provenance=origin,
        spread=chance.uniform(0, 0.02),
        source="tuned" if tuned else "imported",
        default_time_us=time_us * chance.uniform(1, 1.5),
        runners_up=[{"config": other, "time_us": time_us * chance.uniform(1, 1.05)} for other, _ in others],
        flops=flops,
        bytes_moved=moved,
    )
    record, key = result.model_dump(), device_key(device.name)
    shared = {"problem_id": number, "device": key, "family": keys.family, "source": result.source, "eligible": True}
    shared["measured_at"] = origin.measured_at
    names = ("kernel", "key", "digest", "family", "fields", "sizes")
    rows["problems"].append({"id": number, **{name: getattr(keys, name) for name in names}})
    rows["problem_fields"] += (
        {"problem_id": number, "name": value_digest(name), "value": value_digest(value)}
        for name, value in keys.fields.items()
    )
    own = {"kernel": KERNEL.name, "time_us": time_us, "digest": NewResult(number, key, result).identity}
    rows["results"].append({"id": number, "task_id": number if tuned else None, **shared, **own, "record": record})
    rows["metrics"].append({"id": number, "result": result})
    version = {"triton": origin.triton, "fingerprint": code}
    rows["winners"].append({"result_id": number, **shared, **version, "problem": keys.fields, "config": config})
    return record


class _Jobs:
    def __init__(self, chance: random.Random, trials: int) -> None:
        self.statuses = Counter(ok=0)
        self._chance, self._left = chance, trials
        self._job, self._tasks, self._device = 0, 0, ""

    def add_task(self, rows: _Rows, number: int, case: Case, result: dict[str, Any]) -> None:
        device, end = device_key(result["device"]), result["provenance"]["measured_at"]
        if self._tasks == _PROBLEMS_PER_JOB or device != self._device:
            self._job, self._tasks, self._device = self._job + 1, 0, device
            request = JobRequest(kernel=KERNEL.name, problems=[{}], trials=_TRIALS_PER_PROBLEM)
            options = request.model_dump(exclude={"kernel", "device", "problems"})
            times = {"created_at": end - timedelta(seconds=9), "started_at": end - timedelta(seconds=8)}
            job = {"id": self._job, "kernel": KERNEL.name, "device": device, "options": options, "turn": self._job}
            rows["jobs"].append({**job, **times, "finished_at": end + timedelta(seconds=70), "state": "succeeded"})
        self._tasks += 1
        count, failed = min(self._left, _TRIALS_PER_PROBLEM), 0
        self._left -= count
        others = [config for config, _ in _family(case.device, case.options).configs if config != result["config"]]
        configs = self._chance.sample(others, count - 1)
        configs.insert(self._chance.randrange(count), result["config"])
        for place, config in enumerate(configs):
            won = config == result["config"]
            status = "ok" if won or self._chance.random() < 0.9 else self._chance.choice(["wrong", "compile_error"])
            time_us = result["time_us"] * (1 if won else 1.01 + self._chance.expovariate(1.5))
            outcome = {"status": status, "time_us": time_us if status == "ok" else None}
            failed += status != "ok"
            self.statuses[status] += 1
            times = {"compile_s": self._chance.uniform(0.2, 2), "elapsed_s": 0.1 * (place + 1)}
            record = {"problem": result["problem"], "config": config, **outcome, **times}
            trial = {"job_id": self._job, "task_id": number, "config_digest": digest(config)}
            rows["trials"].append({**trial, **outcome, "record": record})
        task = {"id": number, "job_id": self._job, "problem_id": number, "device": device, "state": "succeeded"}
        progress = {"attempt": 1, "trials": count, "failed_trials": failed, "best_time_us": result["time_us"]}
        rows["tasks"].append({**task, **progress})


def _write(connection: Connection, rows: _Rows) -> None:
    """Through the driver, which is several times faster than SQLAlchemy's inserts."""
    cursor: Any = connection.connection.cursor()
    metrics = [(row["id"], row["id"], row["result"]) for row in rows.pop("metrics")]
    for table in tables.metadata.sorted_tables:
        if not (batch := rows.pop(table.name, None)):
            continue
        columns = []
        for name in batch[0]:
            kind, values = table.c[name].type, [row[name] for row in batch]
            if isinstance(kind, tables.Json):
                values = list(map(as_json, values))
            elif isinstance(kind, tables.Moment) and connection.dialect.name == "sqlite":
                values = [f"{moment:%Y-%m-%d %H:%M:%S.%f}" for moment in values]
            columns.append(values)
        target, tuples = f"{table.name} ({', '.join(batch[0])})", zip(*columns, strict=True)
        if connection.dialect.name == "sqlite":
            cursor.executemany(f"INSERT INTO {target} VALUES ({', '.join('?' * len(columns))})", tuples)
        else:
            with cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in tuples:
                    copy.write_row(row)
    add_metrics(connection, metrics)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("db", help="the URL of an empty database")
    parser.add_argument("--results", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=0)
    arguments = parser.parse_args()
    seed(arguments.db, arguments.results, arguments.trials)
