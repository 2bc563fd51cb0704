"""Jobs: submit within the queue's limits, read and cancel.

Whoever changes a job, its tasks or its trials locks the job's row first.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast, get_args

from sqlalchemy import Connection, Row, func, select, update

from warptune.db.core.columns import LARGEST_ID, now
from warptune.db.core.database import Database, insert_row
from warptune.db.core.paging import Window
from warptune.db.core.tables import devices, jobs, problems, results, tasks
from warptune.db.problems import KeyedProblem, store_problems
from warptune.errors import InvalidInput, NotFound, QueueFull, unknown_name
from warptune.records import Device, Job, JobRequest, Page, Progress, State, device_key

ACTIVE = ("queued", "running")
_PROBLEMS_ON_A_PAGE = 20_000
JOBS = select(jobs, devices.c.record.label("device_record")).join_from(jobs, devices)
MOST_QUEUED_JOBS = 10_000
MOST_QUEUED_PROBLEMS = 100_000
_QUEUE_LOCK = int.from_bytes(b"wt-queue")


class Retry(NamedTuple):
    """What tells a repeated submission from a new one."""

    idempotency_key: str
    request_digest: str


def add_job(
    database: Database, request: JobRequest, device: str, wanted: Sequence[KeyedProblem], retry: Retry | None = None
) -> int:
    """Queues `wanted`, each problem once, with the options of `request`. `device` must be known."""
    row = {
        "kernel": request.kernel,
        "device": device_key(device),
        "options": request.model_dump(exclude={"kernel", "device", "problems"}),
        "state": "queued",
        # Level with the job that went last: ahead of it, and behind all that have waited longer.
        "turn": select(func.coalesce(func.max(jobs.c.turn), 0)).scalar_subquery(),
        "created_at": now(),
        **(retry._asdict() if retry else {}),
    }
    with database.write() as connection:
        lock_queue(connection)
        if (job_id := _earlier_job_or_room(connection, retry, len(wanted))) is not None:
            return job_id
        job_id = insert_row(connection, jobs, row)
        shared = {"job_id": job_id, "device": row["device"], "state": "queued"}
        problem_ids = dict.fromkeys(store_problems(connection, wanted))
        connection.execute(tasks.insert(), [{**shared, "problem_id": problem_id} for problem_id in problem_ids])
        return job_id


def earlier_job_or_room(database: Database, retry: Retry | None, problem_count: int) -> int | None:
    """The job that this submission made before. If there is none, raises `QueueFull` unless it would fit."""
    with database.read() as connection:
        return _earlier_job_or_room(connection, retry, problem_count)


def _earlier_job_or_room(connection: Connection, retry: Retry | None, problem_count: int) -> int | None:
    if (job_id := _earlier_job(connection, retry) if retry else None) is None:
        check_room(connection, problem_count)
    return job_id


def _earlier_job(connection: Connection, retry: Retry) -> int | None:
    query = select(jobs.c.id, jobs.c.request_digest).where(jobs.c.idempotency_key == retry.idempotency_key)
    row = connection.execute(query).first()
    if row and row.request_digest != retry.request_digest:
        raise InvalidInput(
            f"this idempotency key made job {row.id} from another request. Use a new key.", "Idempotency-Key"
        )
    return row.id if row else None


def cancel_job(database: Database, job_id: int) -> None:
    with database.write() as connection:
        if state_of(connection, job_id, lock=True) in ACTIVE:
            end_job(connection, job_id, "cancelled")


def fail_job(database: Database, job_id: int, reason: str) -> None:
    with database.write() as connection:
        if state_of(connection, job_id, lock=True) in ACTIVE:
            end_job(connection, job_id, "failed", reason)


def end_job(connection: Connection, job_id: int, state: State, error: str | None = None) -> None:
    """Its unfinished tasks end the same way."""
    unfinished = update(tasks).where(tasks.c.state.in_(ACTIVE), tasks.c.job_id == job_id)
    connection.execute(unfinished.values(state=state, error=error))
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(state=state, error=error, finished_at=now()))


def state_of(connection: Connection, job_id: int, *, lock: bool = False) -> State:
    if not 0 < job_id <= LARGEST_ID:
        raise NotFound("there is no such job: ids count up from 1", "id")
    query = select(jobs.c.state).where(jobs.c.id == job_id)
    if (state := connection.scalar(query.with_for_update(key_share=True) if lock else query)) is None:
        raise NotFound(f"there is no job {job_id}", "id")
    return cast(State, state)


def read_state(database: Database, job_id: int) -> State:
    with database.read() as connection:
        return state_of(connection, job_id)


def read_job(database: Database, job_id: int) -> Job:
    with database.read() as connection:
        state_of(connection, job_id)
        return _records(connection, connection.execute(JOBS.where(jobs.c.id == job_id)).all())[0]


def list_jobs(database: Database, state: str | None, kernel: str | None, window: Window) -> Page[Job]:
    if state and state not in get_args(State):
        raise InvalidInput(unknown_name("state", state, get_args(State)), "state")
    query = JOBS.where(*(jobs.c[name] == value for name, value in (("state", state), ("kernel", kernel)) if value))
    with database.read() as connection:
        found = connection.execute(window.narrow(query, jobs.c.id, newest_first=True)).all()
        rows, following = Window(_fitting(connection, found[: window.limit])).cut(found, lambda row: row.id)
        return Page[Job](items=_records(connection, rows), next=following)


def _fitting(connection: Connection, rows: Sequence[Row[Any]]) -> int:
    """How many of these jobs go on one page: each carries its problems and results."""
    problem_count = 0
    sizes = select(tasks.c.job_id, func.count()).where(tasks.c.job_id.in_([row.id for row in rows]))
    for taken, (_, size) in enumerate(
        connection.execute(sizes.group_by(tasks.c.job_id).order_by(tasks.c.job_id.desc()))
    ):
        problem_count += size
        if taken and problem_count > _PROBLEMS_ON_A_PAGE:
            return taken
    return len(rows)


def _records(connection: Connection, rows: Sequence[Row[Any]]) -> list[Job]:
    query = (
        select(tasks, problems.c.fields.label("problem"), results.c.record.label("result"))
        .select_from(tasks.join(problems).outerjoin(results, results.c.task_id == tasks.c.id))
        .where(tasks.c.job_id.in_([row.id for row in rows]))
        .order_by(tasks.c.id)
    )
    tasks_of = defaultdict(list)
    for task in connection.execute(query).mappings():
        tasks_of[task["job_id"]].append(task)
    return [
        Job.model_validate(
            {
                **row._asdict(),
                **row.options,
                "device": Device.model_validate(row.device_record).name,
                "problems": [task["problem"] for task in tasks_of[row.id]],
                "progress": [Progress.model_validate(dict(task)) for task in tasks_of[row.id]],
                "results": [task["result"] for task in tasks_of[row.id] if task["result"]],
            }
        )
        for row in rows
    ]


def lock_queue(connection: Connection) -> None:
    """Until the transaction ends, no other adds a job. SQLite has one writer anyway."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_QUEUE_LOCK)))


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
