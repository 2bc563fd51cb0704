"""Forced exploration. Earlier winners lie close together, and this problem's best may lie far from them.

A region is one combination of the two most important features. Its representative is the config that history rates
best there, so one trial of it says more about the region than many random ones would.
"""

from collections.abc import Callable, Iterator

import numpy as np

from warptune.tuner.search.acquisition import Covariates, expected_improvement
from warptune.tuner.search.encoding import Encoding, Floats, Point, Points
from warptune.tuner.search.gp import GaussianProcess, Inputs
from warptune.tuner.search.transfer import TransferModel, log_speed

_SAMPLE, _SHUFFLED, _VARIANTS = 2500, 200, 200
_NEAR_BEST = 0.3  # in log speed
_LOG_LENGTHSCALE, _AMPLITUDE, _NOISE = -0.35, 0.5, 0.07


class RegionExplorer:
    """`feasibility` gives each point's probability of passing, by history alone."""

    def __init__(
        self,
        encoding: Encoding,
        transfer: TransferModel,
        feasibility: Callable[[Points, Floats], Floats],
        rng: np.random.Generator,
    ) -> None:
        self._encoding, self._transfer, self._feasibility, self._rng = encoding, transfer, feasibility, rng
        points = np.vstack([transfer.best_points, encoding.random(_SAMPLE, rng)])
        features = encoding.features(points)
        self._columns = np.argsort(-transfer.importances(features[-_SHUFFLED:]))[:2]
        scores = self._scores(points)
        order = np.argsort(-scores)
        self._regions, firsts = np.unique(features[order][:, self._columns], axis=0, return_index=True)
        self._representatives, self._best_score = points[order[firsts]], scores[order[firsts]]
        self._gp = GaussianProcess(np.full(len(self._columns), _LOG_LENGTHSCALE), _AMPLITUDE, _NOISE)

    def unexplored(self, visited: Covariates, speeds: Floats) -> Iterator[Point]:
        """Representatives, by expected improvement. `speeds` are of the first rows of `visited`, descending."""
        inside = (visited.features[:, None, self._columns] == self._regions).all(axis=2)
        # A config that history expects to be slow for other reasons says nothing of its region.
        inside &= (visited.source_log_speeds @ self._transfer.source_weights)[:, None] > self._best_score - _NEAR_BEST
        timed, explored = inside[: len(speeds)].any(axis=0), inside.any(axis=0)
        values = log_speed(speeds[inside[:, timed].argmax(axis=0)])
        known = np.vstack([self._regions[timed], self._regions[explored & ~timed]])
        improvements = expected_improvement(*self._gp.predict(_inputs(known), values, _inputs(self._regions)))
        for region in np.argsort(-improvements):
            if not explored[region]:
                yield from self._refined(region)

    def _refined(self, region: int) -> Iterator[Point]:
        """The representative and its variants within the region, by score, since some may be illegal."""
        representative = self._representatives[region : region + 1]
        variants = self._encoding.mutations(representative.repeat(_VARIANTS, axis=0), 2, self._rng)
        points = np.vstack([representative, variants])
        points = points[(self._encoding.features(points)[:, self._columns] == self._regions[region]).all(axis=1)]
        scores = self._scores(points)
        order = np.argsort(-scores)
        return map(tuple, points[order[scores[order] > self._best_score[region] - _NEAR_BEST]].tolist())

    def _scores(self, points: Points) -> Floats:
        features = self._encoding.features(points)
        log_speeds = self._transfer.source_log_speeds(points, features) @ self._transfer.source_weights
        scores: Floats = log_speeds + np.log(self._feasibility(points, features) + 1e-9)
        return scores


def _inputs(regions: Floats) -> Inputs:
    return Inputs(regions, np.full((len(regions), 1), _AMPLITUDE))
