"""The dashboard's queries of results: sorted pages, one problem's history, plots' points and mean speedups."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from packaging.version import Version
from sqlalchemy import ColumnElement, Connection, false, func, or_, select

from warptune.db.core.columns import LARGEST_ID
from warptune.db.core.database import Database
from warptune.db.core.records import parse, record_text
from warptune.db.core.tables import devices, problems, result_metrics, results, tasks
from warptune.db.reports.served import GIVEN, Served
from warptune.db.results import ResultFilter, matching
from warptune.errors import NotFound
from warptune.records import INTERPRETER, Problem, Result, ResultStatus, device_key

Order = Literal["measured_at", "time_us", "tflops", "gigabytes_per_s", "ratio", "gain"]
MOST_COUNTED = 10_000
_MOST_READINGS = 3
_SLOWER_THAN_BFLOAT16 = ("float32", "tf32", "float64")


def version_order(version: str) -> tuple[Version, str]:
    """A sort key. A published result's version may be any text, which comes first."""
    try:
        return Version(version), version
    except ValueError:
        return Version("0"), version


def precision_of(problem: Problem) -> str:
    """Each has a roof of its own: FP8 is twice as fast as bfloat16."""
    return str(problem.get("format") or problem.get("dtype") or "")


@dataclass
class ResultStats:
    """The kernels, device keys and Triton versions with results, and the peak speed of any result or baseline."""

    last_id: int = 0
    tritons: set[str] = field(default_factory=set)
    tflops: dict[tuple[str, str, str], float] = field(default_factory=dict)  # By kernel, device and precision.
    gigabytes_per_s: dict[str, float] = field(default_factory=dict)

    @property
    def measured(self) -> set[tuple[str, str]]:
        """Kernel and device."""
        return {(kernel, device) for kernel, device, _ in self.tflops}

    @property
    def kernels(self) -> list[str]:
        return sorted({kernel for kernel, _ in self.measured})


_known: WeakKeyDictionary[Database, ResultStats] = WeakKeyDictionary()
_reading = threading.Lock()


def result_stats(database: Database) -> ResultStats:
    """Results are never deleted and commit in order, so only new ones are read."""
    columns = result_metrics.c
    groups = (columns.kernel, columns.device, columns.triton)
    of_baseline = columns.tflops / columns.ratio
    peaks = (columns.id, columns.best_gigabytes_per_s, columns.best_tflops, columns.tflops, of_baseline)
    query = select(*groups, func.max(problems.c.fields), *map(func.max, peaks))
    query = query.join_from(result_metrics, problems, problems.c.id == columns.problem_id)
    with _reading:
        known = _known.setdefault(database, ResultStats())
        with database.read() as connection:
            rows = connection.execute(
                query.where(columns.id > known.last_id).group_by(*groups, problems.c.family)
            ).all()
        if rows:
            # Other threads may still be reading the old one.
            known = _known[database] = deepcopy(known)
        for kernel, device, triton, problem, last_id, gigabytes_per_s, with_ceiling, *reached in rows:
            known.last_id = max(known.last_id, last_id)
            known.tritons.add(triton)
            key = kernel, device, (precision := precision_of(problem))
            # The ceiling that is stored with a result is a bfloat16 product's.
            speeds = reached if precision in _SLOWER_THAN_BFLOAT16 else [with_ceiling]
            known.tflops[key] = max(known.tflops.get(key, 0.0), *(speed or 0.0 for speed in speeds))
            known.gigabytes_per_s[device] = max(known.gigabytes_per_s.get(device, 0.0), gigabytes_per_s or 0.0)
    return known


@dataclass(frozen=True)
class Entry:
    """A result with its ids."""

    id: int
    result: Result
    job_id: int | None
    task_id: int | None


class Point(NamedTuple):
    id: int
    problem: Problem
    sizes: dict[str, int]
    time_us: float
    ratio: float | None
    tflops: float | None
    gigabytes_per_s: float | None
    status: ResultStatus = "served"


class Chart(NamedTuple):
    kernel: str
    device: str  # Its key.
    points: list[Point]
    is_partial: bool


class SpeedupGroup(NamedTuple):
    """The served results that share a kernel, a device, a version, a source and their baselines."""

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
    query = select(results.c.id, record_text(results), tasks.c.job_id, results.c.task_id).outerjoin_from(results, tasks)
    rows = connection.execute(query.where(results.c.id.in_(ids)))
    return {row.id: Entry(row.id, parse(Result, row.record, row.id), row.job_id, row.task_id) for row in rows}


def entries(database: Database, ids: Sequence[int]) -> dict[int, Entry]:
    with database.read() as connection:
        return read_entries(connection, ids)


def entry(database: Database, result_id: int) -> Entry:
    if not 0 < result_id <= LARGEST_ID or not (found := entries(database, [result_id])):
        raise NotFound("there is no such result", "id")
    return found[result_id]


def sorted_entries(
    database: Database, wanted: ResultFilter, served: Served | None, order: Order, descending: bool, rows: slice
) -> tuple[list[Entry], int]:
    """Those rows, and how many match, up to `MOST_COUNTED` beyond them. Results that lack the metric come last.

    With `served`, only what lookups give. It learns from each page, so one that turns out otherwise is read again.
    """
    for _ in range(_MOST_READINGS):
        conditions = matching(database, wanted, result_metrics) + ([or_(*served.conditions())] if served else [])
        ids, total = _sorted_ids(database, conditions, order, descending, rows)
        if served is None or served.are_given(ids):
            break
    found = entries(database, ids)
    return [found[result_id] for result_id in ids], total


