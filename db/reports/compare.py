"""Compares two sets of results, by device, Triton version, date or job, to find regressions."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sqlalchemy import CTE, ColumnElement, Subquery, case, false, func, select, true
from sqlalchemy.dialects.postgresql import distinct_on

from warptune.db.core.database import Database
from warptune.db.core.tables import result_metrics, results, tasks
from warptune.db.reports.results import Entry, read_entries
from warptune.records import device_key

# Runs and cards differ by this much even where each race was steady.
LEAST_NOISE = 0.02
Verdict = Literal["slower", "faster", "level", "bare"]


@dataclass(frozen=True)
class Side:
    """Each problem's newest result among these."""

    device: str | None = None
    triton: str | None = None
    until: datetime | None = None
    job_id: int | None = None


@dataclass(frozen=True)
class Pair:
    a: Entry
    b: Entry
    verdict: Verdict
    change: float | None  # B's ratio over A's. None, and `bare`, where a side has no baseline.
    noise: float


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    counts: dict[Verdict, int]
    mean_change: float | None  # Geometric, without the bare ones.


def compare(
    database: Database, a: Side, b: Side, kernel: str | None, verdict: Verdict | None, rows: slice
) -> Comparison:
    """Those rows of the problems that both sides measured, the worst change first."""
    pairs = _pairs(_newest(database, a, kernel), _newest(database, b, kernel))
    verdicts: tuple[Verdict, ...] = ("slower", "faster", "level", "bare")
    counts = (func.count().filter(pairs.c.verdict == each).label(each) for each in verdicts)
    totals = select(*counts, func.avg(pairs.c.log_change).label("log_mean")).subquery()
    chosen = select(pairs).where(pairs.c.verdict == verdict) if verdict else select(pairs)
    page = chosen.order_by(pairs.c.log_change.nulls_last(), pairs.c.b).slice(rows.start, rows.stop).subquery()
    # One statement, so that the pairs are found once. The totals come even with an empty page.
    query = select(totals, page).outerjoin_from(totals, page, true()).order_by(page.c.log_change.nulls_last(), page.c.b)
    with database.read() as connection:
        found = connection.execute(query).all()
        listed = [row for row in found if row.a is not None]
        entries = read_entries(connection, [each for row in listed for each in (row.a, row.b)])

    return Comparison(
        [Pair(entries[row.a], entries[row.b], row.verdict, _exp(row.log_change), row.noise) for row in listed],
        {each: getattr(found[0], each) for each in verdicts},
        _exp(found[0].log_mean),
    )


def _pairs(a: Subquery, b: Subquery) -> CTE:
    spreads = a.c.spread + b.c.spread
    noise = case((spreads > LEAST_NOISE, spreads), else_=LEAST_NOISE)
    log_change = b.c.log_ratio - a.c.log_ratio
    verdict = case(
        (log_change.is_(None), "bare"),
        (b.c.ratio * (1 + noise) < a.c.ratio, "slower"),
        (a.c.ratio * (1 + noise) < b.c.ratio, "faster"),
        else_="level",
    )
    named = {"a": a.c.id, "b": b.c.id, "log_change": log_change, "noise": noise, "verdict": verdict}
    query = select(*(column.label(name) for name, column in named.items()))
    return query.join_from(a, b, a.c.problem_id == b.c.problem_id).where(a.c.id != b.c.id).cte("pairs")


def _newest(database: Database, side: Side, kernel: str | None) -> Subquery:
    columns = result_metrics.c
    conditions: list[ColumnElement[bool]] = [columns.kernel == kernel] if kernel else []
    # Not `= true`: SQLite would take the index on `latest`, and read all of it for each row of the other side.
    if side.job_id:
        of_job = select(results.c.id).join_from(results, tasks).where(tasks.c.job_id == side.job_id)
        conditions.append(columns.id.in_(of_job))
    else:
        conditions.append(columns.served if side.triton or side.until else columns.latest != false())
    if side.device:
        conditions.append(columns.device == device_key(side.device))
    if side.triton:
        conditions.append(columns.triton == side.triton)
    if side.until:
        conditions.append(columns.measured_at <= side.until)
    query = select(columns.id, columns.problem_id, columns.ratio, columns.log_ratio, columns.spread).where(*conditions)
    if not (side.job_id or side.triton or side.until):
        return query.subquery()  # It has one result for each problem already.
    # SQLite takes the other columns from the row that holds the maximum, which is quicker there than a window.
    if database.is_sqlite:
        return query.add_columns(func.max(columns.measured_at)).group_by(columns.problem_id).subquery()
    # PostgreSQL expects a window's first rows to be few, and would then look each one up on the other side.
    newest_first = query.order_by(columns.problem_id.desc(), columns.measured_at.desc())
    return newest_first.ext(distinct_on(columns.problem_id)).subquery()


def _exp(logarithm: float | None) -> float | None:
    return None if logarithm is None else math.exp(logarithm)
