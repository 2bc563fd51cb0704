"""What earlier jobs saw. Each read is bounded, however much is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select

from warptune.db.database import Database
from warptune.db.problems import KeyedProblem
from warptune.db.tables import problems, results, tasks, trials
from warptune.records import Problem

_RECENT_RESULTS = 1000
_RECENT_TASKS = 8
_RECENT_TRIALS = 512
_STORED_TRIALS = select(func.count()).where(trials.c.task_id == tasks.c.id).scalar_subquery()
_EARLIER_TASKS = (
    select(tasks.c.id, tasks.c.trials, _STORED_TRIALS)
    .where(tasks.c.problem_id == bindparam("problem"), tasks.c.device == bindparam("on"))
    .where(tasks.c.id != bindparam("other"), tasks.c.trials > 0)
    .order_by(tasks.c.id.desc())
    .limit(_RECENT_TASKS)
)


class TaskState(NamedTuple):
    """While it stays the same, so do the task's trials. Pruning lowers `stored`."""

    id: int
    trials: int
    stored: int


@dataclass(frozen=True)
class Relative:
    """A problem of the same kernel that has a result on some device."""

    problem_id: int
    fields: Problem
    sizes: dict[str, int]


def relatives(database: Database, problem: KeyedProblem, device: str, *, same_family: bool) -> list[Relative]:
    """Those with the latest results on the device with this key, the latest first."""
    kin = results.c.family == problem.family if same_family else results.c.kernel == problem.kernel
    recent = (
        select(results.c.id, results.c.problem_id)
        .where(kin, results.c.device == device)
        .order_by(results.c.id.desc())
        .limit(_RECENT_RESULTS)
        .subquery()
    )
    query = select(problems.c["id", "fields", "sizes"]).join_from(
        recent, problems, recent.c.problem_id == problems.c.id
    )
    if not same_family:
        query = query.where(problems.c.family != problem.family)
    with database.read() as connection:
        rows = connection.execute(query.order_by(recent.c.id.desc()))
        return list({row.id: Relative(row.id, row.fields, row.sizes) for row in rows}.values())


def earlier_tasks(database: Database, problem_id: int, device: str, other_than_task: int) -> tuple[TaskState, ...]:
    """The problem's latest tasks on the device that had trials."""
    with database.read() as connection:
        given = {"problem": problem_id, "on": device, "other": other_than_task}
        return tuple(TaskState(*row) for row in connection.execute(_EARLIER_TASKS, given))


def latest_trials(database: Database, of_tasks: Sequence[TaskState]) -> list[dict[str, Any]]:
    """The record of each config's latest trial."""
    query = select(trials.c.config_digest, trials.c.record).where(trials.c.task_id.in_([task.id for task in of_tasks]))
    with database.read() as connection:
        rows = connection.execute(query.order_by(trials.c.id.desc()).limit(_RECENT_TRIALS)).all()
    return list({row.config_digest: row.record for row in rows[::-1]}.values())
