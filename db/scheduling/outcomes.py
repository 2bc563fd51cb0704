"""Stores a running task's trials, then its result or failure.

Each write is idempotent, and does nothing to the task once its claim has lapsed.
"""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, bindparam, func, select, update

from warptune._format import format_fields
from warptune.db.core.columns import Id, digest
from warptune.db.core.database import Database
from warptune.db.core.tables import problems, tasks, trials
from warptune.db.jobs import ACTIVE, end_job
from warptune.db.results import NewResult, Precedence, add_results, add_to_tallies
from warptune.db.scheduling.queue import Claim, lock_jobs
from warptune.db.wrong_configs import add_wrong_configs
from warptune.records import Result, Trial

_FAILURES_NAMED = 5
_PROGRESS = ("trials", "failed_trials", "best_time_us")
_IDS = bindparam("ids", expanding=True, type_=Id)
_RUNNING_TASKS = select(*tasks.c["id", "attempt", *_PROGRESS]).where(tasks.c.id.in_(_IDS), tasks.c.state == "running")
_STORED_TRIALS = select(trials.c.task_id, trials.c.config_digest).where(
    trials.c.task_id.in_(_IDS), trials.c.config_digest.in_(bindparam("configs", expanding=True))
)


def record_trials(database: Database, given: Sequence[tuple[Claim, Trial]]) -> set[tuple[int, int]]:
    """In one transaction. Returns the `start` of each claim that still holds."""
    with database.write() as connection:
        held = _holding(connection, [claim for claim, _ in given])
        # A config is no less wrong for its job having been cancelled.
        add_wrong_configs(connection, [(claim.problem_id, claim.device, trial) for claim, trial in given])
        rows = [trial_row(claim.job_id, claim.task_id, trial) for claim, trial in given if claim.start in held]
        if added := _unstored(connection, rows):
            connection.execute(trials.insert(), added)
            _count_trials(connection, added, held)
        overturned = [row for row in rows if row["status"] != "ok" and _overturn(connection, row)]
        if verdicts := Counter(row["status"] for row in (*added, *overturned)):
            add_to_tallies(connection, "trials", verdicts)
        return set(held)


def _overturn(connection: Connection, row: dict[str, Any]) -> bool:
    """A config that passed its trial may fail in the final round. Returns whether its trial had passed."""
    passed = (trials.c.task_id == row["task_id"]) & (trials.c.status == "ok")
    same = passed & (trials.c.config_digest == row["config_digest"])
    if (earlier := connection.scalar(select(trials.c.record).where(same))) is None:
        return False
    record = row["record"] | {name: earlier.get(name) for name in ("compile_s", "elapsed_s", "resources")}
    connection.execute(update(trials).where(same).values(status=row["status"], time_us=None, record=record))
    best = select(func.min(trials.c.time_us)).where(passed).scalar_subquery()
    progress = {"failed_trials": tasks.c.failed_trials + 1, "best_time_us": best}
    connection.execute(update(tasks).where(tasks.c.id == row["task_id"]).values(progress))
    return True


def _unstored(connection: Connection, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A task has one trial of each config. The jobs' locks keep other writers out."""
    asked = {"ids": list({row["task_id"] for row in rows}), "configs": list({row["config_digest"] for row in rows})}
    seen = {tuple(key) for key in connection.execute(_STORED_TRIALS, asked)}
    unstored = []
    for row in rows:
        if (key := (row["task_id"], row["config_digest"])) not in seen:
            seen.add(key)
            unstored.append(row)
    return unstored


def trial_row(job_id: int, task_id: int, trial: Trial) -> dict[str, Any]:
    return {
        "job_id": job_id,
        "task_id": task_id,
        "config_digest": digest(trial.config),
        "status": trial.status,
        "time_us": trial.time_us,
        "record": trial.model_dump(),
    }


def record_result(database: Database, claim: Claim, result: Result, precedence: Precedence) -> None:
    with database.write() as connection:
        if _holds(connection, claim):
            _change(connection, claim, state="succeeded")
            _settle(connection, claim.job_id)
            add_results(connection, [NewResult(claim.problem_id, claim.device, result, claim.task_id)], precedence)


def record_failure(database: Database, claim: Claim, reason: str) -> None:
    with database.write() as connection:
        if _holds(connection, claim):
            _change(connection, claim, state="failed", error=reason)
            _settle(connection, claim.job_id)


def record_lost_worker(database: Database, claim: Claim, losses: int) -> None:
    """Queues the task again, with its trials. `losses` counts those in a row, this one included."""
    with database.write() as connection:
        if _holds(connection, claim):
            _change(connection, claim, state="queued", lost_workers=losses)


def _holds(connection: Connection, claim: Claim) -> bool:
    return claim.start in _holding(connection, [claim])


def _holding(connection: Connection, claims: Sequence[Claim]) -> dict[tuple[int, int], Any]:
    """The tasks of the claims that hold, by `start`."""
    # A job's lock also makes its trials commit in the order of their ids, which cursors rely on.
    lock_jobs(connection, {claim.job_id for claim in claims})
    found = connection.execute(_RUNNING_TASKS, {"ids": list({claim.task_id for claim in claims})})
    starts = {claim.start for claim in claims}
    return {(task.id, task.attempt): task for task in found if (task.id, task.attempt) in starts}


def _count_trials(connection: Connection, added: Sequence[Any], held: dict[tuple[int, int], Any]) -> None:
    before = {task.id: task for task in held.values()}
    changes: dict[int, dict[str, Any]] = {}
    for task_id, status, time_us in map(itemgetter("task_id", "status", "time_us"), added):
        if task_id not in changes:
            changes[task_id] = {"task": task_id, **{name: getattr(before[task_id], name) for name in _PROGRESS}}
        change = changes[task_id]
        change["trials"] += 1
        if status != "ok":
            change["failed_trials"] += 1
        elif time_us:
            change["best_time_us"] = min(time_us, change["best_time_us"] or time_us)
    connection.execute(update(tasks).where(tasks.c.id == bindparam("task")), list(changes.values()))


def _change(connection: Connection, claim: Claim, **values: object) -> None:
    connection.execute(update(tasks).where(tasks.c.id == claim.task_id).values(values))


def _settle(connection: Connection, job_id: int) -> None:
    """Ends the job if this was its last task."""
    of_job = tasks.c.job_id == job_id
    if connection.scalar(select(tasks.c.id).where(tasks.c.state.in_(ACTIVE), of_job).limit(1)):
        return
    failures = select(problems.c.fields, tasks.c.error).join_from(tasks, problems).order_by(tasks.c.id)
    failed = connection.execute(failures.where(tasks.c.state == "failed", of_job)).all()
    if not failed:
        end_job(connection, job_id, "succeeded")
        return
    total = connection.scalar(select(func.count()).where(of_job))
    lines = [f"{format_fields(task.fields)}: {task.error}" for task in failed[:_FAILURES_NAMED]]
    if len(failed) > _FAILURES_NAMED:
        lines.append(f"and {len(failed) - _FAILURES_NAMED} more, listed in the job's progress")
    heading = "no result for " if total == 1 else f"{len(failed)} of {total} problems got no result:\n"
    end_job(connection, job_id, "failed", heading + "\n".join(lines))
