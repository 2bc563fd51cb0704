"""Calibrates a kernel's cost model: a robust ridge regression of trials' log times on the estimate's parts.

The unknowns are the logarithms of the parts' weights. Each problem has a scale of its own, as only the order of its
configs matters. A task leaves its normal equations in its result, and a lookup adds up those of the family's winners.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptune.kernels.core.estimates import Weights, estimated_parts, has_estimate, model_digest
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.space import Space
from warptune.records import MOST_PARTS, Calibration, Trial

_LEAST_TRIALS = 3
# The priors, in trials. A task's own is weak: it only finds the point at which to linearise.
_RIDGE, _OWN_RIDGE = 0.05, 0.005
# One long search must not outvote many short ones.
_MOST_VOTES = 16
# In log time: the Cauchy loss's scale, and how far behind the best a trial has half its vote.
_OUTLIER, _BEHIND = 0.05, 0.5
_STEPS = 40
_LARGEST_LOG_WEIGHT = 4.0
_MOST_PROBLEMS = 256
_DIGITS = 5

_Array = NDArray[np.float64]


class Evidence(NamedTuple):
    """A winner's `Calibration` as JSON. They sort by age."""

    measured_at: datetime
    sizes: tuple[int, ...]
    text: str


def summarise(space: Space, trials: Iterable[Trial]) -> Calibration | None:
    """None if too few trials have a time and an estimate."""
    kernel = space.kernel
    if not has_estimate(kernel):
        return None
    timed = [(trial.config, trial.time_us) for trial in trials if trial.time_us and not space.rejects(trial.config)]
    found = [(estimated_parts(kernel, space.problem, space.upgraded(c), space.device), us) for c, us in timed]
    return normal_equations(model_digest(kernel), [(parts, us) for parts, us in found if parts])


def normal_equations(model: str, trials: Sequence[tuple[Mapping[str, float], float]]) -> Calibration | None:
    """Of one problem's estimates and times: Gauss-Newton with reweighting, linearised at that problem's own fit."""
    names = sorted({name for parts, _ in trials for name, seconds in parts.items() if seconds})
    if len(trials) < _LEAST_TRIALS or len(names) > MOST_PARTS:
        return None
    seconds = np.array([[parts.get(name, 0.0) for name in names] for parts, _ in trials])
    times = np.log([time for _, time in trials])
    nearness = 1 / (1 + ((times - np.quantile(times, 0.1)).clip(0) / _BEHIND) ** 2)
    nearness *= min(1, _MOST_VOTES / nearness.sum())
    logs = np.zeros(len(names))
    for _ in range(_STEPS):
        weighted = seconds * np.exp(logs)
        shares, errors = weighted / weighted.sum(1, keepdims=True), times - np.log(weighted.sum(1))
        deviations = np.abs(errors - np.median(errors))
        # While the fit is poor most trials are far off, and that does not make them outliers.
        votes = nearness / (1 + (deviations / max(_OUTLIER, 2 * np.median(deviations))) ** 2)
        shares -= np.average(shares, 0, votes)
        gram = shares.T * votes @ shares
        moments = gram @ logs + shares.T * votes @ errors
        logs += (_solved(gram, moments, _OWN_RIDGE) - logs).clip(-1, 1) / 2
    triangle, moments = gram[np.triu_indices(len(names))].round(_DIGITS), moments.round(_DIGITS)
    return Calibration(model=model, parts=names, gram=triangle.tolist(), moments=moments.tolist())


@lru_cache(maxsize=256)
def calibrated(kernel: Kernel, *stores: frozenset[Evidence]) -> Weights:
    """The weights for one family on one device."""
    return fitted_weights(model_digest(kernel), chain(*stores)) if any(stores) else {}


def fitted_weights(model: str, evidence: Iterable[Evidence]) -> Weights:
    """From the newest result of each problem, so that one which several stores hold counts once."""
    newest: dict[tuple[int, ...], Calibration] = {}
    for _, sizes, text in sorted(evidence, reverse=True):
        if sizes not in newest and _is_usable(found := Calibration.model_validate_json(text), model):
            newest[sizes] = found
            if len(newest) == _MOST_PROBLEMS:
                break
    places: dict[str, int] = {}
    for found in newest.values():
        for name in found.parts:
            places.setdefault(name, len(places))
    if not 0 < len(places) <= 4 * MOST_PARTS:
        return {}
    gram, moments = np.zeros((len(places), len(places))), np.zeros(len(places))
    for found in newest.values():
        own = np.array([places[name] for name in found.parts])
        rows, columns = (own[axis] for axis in np.triu_indices(len(own)))
        gram[rows, columns] += found.gram
        gram[columns, rows] = gram[rows, columns]
        moments[own] += found.moments
    # Rounded, so that machines whose linear algebra differs in the last bit choose alike.
    return dict(zip(places, np.exp(_solved(gram, moments, _RIDGE)).round(_DIGITS).tolist(), strict=True))


def _is_usable(found: Calibration, model: str) -> bool:
    """Anyone with a token may publish one."""
    count = len(set(found.parts))
    is_whole = 0 < count == len(found.parts) == len(found.moments) and len(found.gram) == count * (count + 1) // 2
    return found.model == model and is_whole


def _solved(gram: _Array, moments: _Array, ridge: float) -> _Array:
    values, vectors = np.linalg.eigh(gram)
    logs: _Array = vectors @ (vectors.T @ moments / (values.clip(0) + ridge))
    return logs.clip(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT)
