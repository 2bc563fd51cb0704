"""Earlier trials and winners of related problems, to warm-start a search. Each read is bounded."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select

from warptune.db.core.columns import Id
from warptune.db.core.database import Database
from warptune.db.core.tables import problems, results, tasks, trials, winners
from warptune.db.problems import KeyedProblem
from warptune.records import Config, Problem, Source

_RECENT_RESULTS = 1000
_RECENT_TASKS = 8
_RECENT_TRIALS = 512
_PROBLEMS = bindparam("problems", expanding=True, type_=Id)
_RECENCY = func.row_number().over(partition_by=(tasks.c.problem_id, tasks.c.device), order_by=tasks.c.id.desc())
_ranked = (
    select(*tasks.c["id", "problem_id", "device", "trials"], _RECENCY.label("recency"))
    .where(tasks.c.problem_id.in_(_PROBLEMS), tasks.c.id != bindparam("other"), tasks.c.trials > 0)
    .subquery()
)
_STORED = select(func.count()).where(trials.c.task_id == _ranked.c.id).scalar_subquery()
_EARLIER_TASKS = select(_ranked, _STORED.label("stored")).where(_ranked.c.recency <= _RECENT_TASKS)
_WINNERS = select(*winners.c["problem_id", "device", "config", "source", "measured_at"]).where(
    winners.c.problem_id.in_(_PROBLEMS)
)


class TaskState(NamedTuple):
    """While it stays the same, so do the task's trials. Pruning lowers `stored`."""

    id: int
    trials: int
    stored: int


class Past(NamedTuple):
    """Of one problem on one device."""

    tasks: list[TaskState]  # The latest that had trials.
    winners: list[tuple[Config, Source, datetime]]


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
    query = select(*problems.c["id", "fields", "sizes"]).join_from(
        recent, problems, recent.c.problem_id == problems.c.id
    )
    if not same_family:
        query = query.where(problems.c.family != problem.family)
    with database.read() as connection:
        rows = connection.execute(query.order_by(recent.c.id.desc()))
        return list({row.id: Relative(row.id, row.fields, row.sizes) for row in rows}.values())


def read_pasts(database: Database, problem_ids: Collection[int], other_than_task: int) -> dict[tuple[int, str], Past]:
    """By the problem's id and the device's key. It has an empty past for any other."""
    pasts: dict[tuple[int, str], Past] = defaultdict(lambda: Past([], []))
    given = {"problems": list(problem_ids), "other": other_than_task}
    with database.read() as connection:
        for task in connection.execute(_EARLIER_TASKS, given):
            pasts[task.problem_id, task.device].tasks.append(TaskState(task.id, task.trials, task.stored))
        for problem_id, device, config, source, measured_at in connection.execute(_WINNERS, given):
            pasts[problem_id, device].winners.append((config, source, measured_at))
    return pasts


def latest_trials(database: Database, of_tasks: Sequence[TaskState]) -> list[dict[str, Any]]:
    """The record of each config's latest trial."""
    query = select(trials.c.config_digest, trials.c.record).where(trials.c.task_id.in_([task.id for task in of_tasks]))
    with database.read() as connection:
        rows = connection.execute(query.order_by(trials.c.id.desc()).limit(_RECENT_TRIALS)).all()
    return list({row.config_digest: row.record for row in rows[::-1]}.values())
