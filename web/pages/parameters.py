"""The part of a job's page that says which parameters matter. The page fetches it apart, as it takes longer."""

from functools import lru_cache

from fastapi import APIRouter, Request, Response

from warptune.db.core.database import Database
from warptune.db.reports.jobs import first_trials, task_row
from warptune.records import Trial
from warptune.web.backend import Service
from warptune.web.importance import FEWEST_TRIALS, importances, varied_parameters
from warptune.web.pages.jobs import PLOTTED_TRIALS
from warptune.web.plots.search import heat_map, importance_bars
from warptune.web.render import page

router = APIRouter(include_in_schema=False)


@router.get("/jobs/{job_id}/parameters")
def parameters(
    request: Request, service: Service, job_id: int, problem: int | None = None, x: str = "", y: str = ""
) -> Response:
    service.catalog.load()  # Optuna imports NumPy, as torch does.
    task = task_row(service.database, job_id, problem)
    trials, shares = _analysed(service.database, task.id, min(task.progress.trials, PLOTTED_TRIALS))
    varied = varied_parameters(trials)
    axes = [name for name in dict.fromkeys([x, y, *shares, *varied]) if name in varied][:2]
    return page(
        request,
        "parameters.html",
        job_id=job_id,
        task_id=task.id,
        fewest=FEWEST_TRIALS,
        bars=importance_bars(shares) if shares else None,
        names=list(varied),
        axes=axes,
        heat_map=heat_map(trials, varied, *axes) if len(axes) == 2 else None,
    )


@lru_cache(maxsize=4)
def _analysed(database: Database, task_id: int, count: int) -> tuple[list[Trial], dict[str, float]]:
    trials = first_trials(database, task_id, count)
    return trials, importances(trials)
