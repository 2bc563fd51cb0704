"""What earlier problems say of any config: a curve of speeds for each, filled in by one model of them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warptune.kernels.core.problems import doublings
from warptune.records import Problem
from warptune.tuner.search.encoding import Floats, Lattice, Point, Points
from warptune.tuner.search.gp import USUAL_LOG_RELEVANCE, Inputs, Surrogate, quadratic

# Added to a speed before its logarithm is taken, so that the differences among hopeless configs count for little.
SPEED_FLOOR = 0.05
LOG_SPEED_SPREAD, LOG_SPEED_NOISE = 0.75, 0.08

_MOST_DONORS = 6
_FASTEST_MODELLED, _OTHERS_MODELLED = 16, 48
_LEADERS = 32


class Donor(NamedTuple):
    """An earlier problem. A time of None is a failure."""

    problem: Problem
    times: dict[Point, float | None]


def log_speed(speeds: Floats) -> Floats:
    """Of speeds relative to the best. It is 0 for the best."""
    return np.log((speeds + SPEED_FLOOR) / (1 + SPEED_FLOOR))


class Lessons:
    """`donors` come the most relevant first, and each has a config that passed."""

    def __init__(self, lattice: Lattice, donors: Sequence[Donor], chance: np.random.Generator) -> None:
        donors = donors[:_MOST_DONORS]
        self._measured = [_log_speeds(donor) for donor in donors]
        self.trust = 1 / np.sqrt(np.arange(1, len(donors) + 1))
        self.trust /= self.trust.sum()
        self.leaders = np.array([point for curve in self._measured for point in list(curve)[:_LEADERS]])

        chosen = [_modelled(list(curve), chance) for curve in self._measured]
        owners = np.repeat(np.arange(len(donors)), [len(points) for points in chosen])
        values = np.array([self._measured[n][point] for n, points in enumerate(chosen) for point in points])
        self._features = lattice.features(np.array([point for points in chosen for point in points]))
        width, kinship, membership = self._features.shape[1], _kinship(donors), np.eye(len(donors))[owners]
        shapes = quadratic(self._features)
        trends = LOG_SPEED_SPREAD * np.hstack([2 * membership, shapes])
        seen = Inputs(np.hstack([self._features, kinship[owners]]), trends)
        guess = np.full(seen.features.shape[1], USUAL_LOG_RELEVANCE)
        self._model = Surrogate(guess, LOG_SPEED_SPREAD, LOG_SPEED_NOISE, split=width)
        self._model.fit(seen, values - values.mean())
        weights = self._model.weights(seen, values - values.mean())
        self._weights = self._model.variance * self._model.correlation(kinship[owners], kinship, 1) * weights[:, None]
        self._levels = values.mean() + (2 * LOG_SPEED_SPREAD) ** 2 * weights @ membership
        self._shape = LOG_SPEED_SPREAD**2 * weights @ shapes
        self.log_relevance = self._model.log_relevance[:width]

    def curves(self, points: Points, features: Floats) -> Floats:
        """The log speed of each point, with a column for each donor: as measured, or else as predicted."""
        keys = list(map(tuple, points.tolist()))
        measured = np.array([[curve.get(key, np.nan) for key in keys] for curve in self._measured]).T
        return np.where(np.isnan(measured), self._predicted(features), measured)

    def importances(self, features: Floats) -> Floats:
        """How much the curves change when one feature alone is shuffled among these rows."""
        before, others = self._predicted(features), np.roll(features, 1, axis=0)
        changes = (self._predicted(np.where(one, others, features)) - before for one in np.eye(features.shape[1]))
        return np.array([(change**2).mean(axis=0) @ self.trust for change in changes])

    def _predicted(self, features: Floats) -> Floats:
        smooth = self._model.correlation(features, self._features, 0) @ self._weights
        predicted: Floats = smooth + self._levels + (quadratic(features) @ self._shape)[:, None]
        return predicted


def _log_speeds(donor: Donor) -> dict[Point, float]:
    """The fastest first."""
    passed = sorted((time_us, point) for point, time_us in donor.times.items() if time_us)
    values = log_speed(passed[0][0] / np.array([time_us for time_us, _ in passed]))
    return dict(zip((point for _, point in passed), values.tolist(), strict=True))


def _modelled(fastest_first: list[Point], chance: np.random.Generator) -> list[Point]:
    fastest, others = fastest_first[:_FASTEST_MODELLED], fastest_first[_FASTEST_MODELLED:]
    return fastest + [others[place] for place in chance.permutation(len(others))[:_OTHERS_MODELLED]]


def _kinship(donors: Sequence[Donor]) -> Floats:
    """Features of the donors themselves: each one's identity, and the integers of its problem."""
    integers = [{name: value for name, value in donor.problem.items() if isinstance(value, int)} for donor in donors]
    names = sorted({name for fields in integers for name in fields})
    sizes = np.array([[doublings(fields.get(name, 0)) for name in names] for fields in integers])
    return np.hstack([np.eye(len(donors)) / 4, sizes / 4])