def _sorted_ids(
    database: Database, conditions: list[ColumnElement[bool]], order: Order, descending: bool, rows: slice
) -> tuple[Sequence[int], int]:
    key = result_metrics.c[order].desc() if descending else result_metrics.c[order].asc()
    key = key.nulls_last() if result_metrics.c[order].nullable else key
    query = select(result_metrics.c.id).where(*conditions).order_by(key, result_metrics.c.id.desc())
    counted = select(result_metrics.c.id).where(*conditions).limit(rows.start + MOST_COUNTED).subquery()
    with _filtering(database) as connection:
        ids = connection.scalars(query.slice(rows.start, rows.stop)).all()
        total = rows.start + len(ids)
        if total == rows.stop or (rows.start and not ids):  # Otherwise this is the last page, which tells the total.
            total = connection.execute(select(func.count()).select_from(counted)).scalar_one()
    return ids, total


def count_overruled(database: Database, wanted: ResultFilter, served: Served) -> int:
    conditions = [served.overruled(), *matching(database, wanted, result_metrics)]
    with _filtering(database) as connection:
        return connection.execute(select(func.count()).select_from(result_metrics).where(*conditions)).scalar_one()


def newest_entries(database: Database, wanted: ResultFilter, most: int) -> list[Entry]:
    """The newest measurement of each problem that matches, served or not."""
    conditions = [*matching(database, wanted, result_metrics), result_metrics.c.latest != false()]
    query = select(result_metrics.c.id).where(*conditions).order_by(result_metrics.c.id.desc()).limit(most)
    with _filtering(database) as connection:
        return list(read_entries(connection, connection.scalars(query).all()).values())


def recent_problems(database: Database, most: int) -> list[tuple[str, str, Problem, dict[str, int]]]:
    """Of the GPU results stored last: the kernel, the device's name, the problem and its sizes."""
    columns = result_metrics.c
    on_gpu = select(result_metrics).where(columns.latest != false(), columns.device != INTERPRETER)
    last = on_gpu.order_by(columns.id.desc()).limit(most).subquery()
    query = select(last.c.kernel, devices.c.record, problems.c.fields, problems.c.sizes).select_from(last)
    query = query.join(problems, problems.c.id == last.c.problem_id).join(devices, devices.c.key == last.c.device)
    with database.read() as connection:
        rows = connection.execute(query.order_by(last.c.id.desc()))
        return [(kernel, device["name"], fields, sizes) for kernel, device, fields, sizes in rows]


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


def served_points(
    database: Database, wanted: ResultFilter, served: Served, most: int, with_overruled: bool = False
) -> Chart | None:
    """For the kernel and device of the GPU result that was stored last, from the `most` last ones that match."""
    # Written so that no index applies: read by id, the table gives the last ones without a sort.
    device = result_metrics.c.device.concat("")
    shown, others = ((*GIVEN, "overruled"), [served.overruled()]) if with_overruled else (GIVEN, [])
    conditions = [or_(*served.conditions(), *others), device != INTERPRETER]
    conditions += [device == device_key(wanted.device)] if wanted.device else []
    conditions += matching(database, replace(wanted, device=None), result_metrics)
    last = select(result_metrics).where(*conditions).order_by(result_metrics.c.id.desc()).limit(most).subquery()
    point = (last.c.id, problems.c.fields, problems.c.sizes, *(last.c[name] for name in Point._fields[3:-1]))
    query = select(last.c.kernel, last.c.device, *point).join_from(last, problems, problems.c.id == last.c.problem_id)
    with _filtering(database) as connection:
        rows = connection.execute(query.order_by(last.c.id.desc())).all()
    statuses = served.statuses([row.id for row in rows])
    if not (given := [row for row in rows if statuses[row.id] in shown]):
        return None
    alike = [Point(*row[2:]) for row in given if row[:2] == given[0][:2]]
    points = [point._replace(status=statuses[point.id]) for point in alike]
    return Chart(given[0].kernel, given[0].device, points, is_partial=len(rows) == most)


def speedup_groups(database: Database, served: Served) -> list[SpeedupGroup]:
    columns = result_metrics.c
    totals = (func.count(), *(total(columns.log_ratio) for total in (func.count, func.sum, func.min, func.max)))
    query = select(columns.kernel, columns.device, columns.source, columns.rivals, func.max(columns.id), *totals)
    versions = (columns.kernel, columns.device, columns.triton, columns.fingerprint)
    query = query.group_by(columns.latest, *versions, columns.source, columns.rivals)
    with database.read() as connection:
        return [SpeedupGroup(*row) for given in served.conditions() for row in connection.execute(query.where(given))]


@contextmanager
def _filtering(database: Database) -> Iterator[Connection]:
    """PostgreSQL would spend longer compiling a filter on fields than running it, and sort a late page on disk."""
    with database.read() as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL jit = off")
            connection.exec_driver_sql("SET LOCAL work_mem = '32MB'")
        yield connection
