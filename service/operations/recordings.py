"""Takes in recorded calls, and makes jobs of them. This process reads their headers, and never their code."""

import logging
from typing import TYPE_CHECKING

from warptune._recordings import digest_of, header_of
from warptune.db.core.database import Database
from warptune.db.jobs import add_job, earlier_job_or_room
from warptune.db.recorded_calls import add_call, problems_of_calls
from warptune.errors import InvalidInput, NotFound, Unauthorized
from warptune.records import JobRequest, RecordedCall, RecordedJobRequest
from warptune.service.operations.catalog import Catalog, keyed_opaque
from warptune.service.operations.devices import device_for_job
from warptune.service.operations.lookup import LARGEST_PROBLEM_BYTES
from warptune.service.operations.submit import retry_of
from warptune.service.operations.validation import check_name, check_storable

if TYPE_CHECKING:
    from warptune.service.scheduler import Scheduler

ACCEPTS_NO_CODE = (
    "a recording holds code, and the service accepts none. To allow it, start `warptune serve --accept-code` with "
    "WARPTUNE_CODE_TOKEN set to a secret, and set the same variable on the sender"
)
_log = logging.getLogger(__name__)


class _WithCalls(JobRequest):
    """As it is stored. No request can have this form, so only `submit_recorded` makes a job that runs code."""

    calls: list[str]


def store_call(database: Database, catalog: Catalog, archive: bytes) -> RecordedCall:
    _check_accepted(catalog)
    header, digest = header_of(archive), digest_of(archive)
    check_name(header.kernel, "kernel", 200)
    check_storable(header.problem, "problem", LARGEST_PROBLEM_BYTES)
    add_call(database, digest, keyed_opaque(header.kernel, header.problem), archive)
    _log.info("code stored", extra={"kernel": header.kernel, "digest": digest})
    return RecordedCall(digest=digest, kernel=header.kernel, problem=header.problem)


def submit_recorded(
    database: Database,
    catalog: Catalog,
    scheduler: "Scheduler | None",
    request: RecordedJobRequest,
    idempotency_key: str | None,
) -> int:
    _check_accepted(catalog)
    retry, calls = retry_of(request, idempotency_key), list(dict.fromkeys(request.calls))
    if (job_id := earlier_job_or_room(database, retry, len(calls))) is not None:
        return job_id
    stored = problems_of_calls(database, calls)
    if missing := [digest for digest in calls if digest not in stored]:
        raise NotFound(f"no recorded call has the digest {missing[0]}. Send it first.", "calls")
    wanted = [keyed_opaque(*stored[digest]) for digest in calls]
    if len({problem.kernel for problem in wanted}) > 1 or len({problem.key for problem in wanted}) < len(wanted):
        raise InvalidInput("a job's calls must be of one kernel, each for another key. Submit them apart.", "calls")
    device = device_for_job(database, scheduler, request.device)
    job = _WithCalls(kernel=wanted[0].kernel, problems=[problem.fields for problem in wanted], **request.model_dump())
    job_id = add_job(database, job, device.name, wanted, retry)
    about = {"kernel": job.kernel, "mode": job.mode, "device": device.name, "problems": len(wanted)}
    _log.info("job queued", extra={"job": job_id, **about})
    return job_id


def _check_accepted(catalog: Catalog) -> None:
    if not catalog.accepts_code:
        raise Unauthorized(ACCEPTS_NO_CODE)
