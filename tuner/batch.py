"""Several proposals from one ranking. With many builds under way, ranking for each would leave cores idle."""

from collections.abc import Iterator

import numpy as np

from warptune.tuner.lattice import Floats, Point, Points

_UNDER_WAY_FOR_EACH_EXTRA = 6


class Batch:
    """`points` come the most promising first. `known` had been proposed when they were ranked."""

    def __init__(self, points: Points, gains: Floats, known: set[Point], under_way: int) -> None:
        self._points, self._gains, self._known = points, gains, known
        self._offers_left = 1 + under_way // _UNDER_WAY_FOR_EACH_EXTRA

    @property
    def is_spent(self) -> bool:
        return self._offers_left == 0

    def offer(self, known: set[Point]) -> Iterator[tuple[Point, float]]:
        """Without the next neighbours of what was proposed since: a new ranking would count them as explored."""
        self._offers_left -= 1
        apart = np.ones(len(self._points), dtype=bool)
        for point in known - self._known:
            apart &= (self._points != point).sum(axis=1) > 1
        return ((tuple(self._points[at].tolist()), float(self._gains[at])) for at in np.flatnonzero(apart))
