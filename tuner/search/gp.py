"""Gaussian process regression: a Matérn 3/2 kernel with a lengthscale for each feature, and a mean function.

The mean function's coefficients are integrated out. With a quadratic basis, a trial in one corner of a space says
something of the others.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular
from scipy.optimize import minimize

from warptune.tuner.search.encoding import Floats

DEFAULT_LOG_LENGTHSCALE = 0.25
_LENGTHSCALE_PRIOR_STD = 1.5  # of the logarithm of an inverse squared lengthscale
_FIT_STEPS = 12


class Inputs(NamedTuple):
    """A row for each config. The kernel reads `features`. The mean is `basis` times standard normal coefficients."""

    features: Floats
    basis: Floats

    def first(self, count: int) -> "Inputs":
        return Inputs(self.features[:count], self.basis[:count])


class GaussianProcess:
    """The arguments are the priors' centres. With `split`, the kernel is a product over the features on each side."""

    def __init__(self, log_lengthscales: Floats, amplitude: float, noise: float, split: int | None = None) -> None:
        # Theta is the logarithms of the inverse squared lengthscales, the signal variance and the noise variance.
        self._prior_mean = np.append(-2 * log_lengthscales, 2 * np.log([amplitude, noise]))
        self._prior_std = np.append(np.full(len(log_lengthscales), _LENGTHSCALE_PRIOR_STD), [1.0, 1.0])
        self._theta = self._prior_mean.copy()
        self._groups = [slice(None)] if split is None else [slice(split), slice(split, None)]

    @property
    def log_lengthscales(self) -> Floats:
        log_lengthscales: Floats = self._theta[:-2] / -2
        return log_lengthscales

    @property
    def variance(self) -> float:
        return float(np.exp(self._theta[-2]))

    def fit(self, seen: Inputs, values: Floats) -> None:
        bounds = [(mean - 8, mean + 6) for mean in self._prior_mean]
        data, options = (seen.first(len(values)), values), {"maxiter": _FIT_STEPS}
        self._theta = minimize(self._loss, self._theta, data, "L-BFGS-B", True, bounds=bounds, options=options).x

    def log_marginal_likelihood(self, seen: Inputs, values: Floats) -> float:
        """With the hyperparameters' log prior, and up to a constant that depends on the number of values alone."""
        return -self._loss(self._theta, seen.first(len(values)), values)[0] if len(values) else 0.0

    def weights(self, seen: Inputs, values: Floats) -> Floats:
        """The posterior mean at a config is the sum of these, each times that config's covariance with its row."""
        weights: Floats = cho_solve((self._cholesky(seen), True), values, check_finite=False)
        return weights

    def predict(self, visited: Inputs, values: Floats, at: Inputs) -> tuple[Floats, Floats]:
        """The posterior mean and standard deviation. Rows of `visited` beyond `values` only reduce the variance."""
        factor = self._cholesky(visited)
        inverse = solve_triangular(factor, np.eye(len(factor)), lower=True, check_finite=False)
        whitened, count = inverse @ self._covariance(visited, at), len(values)
        variance = self.variance + (at.basis**2).sum(axis=1) - np.einsum("ij,ij->j", whitened, whitened)
        return (inverse[:count, :count] @ values) @ whitened[:count], np.sqrt(np.maximum(variance, 1e-12))

    def correlation(self, left: Floats, right: Floats, group: int) -> Floats:
        """Between rows that hold one group's features."""
        return _matern(_squared_distances(left, right, self._theta[:-2][self._groups[group]]))[0]

    def _covariance(self, left: Inputs, right: Inputs) -> Floats:
        factors = (self.correlation(left.features[:, g], right.features[:, g], n) for n, g in enumerate(self._groups))
        covariance: Floats = math.prod(factors, start=self.variance) + left.basis @ right.basis.T
        return covariance

    def _cholesky(self, seen: Inputs) -> Floats:
        noise = np.exp(self._theta[-1]) * np.eye(len(seen.features))
        factor: Floats = cholesky(self._covariance(seen, seen) + noise, lower=True, check_finite=False)
        return factor

    def _loss(self, theta: Floats, seen: Inputs, values: Floats) -> tuple[float, Floats]:
        """The negative log posterior, and its gradient."""
        x, (variance, noise) = seen.features, np.exp(theta[-2:])
        factors = [_matern(_squared_distances(x[:, group], x[:, group], theta[:-2][group])) for group in self._groups]
        kernel = variance * np.prod([correlation for correlation, _ in factors], axis=0)
        factor = cholesky(kernel + seen.basis @ seen.basis.T + noise * np.eye(len(x)), lower=True, check_finite=False)
        inverse = lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        weights = inverse @ values
        by_covariance = (inverse - np.outer(weights, weights)) / 2
        by_lengthscale = []
        for group, (_, log_slope) in zip(self._groups, factors, strict=True):
            # The sum over all pairs of `along` times their squared gap, without an array of all gaps.
            along, part = by_covariance * kernel * log_slope, x[:, group]
            by_lengthscale.append(2 * (along.sum(axis=0) @ part**2 - (part * (along @ part)).sum(axis=0)))
        gradient = np.hstack([*by_lengthscale, (by_covariance * kernel).sum(), np.trace(by_covariance) * noise])
        gradient[:-2] *= np.exp(theta[:-2])
        z = (theta - self._prior_mean) / self._prior_std
        loss = values @ weights / 2 + np.log(np.diag(factor)).sum() + z @ z / 2
        return float(loss), gradient + z / self._prior_std


def _squared_distances(left: Floats, right: Floats, log_inverse_squares: Floats) -> Floats:
    scale = np.exp(log_inverse_squares / 2)
    left, right = left * scale, right * scale
    distances: Floats = np.maximum((left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T, 0)
    return distances


def _matern(squared_distance: Floats) -> tuple[Floats, Floats]:
    """The Matérn 3/2 correlation, and its logarithm's derivative by the squared distance."""
    distance = np.sqrt(3 * squared_distance)
    return (1 + distance) * np.exp(-distance), -1.5 / (1 + distance)


def parabolas(features: Floats) -> Floats:
    """Highest in the middle of a feature's range, and zero at its ends."""
    return _normalised(4 * features * (1 - features))


def quadratic_basis(features: Floats) -> Floats:
    """Linear, square and pairwise interaction terms. The interactions are many, so their prior is narrower."""
    centred, (left, right) = 2 * features - 1, np.triu_indices(features.shape[1], 1)
    return np.hstack([_normalised(centred), parabolas(features), _normalised(centred[:, left] * centred[:, right]) / 2])


def _normalised(columns: Floats) -> Floats:
    """So that the prior variance of a space with many features is no more than that of one with few."""
    scaled: Floats = columns / np.sqrt(max(1, columns.shape[1]))
    return scaled
