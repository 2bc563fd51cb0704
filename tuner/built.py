"""Which configs are probably in the compile cache, and so cost a timing and no build."""

import statistics
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from warptune.tuner.lattice import Point, Points

_CACHED_SHARE = 0.2  # of the median build's time


class Built:
    """`earlier` were tried on this device. A parameter whose change took no time to build is a run-time argument."""

    def __init__(self, earlier: Iterable[Point]) -> None:
        self._earlier = set(earlier)
        self._seconds: dict[Point, float] = {}
        self._free: set[int] = set()
        self._binaries = set(self._earlier)

    def add(self, point: Point, compile_s: float | None) -> None:
        if compile_s is None:
            return
        cached = self._seconds and compile_s < _CACHED_SHARE * statistics.median(self._seconds.values())
        if cached and self._binary(point) not in self._binaries:
            changes = np.array(list(self._seconds)) != point
            if len(columns := set(changes[changes.sum(axis=1) == 1].argmax(axis=1).tolist())) == 1:
                self._free |= columns
                self._binaries = set(map(self._binary, [*self._earlier, *self._seconds]))
        self._seconds[point] = compile_s
        self._binaries.add(self._binary(point))

    def among(self, points: Points) -> NDArray[np.bool_]:
        points = points.copy()
        points[:, list(self._free)] = 0
        return np.array([point in self._binaries for point in map(tuple, points.tolist())])

    def _binary(self, point: Point) -> Point:
        return tuple(0 if column in self._free else index for column, index in enumerate(point))
