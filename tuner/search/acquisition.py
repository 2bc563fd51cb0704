"""Expected improvement under two Gaussian processes: one that transfers from earlier problems, and one that does not.

Speeds and improvements are fractions of the best speed so far.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from warptune.tuner.search.encoding import Floats
from warptune.tuner.search.gp import GaussianProcess, Inputs, parabolas, quadratic_basis
from warptune.tuner.search.transfer import LOG_SPEED_AMPLITUDE, LOG_SPEED_NOISE, SPEED_FLOOR, log_speed

_SPEED_AMPLITUDE, _SPEED_NOISE = 0.25, 0.025
_SOURCE_WEIGHT_STD = 0.4
# Authors choose a range so that the best value lies inside it.
_PRIOR_CURVATURE = 0.15
# The lengthscales are fitted to few trials and then taken as known, which understates the variance.
_STD_INFLATION = 1.25


class Covariates(NamedTuple):
    """Configs by their features, and by their log speed in each earlier problem."""

    features: Floats
    source_log_speeds: Floats


def expected_improvement(mean: Floats, std: Floats) -> Floats:
    """E[max(x, 0)] for a normal x."""
    z = mean / std
    improvement: Floats = mean * ndtr(z) + std * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    return improvement


class ColdStartModel:
    """Ignores earlier problems. It models speed, which unlike time keeps very slow configs from being outliers."""

    def __init__(self, log_lengthscales: Floats) -> None:
        self.gp = GaussianProcess(log_lengthscales, _SPEED_AMPLITUDE, _SPEED_NOISE)

    def inputs(self, configs: Covariates) -> Inputs:
        constant = np.full((len(configs.features), 1), 2)
        return Inputs(configs.features, _SPEED_AMPLITUDE * np.hstack([constant, quadratic_basis(configs.features)]))

    def residuals(self, visited: Covariates, speeds: Floats) -> Floats:
        return speeds - 1 - self._prior_mean(visited.features[: len(speeds)])

    def log_marginal_likelihood(self, visited: Covariates, speeds: Floats) -> float:
        return self.gp.log_marginal_likelihood(self.inputs(visited), self.residuals(visited, speeds))

    def expected_improvement(self, visited: Covariates, speeds: Floats, at: Covariates) -> Floats:
        mean, std = self.gp.predict(self.inputs(visited), self.residuals(visited, speeds), self.inputs(at))
        return expected_improvement(mean + self._prior_mean(at.features), _STD_INFLATION * std)

    def _prior_mean(self, features: Floats) -> Floats:
        prior_mean: Floats = _PRIOR_CURVATURE * parabolas(features).sum(axis=1)
        return prior_mean


class WarmStartModel:
    """The log speed is a weighted sum of the earlier problems', plus a smooth residual. Slowdowns multiply."""

    def __init__(self, log_lengthscales: Floats, source_weights: Floats) -> None:
        self.gp = GaussianProcess(log_lengthscales, LOG_SPEED_AMPLITUDE / 2, LOG_SPEED_NOISE)
        self._source_weights = source_weights

    def inputs(self, configs: Covariates) -> Inputs:
        prior_mean = (configs.source_log_speeds @ self._source_weights)[:, None]
        by_source = _SOURCE_WEIGHT_STD * np.hstack([prior_mean, configs.source_log_speeds - prior_mean])
        return Inputs(configs.features, np.hstack([np.full_like(prior_mean, 2 * LOG_SPEED_AMPLITUDE), by_source]))

    def residuals(self, visited: Covariates, speeds: Floats) -> Floats:
        return log_speed(speeds) - visited.source_log_speeds[: len(speeds)] @ self._source_weights

    def log_marginal_likelihood(self, visited: Covariates, speeds: Floats) -> float:
        of_logs = self.gp.log_marginal_likelihood(self.inputs(visited), self.residuals(visited, speeds))
        return of_logs - float(np.log(speeds + SPEED_FLOOR).sum())  # the Jacobian, for a density of speeds

    def expected_improvement(self, visited: Covariates, speeds: Floats, at: Covariates) -> Floats:
        mean, std = self.gp.predict(self.inputs(visited), self.residuals(visited, speeds), self.inputs(at))
        mean = mean + at.source_log_speeds @ self._source_weights
        improvement: Floats = np.exp(mean + std**2 / 2) * ndtr(mean / std + std) - ndtr(mean / std)  # log-normal
        return improvement
