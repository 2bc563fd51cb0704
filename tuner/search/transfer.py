"""Transfer learning: one multi-task Gaussian process over earlier problems predicts any config's speed in each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warptune.kernels.core.problems import doublings
from warptune.records import Problem
from warptune.tuner.search.encoding import Encoding, Floats, Point, Points
from warptune.tuner.search.gp import DEFAULT_LOG_LENGTHSCALE, GaussianProcess, Inputs, quadratic_basis

# Added to a speed before its logarithm is taken, so that the differences among very slow configs count for little.
SPEED_FLOOR = 0.05
LOG_SPEED_AMPLITUDE, LOG_SPEED_NOISE = 0.75, 0.08

_MOST_SOURCES = 6
_FASTEST_MODELLED, _OTHERS_MODELLED = 16, 48
_BEST_POINTS = 32


class SourceProblem(NamedTuple):
    """An earlier problem. A time of None is a failure."""

    problem: Problem
    times: dict[Point, float | None]


def log_speed(speeds: Floats) -> Floats:
    """Of speeds relative to the best. It is 0 for the best."""
    return np.log((speeds + SPEED_FLOOR) / (1 + SPEED_FLOOR))


class TransferModel:
    """`sources` come the most relevant first, and each has a config that passed."""

    def __init__(self, encoding: Encoding, sources: Sequence[SourceProblem], rng: np.random.Generator) -> None:
        sources = sources[:_MOST_SOURCES]
        self._measured = [_log_speeds(source) for source in sources]
        self.source_weights = 1 / np.sqrt(np.arange(1, len(sources) + 1))
        self.source_weights /= self.source_weights.sum()
        self.best_points = np.array([point for ranked in self._measured for point in list(ranked)[:_BEST_POINTS]])

        chosen = [_subsample(list(log_speeds), rng) for log_speeds in self._measured]
        owners = np.repeat(np.arange(len(sources)), [len(points) for points in chosen])
        values = np.array([self._measured[n][point] for n, points in enumerate(chosen) for point in points])
        self._features = encoding.features(np.array([point for points in chosen for point in points]))
        width, problems, one_hot = self._features.shape[1], _problem_features(sources), np.eye(len(sources))[owners]
        quadratic = quadratic_basis(self._features)
        basis = LOG_SPEED_AMPLITUDE * np.hstack([2 * one_hot, quadratic])
        seen = Inputs(np.hstack([self._features, problems[owners]]), basis)
        prior = np.full(seen.features.shape[1], DEFAULT_LOG_LENGTHSCALE)
        self._gp = GaussianProcess(prior, LOG_SPEED_AMPLITUDE, LOG_SPEED_NOISE, split=width)
        self._gp.fit(seen, values - values.mean())
        weights = self._gp.weights(seen, values - values.mean())
        self._weights = self._gp.variance * self._gp.correlation(problems[owners], problems, 1) * weights[:, None]
        self._offsets = values.mean() + (2 * LOG_SPEED_AMPLITUDE) ** 2 * weights @ one_hot
        self._coefficients = LOG_SPEED_AMPLITUDE**2 * weights @ quadratic
        self.log_lengthscales = self._gp.log_lengthscales[:width]

    def source_log_speeds(self, points: Points, features: Floats) -> Floats:
        """The log speed of each point, with a column for each source: as measured, or else as predicted."""
        keys = list(map(tuple, points.tolist()))
        measured = np.array([[log_speeds.get(key, np.nan) for key in keys] for log_speeds in self._measured]).T
        return np.where(np.isnan(measured), self._predicted(features), measured)

    def importances(self, features: Floats) -> Floats:
        """Permutation importance: how much the predictions change when one feature is shuffled among these rows."""
        before, others = self._predicted(features), np.roll(features, 1, axis=0)
        changes = (self._predicted(np.where(one, others, features)) - before for one in np.eye(features.shape[1]))
        return np.array([(change**2).mean(axis=0) @ self.source_weights for change in changes])

    def _predicted(self, features: Floats) -> Floats:
        smooth = self._gp.correlation(features, self._features, 0) @ self._weights
        predicted: Floats = smooth + self._offsets + (quadratic_basis(features) @ self._coefficients)[:, None]
        return predicted


def _log_speeds(source: SourceProblem) -> dict[Point, float]:
    """The fastest first."""
    passed = sorted((time_us, point) for point, time_us in source.times.items() if time_us)
    values = log_speed(passed[0][0] / np.array([time_us for time_us, _ in passed]))
    return dict(zip((point for _, point in passed), values.tolist(), strict=True))


def _subsample(fastest_first: list[Point], rng: np.random.Generator) -> list[Point]:
    fastest, others = fastest_first[:_FASTEST_MODELLED], fastest_first[_FASTEST_MODELLED:]
    return fastest + [others[place] for place in rng.permutation(len(others))[:_OTHERS_MODELLED]]


def _problem_features(sources: Sequence[SourceProblem]) -> Floats:
    """Features of the sources themselves: each one's identity, and the integers of its problem."""
    integers = [{name: value for name, value in source.problem.items() if isinstance(value, int)} for source in sources]
    names = sorted({name for fields in integers for name in fields})
    sizes = np.array([[doublings(fields.get(name, 0)) for name in names] for fields in integers])
    return np.hstack([np.eye(len(sources)) / 4, sizes / 4])
