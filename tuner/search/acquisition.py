"""Two rival accounts of a problem's speeds. Speeds are relative to the best so far, and so are the gains."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from warptune.tuner.search.encoding import Floats
from warptune.tuner.search.gp import Inputs, Surrogate, arches, quadratic
from warptune.tuner.search.transfer import LOG_SPEED_NOISE, LOG_SPEED_SPREAD, SPEED_FLOOR, log_speed

_SPEED_SPREAD, _SPEED_NOISE = 0.25, 0.025
_MIX_DOUBT = 0.4  # of each donor's share
# Authors choose a range so that the best value lies inside it.
_USUAL_ARCH = 0.15
# The relevances are fitted to few trials and then taken as known, which understates the doubt.
_DOUBT_ALLOWANCE = 1.25


class Described(NamedTuple):
    """Configs by their features, and by their log speed in each earlier problem."""

    features: Floats
    curves: Floats


def expected_excess(mean: Floats, deviation: Floats) -> Floats:
    """Of a normal value over zero."""
    z = mean / deviation
    excess: Floats = mean * ndtr(z) + deviation * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    return excess


class OnItsOwn:
    """The problem is like no earlier one. Speed, unlike time, squeezes the hopeless configs together."""

    def __init__(self, log_relevance: Floats) -> None:
        self._model = Surrogate(log_relevance, _SPEED_SPREAD, _SPEED_NOISE)

    def fit(self, visited: Described, speeds: Floats) -> None:
        self._model.fit(self._inputs(visited).first(len(speeds)), self._unexplained(visited, speeds))

    def log_evidence(self, visited: Described, speeds: Floats) -> float:
        return self._model.log_evidence(self._inputs(visited).first(len(speeds)), self._unexplained(visited, speeds))

    def expected_gain(self, visited: Described, speeds: Floats, at: Described) -> Floats:
        mean, deviation = self._model.predict(
            self._inputs(visited), self._unexplained(visited, speeds), self._inputs(at)
        )
        return expected_excess(mean + self._usual(at.features), _DOUBT_ALLOWANCE * deviation)

    def _unexplained(self, visited: Described, speeds: Floats) -> Floats:
        return speeds - 1 - self._usual(visited.features[: len(speeds)])

    def _usual(self, features: Floats) -> Floats:
        usual: Floats = _USUAL_ARCH * arches(features).sum(axis=1)
        return usual

    def _inputs(self, configs: Described) -> Inputs:
        level = np.full((len(configs.features), 1), 2)
        return Inputs(configs.features, _SPEED_SPREAD * np.hstack([level, quadratic(configs.features)]))


class LikeHistory:
    """The log speed is some mix of the earlier problems', plus a smooth difference. Causes of slowness multiply."""

    def __init__(self, log_relevance: Floats, trust: Floats) -> None:
        self._model, self._trust = Surrogate(log_relevance, LOG_SPEED_SPREAD / 2, LOG_SPEED_NOISE), trust

    def fit(self, visited: Described, speeds: Floats) -> None:
        self._model.fit(self._inputs(visited).first(len(speeds)), self._unexplained(visited, speeds))

    def log_evidence(self, visited: Described, speeds: Floats) -> float:
        of_logs = self._model.log_evidence(self._inputs(visited).first(len(speeds)), self._unexplained(visited, speeds))
        return of_logs - float(np.log(speeds + SPEED_FLOOR).sum())  # a density of speeds, as its rival's is

    def expected_gain(self, visited: Described, speeds: Floats, at: Described) -> Floats:
        mean, deviation = self._model.predict(
            self._inputs(visited), self._unexplained(visited, speeds), self._inputs(at)
        )
        mean = mean + at.curves @ self._trust
        gain: Floats = np.exp(mean + deviation**2 / 2) * ndtr(mean / deviation + deviation) - ndtr(mean / deviation)
        return gain

    def _unexplained(self, visited: Described, speeds: Floats) -> Floats:
        return log_speed(speeds) - visited.curves[: len(speeds)] @ self._trust

    def _inputs(self, configs: Described) -> Inputs:
        usual = (configs.curves @ self._trust)[:, None]
        level = np.full_like(usual, 2 * LOG_SPEED_SPREAD)
        return Inputs(configs.features, np.hstack([level, _MIX_DOUBT * usual, _MIX_DOUBT * (configs.curves - usual)]))
