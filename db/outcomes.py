"""What comes of a claimed task. Each write may be repeated, and does nothing once the claim has lapsed."""

from sqlalchemy import Connection, func, select, update

from warptune.db.columns import digest
from warptune.db.counts import tally
from warptune.db.database import Database, upsert
from warptune.db.jobs import ACTIVE, end_job, state_of
from warptune.db.queue import Claim
from warptune.db.recording import NewResult, Standing, add_results
from warptune.db.tables import problems, tasks, trials
from warptune.records import Result, Trial

_FAILURES_NAMED = 5


def record_trial(database: Database, claim: Claim, trial: Trial) -> bool:
    """False if the task should stop: it was cancelled, or given to another worker."""
    row = {
        "job_id": claim.job_id,
        "task_id": claim.task_id,
        "config_digest": digest(trial.config),
        "status": trial.status,
        "time_us": trial.time_us,
        "record": trial.model_dump(),
    }
    progress = {"trials": tasks.c.trials + 1, "failed_trials": tasks.c.failed_trials + int(trial.status != "ok")}
    with database.write() as connection:
        if not _holds(connection, claim):
            return False
        if connection.scalar(upsert(connection, trials).values(row).on_conflict_do_nothing().returning(trials.c.id)):
            if trial.status == "ok" and trial.time_us:
                least = func.min if database.is_sqlite else func.least
                progress["best_time_us"] = least(func.coalesce(tasks.c.best_time_us, trial.time_us), trial.time_us)
            _change(connection, claim, **progress)
            tally(connection, "trials", trial.status)
        return True


def record_result(database: Database, claim: Claim, result: Result, standing: Standing) -> None:
    with database.write() as connection:
        if _holds(connection, claim):
            _change(connection, claim, state="succeeded")
            _settle(connection, claim.job_id)
            add_results(connection, [NewResult(claim.problem_id, claim.device, result, claim.task_id)], standing)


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
    # The job's lock also makes its trials commit in the order of their ids, which cursors rely on.
    state_of(connection, claim.job_id, lock=True)
    task = connection.execute(select(tasks.c.state, tasks.c.attempt).where(tasks.c.id == claim.task_id)).one()
    return tuple(task) == ("running", claim.attempt)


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
    lines = [
        f"{' '.join(f'{name}={value}' for name, value in task.fields.items())}: {task.error}"
        for task in failed[:_FAILURES_NAMED]
    ]
    if len(failed) > _FAILURES_NAMED:
        lines.append(f"and {len(failed) - _FAILURES_NAMED} more, listed in the job's progress")
    heading = "no result for " if total == 1 else f"{len(failed)} of {total} problems got no result:\n"
    end_job(connection, job_id, "failed", heading + "\n".join(lines))
