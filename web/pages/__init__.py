"""The dashboard's routes."""

import shlex
from pathlib import Path
from typing import Annotated, get_args

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from warptune._format import shared_fields
from warptune.errors import InvalidInput
from warptune.records import Job, Progress, State, Status
from warptune.web.backend import Backend
from warptune.web.render import page

_RECENT_JOBS = 10
_ROWS = 50
_TRIALS = 200
# A job's page is fetched again every second, and a job may have thousands of problems.
_PROBLEMS = 200
_UNSOLVED_ORDER = ("running", "failed", "queued", "cancelled")

_router = APIRouter(include_in_schema=False)


def add_pages(app: FastAPI, backend: Backend) -> None:
    app.state.backend = backend
    app.include_router(_router)
    app.mount("/static", StaticFiles(directory=Path(__file__).parents[1] / "static"))


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


_Service = Annotated[Backend, Depends(_backend)]


class _ResultFilters(BaseModel):
    """The results page's form, which sends an empty string for what is left open."""

    kernel: str = ""
    device: str = ""
    problem: str = ""
    winners: bool = False
    cursor: str | None = None


@_router.get("/")
def home(request: Request, service: _Service) -> Response:
    recent = service.jobs_page(state=None, limit=_RECENT_JOBS, cursor=None)
    return page(request, "home.html", devices=service.devices(wait=True), jobs=recent)


@_router.get("/jobs")
def jobs(request: Request, service: _Service, state: str = "", cursor: str | None = None) -> Response:
    found = service.jobs_page(state=state or None, limit=_ROWS, cursor=cursor)
    return page(request, "jobs.html", jobs=found, states=get_args(State))


@_router.get("/jobs/{job_id}")
def job(request: Request, service: _Service, job_id: int, status: str = "", cursor: str | None = None) -> Response:
    # The job first: if it has ended, the page stops refreshing, and must then have every trial.
    found = service.job(job_id)
    trials = service.trials_page(job_id, status=status or None, limit=_TRIALS, cursor=cursor)
    done = sum(_fraction_done(found, progress) for progress in found.progress) / len(found.problems)
    shared = shared_fields(found.problems) if len(found.problems) > 1 else {}
    context = {"job": found, "trials": trials, "shared": shared, "fraction_done": done}
    unsolved = [progress for state in _UNSOLVED_ORDER for progress in found.progress if progress.state == state]
    return page(request, "job.html", 200, statuses=get_args(Status), unsolved=unsolved, most_rows=_PROBLEMS, **context)


@_router.post("/jobs/{job_id}/cancel")
def cancel(service: _Service, job_id: int) -> Response:
    service.cancel(job_id)
    return RedirectResponse(f"/jobs/{job_id}", 303)


@_router.get("/results")
def results(request: Request, service: _Service, filters: Annotated[_ResultFilters, Query()]) -> Response:
    form = {
        "filters": filters,
        "kernels": [kernel.name for kernel in service.kernels()],
        "devices": [device.name for device in service.devices(wait=False)],
    }
    try:
        found = service.results_page(
            kernel=filters.kernel or None,
            device=filters.device or None,
            problem=_parse_fields(filters.problem),
            winners=filters.winners,
            limit=_ROWS,
            cursor=filters.cursor,
        )
    except InvalidInput as error:
        return page(request, "results.html", 422, error=str(error), **form)
    return page(request, "results.html", 200, error=None, results=found, **form)


def _fraction_done(job: Job, progress: Progress) -> float:
    if progress.state not in ("queued", "running"):
        return 1.0
    return min(progress.trials / job.trials, 1.0) if job.trials else 0.0


def _parse_fields(text: str) -> dict[str, str]:
    """`m=16 dtype=bf16`, as the pages show a problem."""
    try:
        return dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        raise InvalidInput("Write the problem as name=value pairs, such as m=16 dtype=bf16.", "problem") from None
