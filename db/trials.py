"""Reading trials."""

from typing import get_args

from sqlalchemy import select

from warptune.db.core.database import Database
from warptune.db.core.paging import Window
from warptune.db.core.records import parse, record_text
from warptune.db.core.tables import FAILED_TRIAL, trials
from warptune.db.jobs import state_of
from warptune.errors import InvalidInput, unknown_name
from warptune.records import Status, Trial


def list_trials(database: Database, job_id: int, status: str | None, window: Window) -> list[tuple[int, Trial]]:
    """The window's trials with their ids, not yet cut."""
    query = select(trials.c.id, record_text(trials)).where(trials.c.job_id == job_id)
    if status:
        if status not in get_args(Status):
            raise InvalidInput(unknown_name("status", status, get_args(Status)), "status")
        query = query.where(trials.c.status == status)
        if status != "ok":
            query = query.where(FAILED_TRIAL)  # Spelled out, so that the partial index is used.
    with database.read() as connection:
        state_of(connection, job_id)
        rows = connection.execute(window.narrow(query, trials.c.id, newest_first=False)).all()
    return [(row.id, parse(Trial, row.record, row.id)) for row in rows]


def trials_of_task(database: Database, task_id: int, most: int | None = None) -> list[Trial]:
    query = select(trials.c.record).where(trials.c.task_id == task_id).order_by(trials.c.id).limit(most)
    with database.read() as connection:
        return [Trial.model_validate(record) for record in connection.scalars(query)]
