"""Trials as the dashboard reads them."""

from sqlalchemy import select

from warptune.db.database import Database
from warptune.db.tables import FAILED_TRIAL, trials
from warptune.records import Status, Trial


def trial_times(database: Database, task_id: int, most: int) -> list[float | None]:
    """Of the task's first trials. None for a failure."""
    query = select(trials.c.time_us).where(trials.c.task_id == task_id).order_by(trials.c.id).limit(most)
    with database.read() as connection:
        return list(connection.scalars(query))


def trial_rows(
    database: Database, job_id: int, task_id: int | None, status: Status | None, fastest_first: bool, rows: slice
) -> list[tuple[int, Trial]]:
    """Each with its task's id. The newest first, unless the fastest are."""
    chosen = select(trials.c.id).where(trials.c.task_id == task_id if task_id else trials.c.job_id == job_id)
    if status:
        chosen = chosen.where(trials.c.status == status, *([] if status == "ok" else [FAILED_TRIAL]))
    order = (trials.c.time_us.nulls_last(), trials.c.id) if fastest_first else (trials.c.id.desc(),)
    chosen = chosen.order_by(*order).slice(rows.start, rows.stop)
    query = select(trials.c.task_id, trials.c.record).where(trials.c.id.in_(chosen)).order_by(*order)
    with database.read() as connection:
        return [(row.task_id, Trial.model_validate(row.record)) for row in connection.execute(query)]


def first_trials(database: Database, task_id: int, most: int) -> list[Trial]:
    query = select(trials.c.record).where(trials.c.task_id == task_id).order_by(trials.c.id).limit(most)
    with database.read() as connection:
        return [Trial.model_validate(record) for record in connection.scalars(query)]
