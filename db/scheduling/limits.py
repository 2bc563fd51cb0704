"""How much work may wait."""

from sqlalchemy import Connection, func, select

from warptune.db.core.tables import jobs, tasks
from warptune.errors import QueueFull

MOST_QUEUED_JOBS = 10_000
MOST_QUEUED_PROBLEMS = 100_000
_LOCK = int.from_bytes(b"wt-queue")


def lock_queue(connection: Connection) -> None:
    """Until the transaction ends, no other adds a job. SQLite has one writer anyway."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK)))


def check_room(connection: Connection, problem_count: int) -> None:
    """Raises `QueueFull` unless one more job of this size fits."""
    for what, table, added, limit in (
        ("jobs", jobs, 1, MOST_QUEUED_JOBS),
        ("problems", tasks, problem_count, MOST_QUEUED_PROBLEMS),
    ):
        queued = connection.execute(select(func.count()).where(table.c.state == "queued")).scalar_one()
        if queued + added > limit:
            raise QueueFull(
                f"the queue has no room for this job: {queued:,} {what} wait, and the limit is {limit:,}. "
                "Submit it later, or cancel jobs."
            )
