"""What each parameter does to a search's best time, and a heat map. A job's page fetches these apart."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from warptune._format import format_value
from warptune.db.reports.jobs import stored_trials, task_row
from warptune.db.trials import trials_of_task
from warptune.records import Scalar, Trial
from warptune.web.backend import Service
from warptune.web.pages.jobs import PLOTTED_TRIALS
from warptune.web.plots.search import heat_map
from warptune.web.render import page

router = APIRouter(include_in_schema=False)
_FEWEST_TRIALS = 8
_FEW_TRIALS = 2  # Of one value.
_LEAST_EFFECT = 1.01
_IMPLEMENTATION = "implementation"
_trials = lru_cache(maxsize=4)(trials_of_task)


class ValueEffect(NamedTuple):
    value: str
    best_us: float
    slowdown: float  # Of its best time over the search's.
    trials: int
    is_unsure: bool  # It had few trials, and another value in the best of them may be the cause.


class Effect(NamedTuple):
    parameter: str
    values: list[ValueEffect]

    @property
    def size(self) -> float:
        return max((value.slowdown for value in self.values if not value.is_unsure), default=1.0)

    @property
    def at_most(self) -> float:
        return max(value.slowdown for value in self.values)

    @property
    def is_unsure(self) -> bool:
        return self.size < _LEAST_EFFECT <= self.at_most


@router.get("/jobs/{job_id}/parameters")
def parameters(
    request: Request, service: Service, job_id: int, problem: int | None = None, x: str = "", y: str = ""
) -> Response:
    task = task_row(service.database, job_id, problem)
    trials = _trials(service.database, task.id, min(stored_trials(service.database, job_id, task.id), PLOTTED_TRIALS))
    passed = sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us or 0)
    found, varied = _effects(passed) if len(passed) >= _FEWEST_TRIALS else [], _varied_parameters(trials)
    ranked = [x, y, *(effect.parameter for effect in found), *varied]
    axes = [name for name in dict.fromkeys(ranked) if name in varied][:2]
    return page(
        request,
        "parameters.html",
        job_id=job_id,
        task_id=task.id,
        fewest=_FEWEST_TRIALS,
        effects=found,
        implementation=passed[0].config.get(_IMPLEMENTATION) if passed and _IMPLEMENTATION in varied else None,
        used=len(trials),
        tried=task.progress.trials,
        most_plotted=PLOTTED_TRIALS,
        names=list(varied),
        axes=axes,
        heat_map=heat_map(trials, varied, *axes) if len(axes) == 2 else None,
    )


def _effects(fastest_first: Sequence[Trial]) -> list[Effect]:
    """The largest first. A slower implementation's parameters do nothing to the best time, so they are left out."""
    best = fastest_first[0]
    trials_of: dict[tuple[str, str], list[Trial]] = {}
    for trial in fastest_first:
        is_alike = trial.config.get(_IMPLEMENTATION) == best.config.get(_IMPLEMENTATION)
        for name, value in trial.config.items():
            if is_alike or name == _IMPLEMENTATION:
                trials_of.setdefault((name, format_value(value)), []).append(trial)
    slowdowns = {key: (own[0].time_us or 1) / (best.time_us or 1) for key, own in trials_of.items()}

    def effect_of(name: str, value: str) -> ValueEffect:
        own, slowdown = trials_of[name, value], slowdowns[name, value]
        beside = (
            slowdowns.get((other, format_value(each)), 1) for other, each in own[0].config.items() if other != name
        )
        # Another value explains half of the slowdown or more. An implementation brings its other values with it.
        is_shared = name != _IMPLEMENTATION and slowdown > 1 and max(beside, default=1) ** 2 >= slowdown
        return ValueEffect(value, own[0].time_us or 0, slowdown, len(own), is_shared and len(own) <= _FEW_TRIALS)

    found = [
        Effect(name, [effect_of(name, value) for value in values if (name, value) in trials_of])
        for name, values in _varied_parameters(fastest_first).items()
    ]
    varied = (effect for effect in found if len(effect.values) > 1)
    return sorted(varied, key=lambda effect: (-max(effect.size, _LEAST_EFFECT), -effect.at_most))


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


def _sort_key(value: Scalar) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))
