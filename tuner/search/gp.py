"""A Gaussian process over configs, with a relevance for each feature.

Shapes that hold across a whole space, so that a trial in one corner says something of the others.

Each function gives a column for each shape, scaled so that a wide space varies no more than a narrow one.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular
from scipy.optimize import minimize

from warptune.tuner.search.encoding import Floats

USUAL_LOG_RELEVANCE = -0.5
_RELEVANCE_DOUBT = 1.5  # the prior's deviation, in the logarithm
_FIT_STEPS = 12


class Inputs(NamedTuple):
    """A row for each config. The value varies smoothly with `features`, plus a standard normal mix of `trends`."""

    features: Floats
    trends: Floats

    def first(self, count: int) -> "Inputs":
        return Inputs(self.features[:count], self.trends[:count])


class Surrogate:
    """The arguments are prior guesses. With `split`, the features before it and after it correlate separately."""

    def __init__(self, log_relevance: Floats, amplitude: float, noise: float, split: int | None = None) -> None:
        self._guess = np.append(log_relevance, 2 * np.log([amplitude, noise]))
        self._doubt = np.append(np.full(len(log_relevance), _RELEVANCE_DOUBT), [1.0, 1.0])
        self._logs = self._guess.copy()
        self._groups = [slice(None)] if split is None else [slice(split), slice(split, None)]

    @property
    def log_relevance(self) -> Floats:
        return self._logs[:-2]

    @property
    def variance(self) -> float:
        return float(np.exp(self._logs[-2]))

    def fit(self, seen: Inputs, values: Floats) -> None:
        bounds = [(guess - 8, guess + 6) for guess in self._guess]
        options = {"maxiter": _FIT_STEPS}
        self._logs = minimize(
            self._loss, self._logs, (seen, values), "L-BFGS-B", True, bounds=bounds, options=options
        ).x

    def log_evidence(self, seen: Inputs, values: Floats) -> float:
        """How well it explains the values, up to a constant that depends on their number alone."""
        return -self._loss(self._logs, seen, values)[0] if len(values) else 0.0

    def weights(self, seen: Inputs, values: Floats) -> Floats:
        """The mean at a config is the sum of these, each times that config's covariance with its row."""
        weights: Floats = cho_solve((self._factor(seen), True), values, check_finite=False)
        return weights

    def predict(self, visited: Inputs, values: Floats, at: Inputs) -> tuple[Floats, Floats]:
        """The mean and deviation. The rows of `visited` beyond `values` have no value: they only use up doubt."""
        inverse = solve_triangular(self._factor(visited), np.eye(len(visited.features)), lower=True, check_finite=False)
        whitened, count = inverse @ self._covariance(visited, at), len(values)
        variance = self.variance + (at.trends**2).sum(axis=1) - np.einsum("ij,ij->j", whitened, whitened)
        return (inverse[:count, :count] @ values) @ whitened[:count], np.sqrt(np.maximum(variance, 1e-12))

    def correlation(self, left: Floats, right: Floats, group: int) -> Floats:
        """Between rows that hold one group's features."""
        return _matern(_squared_distances(left, right, self.log_relevance[self._groups[group]]))[0]

    def _covariance(self, left: Inputs, right: Inputs) -> Floats:
        factors = (self.correlation(left.features[:, g], right.features[:, g], n) for n, g in enumerate(self._groups))
        covariance: Floats = math.prod(factors, start=self.variance) + left.trends @ right.trends.T
        return covariance

    def _factor(self, seen: Inputs) -> Floats:
        noise = np.exp(self._logs[-1]) * np.eye(len(seen.features))
        factor: Floats = cholesky(self._covariance(seen, seen) + noise, lower=True, check_finite=False)
        return factor

    def _loss(self, logs: Floats, seen: Inputs, values: Floats) -> tuple[float, Floats]:
        """The negative log posterior, and its gradient."""
        x, (variance, noise) = seen.features, np.exp(logs[-2:])
        factors = [_matern(_squared_distances(x[:, group], x[:, group], logs[:-2][group])) for group in self._groups]
        smooth = variance * np.prod([correlation for correlation, _ in factors], axis=0)
        factor = cholesky(smooth + seen.trends @ seen.trends.T + noise * np.eye(len(x)), lower=True, check_finite=False)
        inverse = lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        weights = inverse @ values
        pull = (inverse - np.outer(weights, weights)) / 2
        by_relevance = []
        for group, (_, log_slope) in zip(self._groups, factors, strict=True):
            # The sum over all pairs of `along` times their squared gap, without an array of all gaps.
            along, part = pull * smooth * log_slope, x[:, group]
            by_relevance.append(2 * (along.sum(axis=0) @ part**2 - (part * (along @ part)).sum(axis=0)))
        gradient = np.hstack([*by_relevance, (pull * smooth).sum(), np.trace(pull) * noise])
        gradient[:-2] *= np.exp(logs[:-2])
        surprise = (logs - self._guess) / self._doubt
        loss = values @ weights / 2 + np.log(np.diag(factor)).sum() + surprise @ surprise / 2
        return float(loss), gradient + surprise / self._doubt


def _squared_distances(left: Floats, right: Floats, log_relevance: Floats) -> Floats:
    scale = np.exp(log_relevance / 2)
    left, right = left * scale, right * scale
    distances: Floats = np.maximum((left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T, 0)
    return distances


def _matern(squared_distance: Floats) -> tuple[Floats, Floats]:
    """The Matérn 3/2 correlation, and its logarithm's derivative by the squared distance."""
    reach = np.sqrt(3 * squared_distance)
    return (1 + reach) * np.exp(-reach), -1.5 / (1 + reach)


def arches(features: Floats) -> Floats:
    """Highest in the middle of a feature's range, and zero at its ends."""
    return _shared(4 * features * (1 - features))


def quadratic(features: Floats) -> Floats:
    """Slopes, arches, and a twist for each pair of features. The twists are many, and count for less."""
    centred, (left, right) = 2 * features - 1, np.triu_indices(features.shape[1], 1)
    return np.hstack([_shared(centred), arches(features), _shared(centred[:, left] * centred[:, right]) / 2])


def _shared(columns: Floats) -> Floats:
    scaled: Floats = columns / np.sqrt(max(1, columns.shape[1]))
    return scaled
