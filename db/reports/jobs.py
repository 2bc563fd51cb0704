"""The dashboard's summaries of jobs, and its pages of their tasks and trials.

A job may have 10,000 problems, so none of this reads one whole.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, case, func, select

from warptune.db.core.columns import LARGEST_ID, digest
from warptune.db.core.database import Database
from warptune.db.core.paging import Window
from warptune.db.core.tables import FAILED_TRIAL, jobs, problems, result_metrics, results, tasks, trials
from warptune.db.jobs import ACTIVE, JOBS, state_of
from warptune.db.reports.results import Entry, read_entries
from warptune.errors import NotFound
from warptune.records import Config, Device, Finalist, Job, Progress, Result, State, Status, Trial

TrialFilter = Status | Literal["failed"]

_TASKS = select(tasks, problems.c.fields.label("problem")).join_from(tasks, problems).order_by(tasks.c.id)


@dataclass
class JobSummary:
    job: Job  # With only its first problem, the progress of only those that are running, and no results.
    states: Counter[State] = field(default_factory=Counter)  # Of its problems.
    trials: int = 0
    failed_trials: int = 0

    @property
    def problems(self) -> int:
        return self.states.total()

    @property
    def fraction_done(self) -> float:
        budget = self.job.trials
        begun = sum(min(each.trials / budget, 1.0) for each in self.job.progress) if budget else 0.0
        return (self.problems - self.states["queued"] - self.states["running"] + begun) / self.problems


@dataclass(frozen=True)
class TaskRow:
    id: int
    progress: Progress
    entry: Entry | None


class TrialRow(NamedTuple):
    id: int
    task_id: int
    trial: Trial
    result: Result | None  # Its task's.

    @property
    def is_winner(self) -> bool:
        return self.result is not None and self.result.config == self.trial.config

    @property
    def race_time_us(self) -> float | None:
        """None unless it was in the final race."""
        finalists: list[Result | Finalist] = [self.result, *self.result.runners_up] if self.result else []
        return next((each.time_us for each in finalists if each.config == self.trial.config), None)


def job_summary(database: Database, job_id: int) -> JobSummary:
    with database.read() as connection:
        state_of(connection, job_id)
        return _summaries(connection, connection.execute(JOBS.where(jobs.c.id == job_id)).all())[0]


def job_summaries(database: Database, states: Sequence[State], window: Window) -> tuple[list[JobSummary], str | None]:
    """The newest first, and the next page's cursor."""
    query = JOBS.where(jobs.c.state.in_(states)) if states else JOBS
    with database.read() as connection:
        found = connection.execute(window.narrow(query, jobs.c.id, newest_first=True)).all()
        rows, following = window.cut(found, lambda row: row.id)
        return _summaries(connection, rows), following


def queue(database: Database, most: int) -> tuple[list[JobSummary], int]:
    """Unfinished jobs, the running ones first, and how many there are."""
    active = jobs.c.state.in_(ACTIVE)
    query = JOBS.where(active).order_by(jobs.c.state != "running", jobs.c.id).limit(most)
    with database.read() as connection:
        total = connection.execute(select(func.count()).where(active)).scalar_one()
        return _summaries(connection, connection.execute(query).all()), total


def task_rows(database: Database, job_id: int, rows: slice) -> list[TaskRow]:
    """Failures first, as they are what a reader looks for; otherwise in the job's order."""
    ids = select(tasks.c.id).where(tasks.c.job_id == job_id).order_by(tasks.c.state != "failed", tasks.c.id)
    with database.read() as connection:
        chosen = connection.scalars(ids.slice(rows.start, rows.stop)).all()
        found = {row.id: row for row in _task_rows(connection, _TASKS.where(tasks.c.id.in_(chosen)))}
    return [found[task_id] for task_id in chosen]


def task_row(database: Database, job_id: int, task_id: int | None) -> TaskRow:
    """With no id, a task that is running, or else the first one with a trial that passed."""
    of_job = select(tasks.c.id).where(tasks.c.job_id == job_id)
    interest = case((tasks.c.state == "running", 0), (tasks.c.best_time_us.is_not(None), 1), else_=2)
    chosen = of_job.order_by(interest, tasks.c.id) if task_id is None else of_job.where(tasks.c.id == task_id)
    with database.read() as connection:
        state_of(connection, job_id)
        if not 0 <= (task_id or 0) <= LARGEST_ID or (found := connection.scalar(chosen.limit(1))) is None:
            raise NotFound(f"job {job_id} has no such problem", "problem")
        return _task_rows(connection, _TASKS.where(tasks.c.id == found))[0]


