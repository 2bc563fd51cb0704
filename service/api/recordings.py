"""The routes that take code. `AccessControl` asks for the code token on all paths under their prefix."""

from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import run_in_threadpool

from warptune.records import Job, RecordedCall, RecordedJobRequest
from warptune.service.api.body import CALLS_PATH, RECORDINGS_PATH
from warptune.service.api.parameters import Service
from warptune.service.api.strict import StrictRoute

router = APIRouter(tags=["recordings"], route_class=StrictRoute)
_ARCHIVE = {
    "required": True,
    "content": {
        "application/octet-stream": {
            "schema": {"type": "string", "format": "binary"},
        }
    },
}


@router.post(CALLS_PATH, openapi_extra={"requestBody": _ARCHIVE})
async def store_recorded_call(service: Service, request: Request) -> RecordedCall:
    """Stores one file of a recording's `calls` folder."""
    return await run_in_threadpool(service.store_call, await request.body())


@router.post(f"{RECORDINGS_PATH}/jobs", status_code=202)
def submit_recorded_job(
    service: Service,
    request: RecordedJobRequest,
    response: Response,
    key: Annotated[str | None, Header(alias="Idempotency-Key", description="Repeated, it gives the first job")] = None,
) -> Job:
    """Queues a job for stored calls of one kernel."""
    job = service.tune_calls(request, idempotency_key=key)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job
