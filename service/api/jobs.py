"""The routes of jobs and their trials."""

from typing import Annotated

from fastapi import APIRouter, Header, Path, Request, Response

from warptune.db.core.paging import Window
from warptune.errors import InvalidInput
from warptune.records import Job, JobRequest, Page, State, Status, Trial
from warptune.service.api.events import END, EventStream, job_events
from warptune.service.api.parameters import Paging, Service
from warptune.service.api.strict import StrictRoute

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], route_class=StrictRoute)
JobId = Annotated[int, Path(alias="id")]


@router.post("", status_code=202)
def submit_job(
    service: Service,
    request: JobRequest,
    response: Response,
    key: Annotated[str | None, Header(alias="Idempotency-Key", description="Repeated, it gives the first job")] = None,
) -> Job:
    """Checks the request and queues it."""
    job = service.submit(request, idempotency_key=key)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(service: Service, paging: Paging, state: State | None = None, kernel: str | None = None) -> Page[Job]:
    """The newest first."""
    return service.jobs_page(state=state, kernel=kernel, limit=paging.limit, cursor=paging.cursor)


@router.get("/{id}")
def get_job(service: Service, job_id: JobId) -> Job:
    return service.job(job_id)


@router.post("/{id}/cancel")
def cancel_job(service: Service, job_id: JobId) -> Job:
    """Ends the job, and keeps its trials and results. A job that has ended stays as it is."""
    return service.cancel(job_id)


@router.get("/{id}/trials")
def list_trials(service: Service, job_id: JobId, paging: Paging, status: Status | None = None) -> Page[Trial]:
    """In the order in which they ended."""
    return service.trials_page(job_id, status=status, limit=paging.limit, cursor=paging.cursor)


@router.get(
    "/{id}/events",
    response_class=EventStream,
    status_code=200,
    responses={204: {"description": "`Last-Event-ID` is `end`: nothing more will come"}},
)
def follow_job(
    service: Service,
    job_id: JobId,
    request: Request,
    last_event_id: Annotated[str | None, Header(alias="Last-Event-ID")] = None,
) -> Response:
    """Server-sent events: `trial` for each trial, `job` when the job has changed, and `end` with the finished job."""
    # Once the stream has begun its status cannot change, so what can be refused is refused here.
    service.job_state(job_id)
    if last_event_id == END:
        return Response(status_code=204)
    cursor = last_event_id or None
    try:
        Window.of(1, cursor)
    except InvalidInput:
        message = "Last-Event-ID: give the id of an event of this stream, or leave it out."
        raise InvalidInput(message, "Last-Event-ID") from None
    events = job_events(service, job_id, cursor, request.app.state.stopping, request.app.state.request_timeout)
    return EventStream(events, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
