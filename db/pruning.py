"""Deletes old trials. Jobs, results and winners stay whole."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sqlalchemy import Connection, Row, delete, func, select

from warptune.db.core.columns import digest
from warptune.db.core.database import Database
from warptune.db.core.tables import jobs, results, tasks, trials, winners
from warptune.records import Trial

# A task keeps a sample of its trials until its problem has had this many later ones on the same device.
_SAMPLED_TASKS = 8
# Each write is short, so that a running service hardly waits.
_TASKS_AT_ONCE = 50
_TRIALS_AT_ONCE = 5_000
_Row: TypeAlias = "Row[*tuple[Any, ...]]"
_Tried = TypeVar("_Tried", _Row, Trial)


class Pruned(NamedTuple):
    deleted: int
    kept: int  # Of the old jobs' trials.


def prune_trials(database: Database, ended_before: datetime, keep: int, *, dry_run: bool = False) -> Pruned:
    """Thins out each task of the jobs that ended before that time, to its result's trial and a sample of `keep`."""
    deleted = kept = 0
    for total, unwanted in _batches(database, ended_before, keep):
        if not dry_run:
            for start in range(0, len(unwanted), _TRIALS_AT_ONCE):
                with database.write() as connection:
                    connection.execute(delete(trials).where(trials.c.id.in_(unwanted[start : start + _TRIALS_AT_ONCE])))
        deleted += len(unwanted)
        kept += total - len(unwanted)
    return Pruned(deleted, kept)


def _batches(database: Database, ended_before: datetime, keep: int) -> Iterator[tuple[int, list[int]]]:
    """For some tasks at a time, the number of their trials and the ids of those to delete."""
    last_task = 0
    while True:
        with database.read() as connection:
            old = _old_tasks(connection, ended_before, last_task)
            found = select(trials.c.id, trials.c.task_id, trials.c.config_digest, trials.c.status, trials.c.time_us)
            of_old = trials.c.task_id.in_([task.id for task in old])
            rows = connection.execute(found.where(of_old).order_by(trials.c.id)).all()
        if not old:
            return
        trials_of = defaultdict(list)
        for row in rows:
            trials_of[row.task_id].append(row)
        wanted = {trial.id for task in old for trial in _worth_keeping(task, trials_of[task.id], keep)}
        yield len(rows), [row.id for row in rows if row.id not in wanted]
        last_task = old[-1].id


def _old_tasks(connection: Connection, ended_before: datetime, after: int) -> Sequence[_Row]:
    later = tasks.alias()
    successors = select(func.count()).where(
        later.c.problem_id == tasks.c.problem_id,
        later.c.device == tasks.c.device,
        later.c.id > tasks.c.id,
        later.c.trials > 0,
    )
    query = (
        select(
            tasks.c.id,
            results.c.record.label("result"),
            winners.c.result_id.is_not(None).label("has_winner"),
            successors.scalar_subquery().label("successors"),
        )
        .select_from(tasks.join(jobs).outerjoin(results, results.c.task_id == tasks.c.id))
        .outerjoin(winners, winners.c.result_id == results.c.id)
        # Only a job that has ended has this time, and no trial is added to it.
        .where(jobs.c.finished_at < ended_before, tasks.c.id > after)
    )
    return connection.execute(query.order_by(tasks.c.id).limit(_TASKS_AT_ONCE)).all()


def _worth_keeping(task: _Row, tried: list[_Row], keep: int) -> list[_Row]:
    chosen = digest(task.result["config"]) if task.result else None
    behind_result = [trial for trial in tried if trial.config_digest == chosen]
    if task.successors >= _SAMPLED_TASKS and not task.has_winner:
        return behind_result
    return behind_result + sample([trial for trial in tried if trial.config_digest != chosen], keep)


def sample(tried: list[_Tried], size: int) -> list[_Tried]:
    """Half are the fastest. The rest are spread over the slower and the failed, which show a search what to avoid."""
    if len(tried) <= size:
        return tried
    ranked = sorted(tried, key=lambda trial: (trial.status != "ok", trial.time_us or 0))
    fastest = (size + 1) // 2
    rest, places = ranked[fastest:], size - fastest
    return ranked[:fastest] + [rest[-1 - place * len(rest) // places] for place in range(places)]
