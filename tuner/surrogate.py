"""A Gaussian process over configs, with a relevance for each feature."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize

from warptune.tuner.lattice import Floats

_LOG_RELEVANCE_PRIOR = (-0.5, 1.5)  # mean and deviation
_LOG_NOISE_PRIOR = (-4.5, 1.0)
_FIT_STEPS = 20


class Surrogate:
    def __init__(self, dimensions: int) -> None:
        self._prior_mean, self._prior_deviation = np.array([*[_LOG_RELEVANCE_PRIOR] * dimensions, _LOG_NOISE_PRIOR]).T
        self._logs = self._prior_mean.copy()

    def learn_relevance(self, x: Floats, y: Floats) -> None:
        """`y` has zero mean and unit variance."""
        gaps = (x[:, None, :] - x[None, :, :]) ** 2
        bounds = [(-8.0, 5.0)] * len(self._logs)
        options = {"maxiter": _FIT_STEPS}
        self._logs = minimize(self._loss, self._logs, (gaps, y), "L-BFGS-B", True, bounds=bounds, options=options).x

    def predict(self, x: Floats, ys: Floats, pending: Floats, at: Floats) -> tuple[Floats, Floats]:
        """The mean of each column of `ys` at `at`, and the deviation that is left once `pending` has been tried too."""
        known, seen = np.vstack([x, pending]), len(x)
        factor = np.linalg.cholesky(self._covariance(known, known) + np.exp(self._logs[-1]) * np.eye(len(known)))
        whitened = solve_triangular(factor, self._covariance(known, at), lower=True, check_finite=False)
        means = whitened[:seen].T @ solve_triangular(factor[:seen, :seen], ys, lower=True, check_finite=False)
        return means, np.sqrt(np.maximum(1 - np.einsum("ij,ij->j", whitened, whitened), 1e-9))

    def _covariance(self, left: Floats, right: Floats) -> Floats:
        scale = np.exp(self._logs[:-1] / 2)
        left, right = left * scale, right * scale
        squared = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
        return _matern(np.maximum(squared, 0))[0]

    def _loss(self, logs: Floats, gaps: Floats, y: Floats) -> tuple[float, Floats]:
        """The negative log posterior, and its gradient."""
        relevance, noise = np.exp(logs[:-1]), np.exp(logs[-1])
        covariance, slope = _matern(gaps @ relevance)
        factor = cho_factor(covariance + noise * np.eye(len(y)), lower=True, check_finite=False)
        inverse = cho_solve(factor, np.eye(len(y)), check_finite=False)
        weights = inverse @ y
        pull = (inverse - np.outer(weights, weights)) / 2
        gradient = np.append(np.tensordot(pull * slope, gaps) * relevance, np.trace(pull) * noise)
        surprise = (logs - self._prior_mean) / self._prior_deviation
        loss = y @ weights / 2 + np.log(np.diag(factor[0])).sum() + surprise @ surprise / 2
        return float(loss), gradient + surprise / self._prior_deviation


def _matern(squared_distance: Floats) -> tuple[Floats, Floats]:
    """The Matérn 3/2 covariance, and its derivative by the squared distance."""
    reach = np.sqrt(3 * squared_distance)
    decay = np.exp(-reach)
    return (1 + reach) * decay, -1.5 * decay
