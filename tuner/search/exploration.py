"""Other regions worth a look. Earlier winners lie close together, and this problem's best may lie far from them.

A regime is one combination of the two features that mattered most before. Its champion has the other parameters as
history likes them there, so one trial of it says more about the regime than many random ones would.
"""

from collections.abc import Callable, Iterator

import numpy as np

from warptune.tuner.search.acquisition import Described, expected_excess
from warptune.tuner.search.encoding import Floats, Lattice, Point, Points
from warptune.tuner.search.gp import Inputs, Surrogate
from warptune.tuner.search.transfer import Lessons, log_speed

_SAMPLE, _SHUFFLED, _VARIANTS = 2500, 200, 200
_NEAR_CHAMPION = 0.3  # in log speed
_LOG_RELEVANCE, _SPREAD, _NOISE = 0.7, 0.5, 0.07


class Regimes:
    """`chance_to_pass` is by history alone."""

    def __init__(
        self,
        lattice: Lattice,
        lessons: Lessons,
        chance_to_pass: Callable[[Points, Floats], Floats],
        chance: np.random.Generator,
    ) -> None:
        self._lattice, self._lessons, self._chance_to_pass, self._chance = lattice, lessons, chance_to_pass, chance
        points = np.vstack([lessons.leaders, lattice.random(_SAMPLE, chance)])
        features = lattice.features(points)
        self._columns = np.argsort(-lessons.importances(features[-_SHUFFLED:]))[:2]
        merits = self._merits(points)
        order = np.argsort(-merits)
        self._regimes, firsts = np.unique(features[order][:, self._columns], axis=0, return_index=True)
        self._champions, self._merit = points[order[firsts]], merits[order[firsts]]
        self._model = Surrogate(np.full(len(self._columns), _LOG_RELEVANCE), _SPREAD, _NOISE)

    def unexplored(self, visited: Described, speeds: Floats) -> Iterator[Point]:
        """Champions, the most promising regime's first. `speeds` are of the first rows of `visited`, falling."""
        inside = (visited.features[:, None, self._columns] == self._regimes).all(axis=2)
        # A config that history expects to be slow for other reasons says nothing of its regime.
        inside &= (visited.curves @ self._lessons.trust)[:, None] > self._merit - _NEAR_CHAMPION
        timed, explored = inside[: len(speeds)].any(axis=0), inside.any(axis=0)
        values = log_speed(speeds[inside[:, timed].argmax(axis=0)])
        known = np.vstack([self._regimes[timed], self._regimes[explored & ~timed]])
        gains = expected_excess(*self._model.predict(_inputs(known), values, _inputs(self._regimes)))
        for regime in np.argsort(-gains):
            if not explored[regime]:
                yield from self._refined(regime)

    def _refined(self, regime: int) -> Iterator[Point]:
        """The champion and its variants within the regime, by merit, since some may be illegal."""
        champion = self._champions[regime : regime + 1]
        points = np.vstack([champion, self._lattice.mutations(champion.repeat(_VARIANTS, axis=0), 2, self._chance)])
        points = points[(self._lattice.features(points)[:, self._columns] == self._regimes[regime]).all(axis=1)]
        merits = self._merits(points)
        order = np.argsort(-merits)
        return map(tuple, points[order[merits[order] > self._merit[regime] - _NEAR_CHAMPION]].tolist())

    def _merits(self, points: Points) -> Floats:
        features = self._lattice.features(points)
        usual = self._lessons.curves(points, features) @ self._lessons.trust
        merits: Floats = usual + np.log(self._chance_to_pass(points, features) + 1e-9)
        return merits


def _inputs(regimes: Floats) -> Inputs:
    return Inputs(regimes, np.full((len(regimes), 1), _SPREAD))
