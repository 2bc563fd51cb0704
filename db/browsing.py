"""Results as the dashboard reads them: sorted, counted and averaged by their figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sqlalchemy import Connection, func, select

from warptune.db.columns import LARGEST_ID
from warptune.db.database import Database
from warptune.db.results import ResultFilter, matching
from warptune.db.tables import figures, problems, results, tasks, winners
from warptune.errors import NotFound
from warptune.records import INTERPRETER, Problem, Result

Order = Literal["measured_at", "time_us", "tflops", "gigabytes_per_s", "ratio", "gain"]


@dataclass(frozen=True)
class Entry:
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


class Tally(NamedTuple):
    """The latest results that share a kernel, a device, a version and a source."""

    kernel: str
    device: str  # Its key.
    source: str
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
    """Those rows, and how many match in all. Results that lack the figure come last."""
    conditions = matching(wanted, figures)
    key = (figures.c[order].desc() if descending else figures.c[order].asc()).nulls_last()
    query = select(figures.c.id).where(*conditions).order_by(key, figures.c.id.desc())
    with database.read() as connection:
        total = connection.execute(select(func.count()).select_from(figures).where(*conditions)).scalar_one()
        ids = connection.scalars(query.slice(rows.start, rows.stop)).all()
        found = read_entries(connection, ids)
    return [found[result_id] for result_id in ids], total


def history(database: Database, result_id: int, most: int) -> list[Entry]:
    """The newest results for the same problem and device."""
    own = figures.alias("own")
    same = (own.c.device == figures.c.device) & (own.c.problem_id == figures.c.problem_id)
    query = select(figures.c.id).join_from(own, figures, same).where(own.c.id == result_id)
    with database.read() as connection:
        ids = connection.scalars(query.order_by(figures.c.measured_at.desc(), figures.c.id.desc()).limit(most)).all()
        found = read_entries(connection, ids)
    return [found[each] for each in ids]


def latest_points(database: Database, wanted: ResultFilter, most: int) -> Chart | None:
    """For the kernel and device of the GPU result that was stored last."""
    conditions = [figures.c.latest, figures.c.device != INTERPRETER, *matching(wanted, figures)]
    last = select(figures.c.kernel, figures.c.device).where(*conditions).order_by(figures.c.id.desc()).limit(1)
    with database.read() as connection:
        if (subject := connection.execute(last).first()) is None:
            return None
        chosen = select(figures.c.id).where(*conditions, figures.c.kernel == subject.kernel)
        chosen = chosen.where(figures.c.device == subject.device).order_by(figures.c.id.desc()).limit(most)
        query = (
            select(figures.c.id, problems.c.fields, problems.c.sizes, *(figures.c[name] for name in Point._fields[3:]))
            .join_from(figures, problems, problems.c.id == figures.c.problem_id)
            .where(figures.c.id.in_(chosen))
            .order_by(figures.c.id.desc())
        )
        return Chart(subject.kernel, subject.device, [Point(*row) for row in connection.execute(query)])


def ceilings(database: Database, device: str) -> tuple[float | None, float | None]:
    """The highest TFLOP/s and GB/s of any result or baseline on the device with this key."""
    query = select(func.max(figures.c.best_tflops), func.max(figures.c.best_gigabytes_per_s))
    with database.read() as connection:
        tflops, gigabytes_per_s = connection.execute(query.where(figures.c.device == device)).one()
    return tflops, gigabytes_per_s


def tallies(database: Database) -> list[Tally]:
    columns = figures.c
    totals = (func.count(), *(total(columns.log_ratio) for total in (func.count, func.sum, func.min, func.max)))
    query = (
        select(columns.kernel, columns.device, columns.source, func.max(columns.id), *totals)
        .where(columns.latest)
        .group_by(columns.kernel, columns.device, columns.triton, columns.fingerprint, columns.source)
    )
    with database.read() as connection:
        return [Tally(*row) for row in connection.execute(query)]


def stored_names(database: Database, name: Literal["kernel", "triton"]) -> list[str]:
    with database.read() as connection:
        return sorted(connection.scalars(select(figures.c[name]).distinct()))
