"""The recorded jobs that ship with the package, and their way into a database."""

import gzip
import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection, select

from warptune._shipped import JobFiles, packed_results, shipped_jobs
from warptune.db.core.database import Database, insert_row
from warptune.db.core.tables import jobs, tasks, trials
from warptune.db.devices import remember_device
from warptune.db.jobs import lock_queue
from warptune.db.problems import KeyedProblem, store_problems
from warptune.db.results import NewResult, add_results, add_to_tallies
from warptune.db.scheduling.outcomes import trial_row
from warptune.db.wrong_configs import add_wrong_configs
from warptune.errors import InvalidInput
from warptune.records import Result, Trial, device_key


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


def write_job(folder: Path, name: str, job: RecordedJob, results: Sequence[Result]) -> None:
    files = JobFiles.named(folder, name)
    files.job.write_bytes(gzip.compress(job.model_dump_json().encode(), mtime=0))
    files.results.write_bytes(packed_results(results))


def read_job(files: JobFiles) -> tuple[RecordedJob, list[Result]]:
    try:
        job = RecordedJob.model_validate_json(gzip.decompress(files.job.read_bytes()))
    except (OSError, EOFError, zlib.error, ValidationError) as error:
        raise InvalidInput(f"cannot read the recorded job {files.job}: {str(error)[:300]}") from None
    results = files.read_results()
    if not results or [result.problem for result in results] != [task.problem.fields for task in job.tasks]:
        raise InvalidInput(f"the recorded job {files.job} and its results are not of the same problems")
    return job, results


def add_shipped(database: Database) -> None:
    """Adds the recorded jobs that the database has not seen. Those of earlier releases stay."""
    by_key = {f"shipped {hashlib.sha256(files.job.read_bytes()).hexdigest()}": files for files in shipped_jobs()}
    if not by_key:
        return
    with database.read() as connection:
        missing = {key: read_job(by_key[key]) for key in _unseen(connection, list(by_key))}
    for key, recorded in missing.items():
        with database.write() as connection:
            lock_queue(connection)  # two processes may open a new database together
            if _unseen(connection, [key]):
                _add(connection, key, *recorded)


def _unseen(connection: Connection, keys: list[str]) -> list[str]:
    seen = set(connection.scalars(select(jobs.c.idempotency_key).where(jobs.c.idempotency_key.in_(keys))))
    return [key for key in keys if key not in seen]


def _add(connection: Connection, key: str, job: RecordedJob, results: list[Result]) -> None:
    name = remember_device(connection, results[0].provenance.device)
    ended = {"device": device_key(name), "state": "succeeded"}
    times = {"created_at": job.started_at, "started_at": job.started_at, "finished_at": job.finished_at}
    row = {"kernel": results[0].kernel, "options": job.options | {"shipped": True}, "turn": 0, "idempotency_key": key}
    job_id = insert_row(connection, jobs, row | ended | times)
    problem_ids = store_problems(connection, [task.problem for task in job.tasks])
    arrivals, tried = [], []
    for task, result, problem_id in zip(job.tasks, results, problem_ids, strict=True):
        passed = [trial.time_us for trial in task.trials if trial.time_us]
        failed = len(task.trials) - len(passed) + task.more_failed
        progress = {"trials": len(passed) + task.more_passed + failed, "failed_trials": failed}
        added = {"job_id": job_id, "problem_id": problem_id, "best_time_us": min(passed, default=None)}
        task_id = insert_row(connection, tasks, added | ended | progress)
        tried += [trial_row(job_id, task_id, trial) for trial in task.trials]
        add_wrong_configs(connection, [(problem_id, device_key(name), trial) for trial in task.trials])
        arrivals.append(NewResult(problem_id, device_key(name), result.model_copy(update={"device": name}), task_id))
    if tried:
        connection.execute(trials.insert(), tried)
    add_results(connection, arrivals, lambda result: (result.source != "shipped", result.provenance.measured_at))
    if tried:
        add_to_tallies(connection, "trials", Counter(row["status"] for row in tried))
