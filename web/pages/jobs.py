"""The list of jobs, and one job."""

import math
from datetime import timedelta
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from warptune.db.core.paging import Window
from warptune.db.jobs import ACTIVE, read_state
from warptune.db.reports.jobs import (
    TaskRow,
    TrialFilter,
    baseline_time,
    job_summaries,
    job_summary,
    stored_trials,
    task_row,
    task_rows,
    trial_number,
    trial_rows,
    trial_times,
)
from warptune.records import State, Status
from warptune.web.backend import Backend, Service
from warptune.web.badges import Labels
from warptune.web.paging import PageNumber, Paging
from warptune.web.plots.search import best_so_far
from warptune.web.render import link, page

_JOBS = 50
_PROBLEMS = 25
PLOTTED_TRIALS = 10_000

router = APIRouter(include_in_schema=False)


class _JobView(BaseModel):
    problem: int | None = None  # A task's id.
    problems_page: PageNumber = 1
    x: str = ""
    y: str = ""
    status: TrialFilter | None = None
    order: Literal["newest", "fastest"] = "newest"
    page: PageNumber = 1


@router.get("/jobs")
def jobs(request: Request, service: Service, state: State | None = None, cursor: str | None = None) -> Response:
    found, following = job_summaries(service.database, [state] if state else [], Window.of(_JOBS, cursor))
    service.with_waiting([each.job for each in found])
    return page(request, "jobs.html", labels=Labels(service), jobs=found, following=following, states=get_args(State))


@router.get("/jobs/{job_id}")
def job(request: Request, service: Service, job_id: int, view: Annotated[_JobView, Query()]) -> Response:
    # The job first: if it has ended, the page stops refreshing, and must then have every trial.
    found, database = job_summary(service.database, job_id), service.database
    service.with_waiting([found.job])
    focus = task_row(database, job_id, view.problem)
    narrowed = view.problem is not None or found.problems == 1
    problem_paging, trial_paging = Paging(view.problems_page, _PROBLEMS), Paging(view.page)
    fastest_first = narrowed and view.order == "fastest"
    listed_task = focus.id if narrowed else None
    trials = trial_rows(database, job_id, listed_task, view.status, fastest_first, trial_paging.rows_and_one)
    tried = focus.progress.trials if narrowed else found.trials
    winner = trial_number(database, focus.id, focus.entry.result.config) if focus.entry else None
    baseline = _baseline(service, focus)
    times = trial_times(database, focus.id, PLOTTED_TRIALS) if found.job.mode == "tune" else []
    return page(
        request,
        "job.html",
        labels=Labels(service),
        summary=found,
        job=found.job,
        problems=task_rows(database, job_id, problem_paging.rows),
        problem_paging=problem_paging,
        focus=focus,
        narrowed=narrowed,
        progress_plot=best_so_far(times, baseline, winner),
        baseline=baseline,
        most_plotted=PLOTTED_TRIALS,
        day_before=(found.job.created_at - timedelta(days=1)).date(),
        plotted=len(times),
        parameters=link(f"/jobs/{job_id}/parameters", problem=focus.id, x=view.x, y=view.y, after=_milestone(focus)),
        trials=trials,
        trial_paging=trial_paging,
        tried=tried,
        stored=stored_trials(database, job_id, listed_task) if found.job.finished else tried,
        statuses={status: status.replace("_", " ") for status in dict.fromkeys(("ok", "failed", *get_args(Status)))},
    )


@router.get("/jobs/{job_id}/cancel")
def not_cancelled(request: Request, service: Service, job_id: int) -> Response:
    """Where signing in leads, if a cancel came after the login had ended."""
    if (state := read_state(service.database, job_id)) not in ACTIVE:
        return RedirectResponse(f"/jobs/{job_id}", 303)
    return page(request, "not_cancelled.html", job_id=job_id, state=state)


@router.post("/jobs/{job_id}/cancel")
def cancel(service: Service, job_id: int) -> Response:
    service.cancel(job_id)
    return RedirectResponse(f"/jobs/{job_id}", 303)


def _baseline(service: Backend, task: TaskRow) -> float | None:
    """Baselines run only in the final race. Until then an earlier run's time stands in."""
    if task.entry:
        return min(task.entry.result.baselines.values(), default=None)
    return baseline_time(service.database, task.id)


def _milestone(task: TaskRow) -> int:
    """Changes as the trials grow by a tenth, and at the end. The page then fetches the analysis again."""
    trials = task.progress.trials
    return int(1.1 ** int(math.log(trials, 1.1))) if trials and task.progress.state == "running" else trials
