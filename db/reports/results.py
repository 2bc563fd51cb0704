"""The dashboard's queries of results: sorted pages, one problem's history, plots' points and mean speedups."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, false, func, select

from warptune.db.core.columns import LARGEST_ID
from warptune.db.core.database import Database
from warptune.db.core.tables import problems, result_metrics, results, tasks, winners
from warptune.db.results import ResultFilter, matching
from warptune.errors import NotFound
from warptune.records import INTERPRETER, Problem, Result, device_key

Order = Literal["measured_at", "time_us", "tflops", "gigabytes_per_s", "ratio", "gain"]
MOST_COUNTED = 10_000


@dataclass
class ResultStats:
    """The kernels, device keys and Triton versions with results, and the peak speed of any result or baseline."""

    last_id: int = 0
    tritons: set[str] = field(default_factory=set)
    tflops: dict[tuple[str, str], float] = field(default_factory=dict)  # For each kernel too: FP8 has a higher roof.
    gigabytes_per_s: dict[str, float] = field(default_factory=dict)

    @property
    def measured(self) -> set[tuple[str, str]]:
        """Kernel and device."""
        return set(self.tflops)

    @property
    def kernels(self) -> list[str]:
        return sorted({kernel for kernel, _ in self.measured})


_known: WeakKeyDictionary[Database, ResultStats] = WeakKeyDictionary()
_reading = threading.Lock()


def result_stats(database: Database) -> ResultStats:
    """Results are never deleted and commit in order, so only new ones are read."""
    columns = result_metrics.c
    groups = (columns.kernel, columns.device, columns.triton)
    query = select(*groups, *map(func.max, (columns.id, columns.best_tflops, columns.best_gigabytes_per_s)))
    with _reading:
        known = _known.setdefault(database, ResultStats())
        with database.read() as connection:
            rows = connection.execute(query.where(columns.id > known.last_id).group_by(*groups)).all()
        if rows:
            # Other threads may still be reading the old one.
            known = _known[database] = deepcopy(known)
        for kernel, device, triton, last_id, tflops, gigabytes_per_s in rows:
            known.last_id = max(known.last_id, last_id)
            known.tritons.add(triton)
            known.tflops[kernel, device] = max(known.tflops.get((kernel, device), 0.0), tflops or 0.0)
            known.gigabytes_per_s[device] = max(known.gigabytes_per_s.get(device, 0.0), gigabytes_per_s or 0.0)
    return known


@dataclass(frozen=True)
class Entry:
    """A result with its ids."""

    id: int
    result: Result
    job_id: int | None
    task_id: int | None
    is_winner: bool


class Point(NamedTuple):
    id: int
    problem: Problem
    sizes: dict[str, int]
    time_us: float
    ratio: float | None
    tflops: float | None
    gigabytes_per_s: float | None


class Chart(NamedTuple):
    kernel: str
    device: str  # Its key.
    points: list[Point]  # The latest result for each problem.
    is_partial: bool


class SpeedupGroup(NamedTuple):
    """The latest results that share a kernel, a device, a version, a source and their baselines."""

    kernel: str
    device: str  # Its key.
    source: str
    rivals: int
    example: int
    problems: int
    ratios: int
    log_sum: float | None
    log_least: float | None
    log_most: float | None


def read_entries(connection: Connection, ids: Sequence[int]) -> dict[int, Entry]:
    query = (
        select(results.c.id, results.c.record, tasks.c.job_id, results.c.task_id, winners.c.result_id)
        .select_from(
            results.outerjoin(tasks, tasks.c.id == results.c.task_id).outerjoin(
                winners, winners.c.result_id == results.c.id
            )
        )
        .where(results.c.id.in_(ids))
    )
    return {
        row.id: Entry(row.id, Result.model_validate(row.record), row.job_id, row.task_id, row.result_id is not None)
        for row in connection.execute(query)
    }


def entries(database: Database, ids: Sequence[int]) -> dict[int, Entry]:
    with database.read() as connection:
        return read_entries(connection, ids)


def entry(database: Database, result_id: int) -> Entry:
    if not 0 < result_id <= LARGEST_ID or not (found := entries(database, [result_id])):
        raise NotFound("there is no such result", "id")
    return found[result_id]


def sorted_entries(
    database: Database, wanted: ResultFilter, order: Order, descending: bool, rows: slice
) -> tuple[list[Entry], int]:
    """Those rows, and how many match, up to `MOST_COUNTED` beyond them. Results that lack the metric come last."""
    conditions = matching(database, wanted, result_metrics)
    key = result_metrics.c[order].desc() if descending else result_metrics.c[order].asc()
    key = key.nulls_last() if result_metrics.c[order].nullable else key
    query = select(result_metrics.c.id).where(*conditions).order_by(key, result_metrics.c.id.desc())
    counted = select(result_metrics.c.id).where(*conditions).limit(rows.start + MOST_COUNTED).subquery()
    with _filtering(database) as connection:
        ids = connection.scalars(query.slice(rows.start, rows.stop)).all()
        total = rows.start + len(ids)
        if total == rows.stop or (rows.start and not ids):  # Otherwise this is the last page, which tells the total.
            total = connection.execute(select(func.count()).select_from(counted)).scalar_one()
        found = read_entries(connection, ids)
    return [found[result_id] for result_id in ids], total


def history(database: Database, result_id: int, most: int) -> list[Entry]:
    """The newest results for the same problem and device."""
    own = result_metrics.alias("own")
    same = (own.c.device == result_metrics.c.device) & (own.c.problem_id == result_metrics.c.problem_id)
    query = select(result_metrics.c.id).join_from(own, result_metrics, same).where(own.c.id == result_id)
    with database.read() as connection:
        ids = connection.scalars(
            query.order_by(result_metrics.c.measured_at.desc(), result_metrics.c.id.desc()).limit(most)
        ).all()
        found = read_entries(connection, ids)
    return [found[each] for each in ids]


def latest_points(database: Database, wanted: ResultFilter, most: int) -> Chart | None:
    """For the kernel and device of the GPU result that was stored last, from the `most` last ones that match."""
    # Written so that no index applies: read by id, the table gives the last ones without a sort.
    device = result_metrics.c.device.concat("")
    conditions = [result_metrics.c.latest != false(), device != INTERPRETER]
    conditions += [device == device_key(wanted.device)] if wanted.device else []
    conditions += matching(database, replace(wanted, device=None), result_metrics)
    last = select(result_metrics).where(*conditions).order_by(result_metrics.c.id.desc()).limit(most).subquery()
    point = (last.c.id, problems.c.fields, problems.c.sizes, *(last.c[name] for name in Point._fields[3:]))
    query = select(last.c.kernel, last.c.device, *point).join_from(last, problems, problems.c.id == last.c.problem_id)
    with _filtering(database) as connection:
        rows = connection.execute(query.order_by(last.c.id.desc())).all()
    if not rows:
        return None
    points = [Point(*row[2:]) for row in rows if row[:2] == rows[0][:2]]
    return Chart(rows[0].kernel, rows[0].device, points, is_partial=len(rows) == most)


def speedup_groups(database: Database) -> list[SpeedupGroup]:
    columns = result_metrics.c
    totals = (func.count(), *(total(columns.log_ratio) for total in (func.count, func.sum, func.min, func.max)))
    query = (
        select(columns.kernel, columns.device, columns.source, columns.rivals, func.max(columns.id), *totals)
        .where(columns.latest)
        .group_by(columns.kernel, columns.device, columns.triton, columns.fingerprint, columns.source, columns.rivals)
    )
    with database.read() as connection:
        return [SpeedupGroup(*row) for row in connection.execute(query)]


@contextmanager
def _filtering(database: Database) -> Iterator[Connection]:
    """PostgreSQL would spend longer compiling a filter on fields than running it, and sort a late page on disk."""
    with database.read() as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL jit = off")
            connection.exec_driver_sql("SET LOCAL work_mem = '32MB'")
        yield connection
