"""The recorded jobs that ship with the package, and their way into a database."""

import gzip
import hashlib
import zlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy import Connection, select

from warptune._shipped import JobFiles, packed_results, shipped_jobs
from warptune.db.core.database import Database
from warptune.db.core.tables import jobs
from warptune.db.finished_jobs import RecordedJob, add_finished_job
from warptune.db.jobs import lock_queue
from warptune.errors import InvalidInput
from warptune.records import Result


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
    for key, (job, results) in missing.items():
        job.options["shipped"] = True
        with database.write() as connection:
            lock_queue(connection)  # two processes may open a new database together
            if _unseen(connection, [key]):
                add_finished_job(connection, key, job, results, _precedence)


def _precedence(result: Result) -> tuple[bool, datetime]:
    return result.source != "shipped", result.provenance.measured_at


def _unseen(connection: Connection, keys: list[str]) -> list[str]:
    seen = set(connection.scalars(select(jobs.c.idempotency_key).where(jobs.c.idempotency_key.in_(keys))))
    return [key for key in keys if key not in seen]
