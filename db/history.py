"""What earlier jobs saw. Each read is bounded, however much is stored."""

from dataclasses import dataclass

from sqlalchemy import select

from warptune.db.database import Database
from warptune.db.problems import KeyedProblem
from warptune.db.tables import problems, results, tasks, trials
from warptune.records import Problem, Trial

_RECENT_RESULTS = 1000
_RECENT_TASKS = 8
_RECENT_TRIALS = 512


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
    query = select(problems).join_from(recent, problems, recent.c.problem_id == problems.c.id)
    if not same_family:
        query = query.where(problems.c.family != problem.family)
    with database.read() as connection:
        rows = connection.execute(query.order_by(recent.c.id.desc()))
        return list({row.id: Relative(row.id, row.fields, row.sizes) for row in rows}.values())


def earlier_trials(database: Database, problem_id: int, device: str, other_than_task: int) -> list[Trial]:
    """The latest trial of each config, from the problem's latest jobs on the device."""
    latest_tasks = (
        select(tasks.c.id)
        .where(tasks.c.problem_id == problem_id, tasks.c.device == device)
        .where(tasks.c.id != other_than_task, tasks.c.trials > 0)
        .order_by(tasks.c.id.desc())
        .limit(_RECENT_TASKS)
    )
    query = select(trials.c.config_digest, trials.c.record).where(trials.c.task_id.in_(latest_tasks))
    with database.read() as connection:
        rows = connection.execute(query.order_by(trials.c.id.desc()).limit(_RECENT_TRIALS)).all()
    return [Trial.model_validate(record) for record in {row.config_digest: row.record for row in rows[::-1]}.values()]
