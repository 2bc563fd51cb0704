"""Which task runs next: round-robin over jobs. A task is one problem of one job."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, exists, func, select, update

from warptune.db.core.columns import now
from warptune.db.core.database import Database
from warptune.db.core.tables import jobs, problems, tasks
from warptune.db.jobs import ACTIVE, state_of
from warptune.records import Problem

_IN_TURN = (jobs.c.turn, jobs.c.started_at.is_not(None), jobs.c.id)
_HAS_QUEUED_TASK = exists().where(tasks.c.state == "queued", tasks.c.job_id == jobs.c.id).correlate(jobs)
_WAITING_JOBS = select(jobs.c.id, jobs.c.device).where(jobs.c.state.in_(ACTIVE), _HAS_QUEUED_TASK).order_by(*_IN_TURN)
_RUNNING_TASKS = select(tasks.c.id, tasks.c.job_id, tasks.c.device).where(tasks.c.state == "running")
_LOCK_JOBS = (
    select(jobs.c.id, jobs.c.options, jobs.c.started_at)
    .where(jobs.c.id.in_(bindparam("ids", expanding=True)))
    .order_by(jobs.c.id)
    .with_for_update(key_share=True)
)
_twin = tasks.alias()
_TWIN_RUNS = exists().where(
    _twin.c.problem_id == tasks.c.problem_id, _twin.c.device == tasks.c.device, _twin.c.state == "running"
)
_NEXT_TASKS = (
    select(tasks, problems.c.kernel, problems.c.fields)
    .join_from(tasks, problems)
    .where(tasks.c.state == "queued", tasks.c.job_id == bindparam("job"))
    .where(~_TWIN_RUNS, tasks.c.problem_id.not_in(bindparam("busy", expanding=True)))
    .order_by(tasks.c.id)
    .limit(bindparam("most"))
)


@dataclass(frozen=True)
class Claim:
    """The right to run a task and to write what comes of it, until it ends or is queued again."""

    task_id: int
    attempt: int
    job_id: int
    problem_id: int
    kernel: str
    problem: Problem
    device: str  # Its key.
    options: dict[str, Any]
    lost_workers: int

    @property
    def start(self) -> tuple[int, int]:
        """What tells it from every other claim."""
        return self.task_id, self.attempt


@dataclass(frozen=True)
class Queue:
    waiting: dict[int, str]  # The device's key for each job that has a queued task, in turn.
    running: dict[int, tuple[int, str]]  # The job and the device's key for each running task.

    def problems_ahead(self) -> dict[int, int]:
        """For each waiting job, those that run on its device or start there first."""
        ahead = Counter(device for _, device in self.running.values())
        found = {}
        for job_id, device in self.waiting.items():
            found[job_id] = ahead[device]
            ahead[device] += 1
        return found


def read_queue(database: Database, *, waiting: bool = True) -> Queue:
    """Without `waiting` it reads only what runs, which is quick however long the queue is."""
    with database.read() as connection:
        in_turn = {row.id: row.device for row in connection.execute(_WAITING_JOBS)} if waiting else {}
        return Queue(in_turn, {row.id: (row.job_id, row.device) for row in connection.execute(_RUNNING_TASKS)})


def claim_in_turns(
    database: Database, job_ids: Sequence[int], most: int, *, rounds: int, busy_problems: Collection[int] = ()
) -> list[Claim]:
    """In each round each job starts its first queued task whose problem is not running. All are of one device."""
    with database.write() as connection:
        job_of = lock_jobs(connection, job_ids)
        given = {"busy": list(busy_problems), "most": most}
        queued = [iter(connection.execute(_NEXT_TASKS, {**given, "job": job_id}).all()) for job_id in job_ids]
        chosen: dict[int, Any] = {}  # By problem.
        for of_job in queued * rounds:
            if len(chosen) < most and (task := next((each for each in of_job if each.problem_id not in chosen), None)):
                chosen[task.problem_id] = task
        if chosen:
            started = update(tasks).where(tasks.c.id.in_([task.id for task in chosen.values()]))
            connection.execute(started.values(state="running", attempt=tasks.c.attempt + 1))
            last_turn = connection.execute(select(func.max(jobs.c.turn))).scalar_one()
            turns = {task.job_id: turn for turn, task in enumerate(chosen.values(), last_turn + 1)}
            changes = [
                {"job": job_id, "state": "running", "turn": turn, "started_at": job_of[job_id].started_at or now()}
                for job_id, turn in turns.items()
            ]
            connection.execute(update(jobs).where(jobs.c.id == bindparam("job")), changes)
    return [
        Claim(
            task_id=task.id,
            attempt=task.attempt + 1,
            job_id=task.job_id,
            problem_id=task.problem_id,
            kernel=task.kernel,
            problem=task.fields,
            device=task.device,
            options=job_of[task.job_id].options,
            lost_workers=task.lost_workers,
        )
        for task in chosen.values()
    ]


def lock_jobs(connection: Connection, job_ids: Collection[int]) -> dict[int, Any]:
    """In one order everywhere, so that two writers cannot wait for each other."""
    return {job.id: job for job in connection.execute(_LOCK_JOBS, {"ids": list(job_ids)})}


def requeue_abandoned(database: Database, task_id: int, job_id: int) -> None:
    """For a task that the database shows as running, and that no worker has."""
    with database.write() as connection:
        state_of(connection, job_id, lock=True)
        connection.execute(
            update(tasks).where(tasks.c.id == task_id, tasks.c.state == "running").values(state="queued")
        )
