"""Parameter importance, by Optuna's PED-ANOVA, and a heat map. A job's page fetches them apart, as they are slow."""

from collections.abc import Sequence
from functools import lru_cache

from fastapi import APIRouter, Request, Response

from warptune._format import format_value
from warptune.db.core.database import Database
from warptune.db.reports.jobs import task_row
from warptune.db.trials import trials_of_task
from warptune.records import Scalar, Trial
from warptune.web.backend import Service
from warptune.web.pages.jobs import PLOTTED_TRIALS
from warptune.web.plots.search import heat_map, importance_bars
from warptune.web.render import page

router = APIRouter(include_in_schema=False)
_FEWEST_TRIALS = 8


@router.get("/jobs/{job_id}/parameters")
def parameters(
    request: Request, service: Service, job_id: int, problem: int | None = None, x: str = "", y: str = ""
) -> Response:
    service.catalog.load()  # Optuna imports NumPy, as torch does.
    task = task_row(service.database, job_id, problem)
    trials, shares = _analysed(service.database, task.id, min(task.progress.trials, PLOTTED_TRIALS))
    varied = _varied_parameters(trials)
    axes = [name for name in dict.fromkeys([x, y, *shares, *varied]) if name in varied][:2]
    return page(
        request,
        "parameters.html",
        job_id=job_id,
        task_id=task.id,
        fewest=_FEWEST_TRIALS,
        bars=importance_bars(shares) if shares else None,
        names=list(varied),
        axes=axes,
        heat_map=heat_map(trials, varied, *axes) if len(axes) == 2 else None,
    )


@lru_cache(maxsize=4)
def _analysed(database: Database, task_id: int, count: int) -> tuple[list[Trial], dict[str, float]]:
    trials = trials_of_task(database, task_id, count)
    return trials, _importances(trials)


def _varied_parameters(trials: Sequence[Trial]) -> dict[str, list[str]]:
    """Those that took several values, with the values in order."""
    seen: dict[str, dict[str, Scalar]] = {}
    for trial in trials:
        for name, value in trial.config.items():
            seen.setdefault(name, {})[format_value(value)] = value
    return {
        name: sorted(values, key=lambda text: _sort_key(values[text]))
        for name, values in seen.items()
        if len(values) > 1
    }


def _importances(trials: Sequence[Trial]) -> dict[str, float]:
    """Shares that sum to 1, the largest first. Empty while too few trials have passed."""
    passed = [trial for trial in trials if trial.time_us]
    if len(passed) < _FEWEST_TRIALS or not (varied := _varied_parameters(passed)):
        return {}
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    choices = {name: optuna.distributions.CategoricalDistribution(values) for name, values in varied.items()}
    study = optuna.create_study()
    for trial in passed:
        values = {name: format_value(value) for name, value in trial.config.items() if name in varied}
        own = {name: choices[name] for name in values}
        study.add_trial(optuna.trial.create_trial(params=values, distributions={**own}, value=trial.time_us))
    return optuna.importance.get_param_importances(study, evaluator=optuna.importance.PedAnovaImportanceEvaluator())


def _sort_key(value: Scalar) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))