def baseline_time(database: Database, task_id: int) -> float | None:
    """The fastest baseline's time in the latest result for the task's problem and device."""
    same = (result_metrics.c.device == tasks.c.device) & (result_metrics.c.problem_id == tasks.c.problem_id)
    query = select(result_metrics.c.time_us * result_metrics.c.ratio).join_from(tasks, result_metrics, same)
    with database.read() as connection:
        time_us: float | None = connection.scalar(query.where(tasks.c.id == task_id, result_metrics.c.latest))
    return time_us


def _task_rows(connection: Connection, query: Select[Any]) -> list[TaskRow]:
    query = query.add_columns(results.c.id.label("result_id")).outerjoin(results, results.c.task_id == tasks.c.id)
    rows = connection.execute(query).all()
    entries = read_entries(connection, [row.result_id for row in rows if row.result_id])
    return [TaskRow(row.id, Progress.model_validate(row._asdict()), entries.get(row.result_id)) for row in rows]


def _summaries(connection: Connection, rows: Sequence[Row[Any]]) -> list[JobSummary]:
    of_these = tasks.c.job_id.in_([row.id for row in rows])
    sums = (func.count(), func.sum(tasks.c.trials), func.sum(tasks.c.failed_trials), func.min(tasks.c.id))
    by_state = select(tasks.c.job_id, tasks.c.state, *sums).where(of_these).group_by(tasks.c.job_id, tasks.c.state)
    groups = connection.execute(by_state).all()
    shown = defaultdict(list)
    firsts_or_running = tasks.c.id.in_([group[-1] for group in groups]) | (of_these & (tasks.c.state == "running"))
    for task in connection.execute(_TASKS.where(firsts_or_running)):
        shown[task.job_id].append(Progress.model_validate(task._asdict()))
    found = {}
    for row in rows:
        partial = {
            "device": Device.model_validate(row.device_record).name,
            "problems": [shown[row.id][0].problem],
            "progress": [each for each in shown[row.id] if each.state == "running"],
        }
        found[row.id] = JobSummary(Job.model_validate({**row._asdict(), **row.options, **partial}))
    for job_id, state, count, tried, failed, _ in groups:
        found[job_id].states[state] = count
        found[job_id].trials += tried
        found[job_id].failed_trials += failed
    return list(found.values())


def trial_times(database: Database, task_id: int, most: int) -> list[float | None]:
    """Of the task's first trials. None for a failure."""
    query = select(trials.c.time_us).where(trials.c.task_id == task_id).order_by(trials.c.id).limit(most)
    with database.read() as connection:
        return list(connection.scalars(query))


def trial_number(database: Database, task_id: int, config: Config) -> int | None:
    """Where this config's trial lies among the task's stored ones, from 1."""
    own = select(trials.c.id).where(trials.c.task_id == task_id, trials.c.config_digest == digest(config))
    with database.read() as connection:
        if (trial_id := connection.scalar(own)) is None:
            return None
        return connection.scalar(select(func.count()).where(trials.c.task_id == task_id, trials.c.id <= trial_id))


def stored_trials(database: Database, job_id: int, task_id: int | None) -> int:
    """Fewer than were tried, once a job is pruned or shipped."""
    with database.read() as connection:
        return connection.execute(select(func.count()).where(_of(job_id, task_id))).scalar_one()


def trial_rows(
    database: Database, job_id: int, task_id: int | None, status: TrialFilter | None, fastest_first: bool, rows: slice
) -> list[TrialRow]:
    """The newest first, unless the fastest are."""
    chosen = select(trials.c.id).where(_of(job_id, task_id))
    if status and status != "ok":
        chosen = chosen.where(FAILED_TRIAL)  # Spelled out, so that the partial index is used.
    if status and status != "failed":
        chosen = chosen.where(trials.c.status == status)
    order = (trials.c.time_us.nulls_last(), trials.c.id) if fastest_first else (trials.c.id.desc(),)
    chosen = chosen.order_by(*order).slice(rows.start, rows.stop)
    query = select(trials.c.id, trials.c.task_id, trials.c.record).where(trials.c.id.in_(chosen)).order_by(*order)
    with database.read() as connection:
        found = connection.execute(query).all()
        of_tasks = select(results.c.task_id, results.c.record).where(results.c.task_id.in_({r.task_id for r in found}))
        won = {row.task_id: Result.model_validate(row.record) for row in connection.execute(of_tasks)}
        return [TrialRow(row.id, row.task_id, Trial.model_validate(row.record), won.get(row.task_id)) for row in found]


def _of(job_id: int, task_id: int | None) -> ColumnElement[bool]:
    return trials.c.task_id == task_id if task_id else trials.c.job_id == job_id
