"""Jobs that ran elsewhere and arrive whole: those that ship with the package, and the tunings of `autotune`."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel
from sqlalchemy import Connection, select

from warptune.db.core.columns import digest
from warptune.db.core.database import Database, insert_row
from warptune.db.core.tables import jobs, tasks, trials
from warptune.db.devices import remember_device
from warptune.db.jobs import lock_queue
from warptune.db.problems import KeyedProblem, store_problems
from warptune.db.results import NewResult, Precedence, add_results, add_to_tallies
from warptune.db.scheduling.outcomes import trial_row
from warptune.db.wrong_configs import add_wrong_configs
from warptune.records import JobRequest, NoResult, Result, Trial, Tuning, device_key


class RecordedTask(BaseModel):
    """The problem comes with its keys, since making those would import torch."""

    problem: KeyedProblem
    trials: list[Trial]
    # What a sample leaves out.
    more_passed: int = 0
    more_failed: int = 0


class RecordedJob(BaseModel):
    """A task for each of its results, in their order."""

    format: Literal[1] = 1
    options: dict[str, Any]
    started_at: datetime
    finished_at: datetime
    tasks: list[RecordedTask]


def add_tuning(database: Database, problem: KeyedProblem, tuning: Tuning, precedence: Precedence) -> int:
    """The id of its job. The same tuning twice makes one."""
    ending: NoResult | list[Result]
    if result := tuning.result:
        identity = NewResult(0, problem.digest, result).identity
        ending, ended_at = [result], result.provenance.measured_at
    else:
        assert tuning.failure
        ending, ended_at = tuning.failure, tuning.failure.ended_at
        identity = digest(ending.model_dump(mode="json"))
    key = f"autotune {identity}"
    request = JobRequest(kernel=problem.kernel, problems=[{}], trials=tuning.most_trials, seconds=tuning.most_seconds)
    own = {"problem": problem.fields, "fingerprint": None, "command": None}
    job = RecordedJob(
        options=request.model_dump(exclude={"kernel", "device", "problems"}),
        started_at=ended_at - timedelta(seconds=tuning.elapsed_s),
        finished_at=ended_at,
        tasks=[RecordedTask(problem=problem, trials=[trial.model_copy(update=own) for trial in tuning.trials])],
    )
    with database.write() as connection:
        lock_queue(connection)
        earlier = connection.scalar(select(jobs.c.id).where(jobs.c.idempotency_key == key))
        return earlier or add_finished_job(connection, key, job, ending, precedence)


def add_finished_job(
    connection: Connection, key: str, job: RecordedJob, ending: Sequence[Result] | NoResult, precedence: Precedence
) -> int:
    """`ending` has a result for each task, or says why its only one has none."""
    results: Sequence[Result] = ()
    if isinstance(ending, NoResult):
        device, ended = ending.device, {"state": "failed", "error": ending.reason}
    else:
        results, device, ended = ending, ending[0].provenance.device, {"state": "succeeded"}
    name = remember_device(connection, device)
    ended["device"] = device_key(name)
    times = {"created_at": job.started_at, "started_at": job.started_at, "finished_at": job.finished_at}
    row = {"kernel": job.tasks[0].problem.kernel, "options": job.options, "turn": 0, "idempotency_key": key}
    job_id = insert_row(connection, jobs, row | ended | times)
    problem_ids = store_problems(connection, [task.problem for task in job.tasks])
    task_ids = []
    tried: list[dict[str, Any]] = []
    for task, problem_id in zip(job.tasks, problem_ids, strict=True):
        passed = [trial.time_us for trial in task.trials if trial.time_us]
        failed = len(task.trials) - len(passed) + task.more_failed
        progress = {"trials": len(passed) + task.more_passed + failed, "failed_trials": failed}
        added = {"job_id": job_id, "problem_id": problem_id, "best_time_us": min(passed, default=None)}
        task_ids.append(task_id := insert_row(connection, tasks, added | ended | progress))
        rows = (trial_row(job_id, task_id, trial) for trial in task.trials)
        tried += {row["config_digest"]: row for row in rows}.values()  # Hooks of one name have one stored form.
        add_wrong_configs(connection, [(problem_id, device_key(name), trial) for trial in task.trials])
    if tried:
        connection.execute(trials.insert(), tried)
    arrivals = [
        NewResult(problem_id, device_key(name), result.model_copy(update={"device": name}), task_id)
        for result, problem_id, task_id in zip(results, problem_ids, task_ids, strict=False)
    ]
    if arrivals:
        add_results(connection, arrivals, precedence)
    if tried:
        add_to_tallies(connection, "trials", Counter(row["status"] for row in tried))
    return job_id
