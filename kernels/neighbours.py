"""Lists many problems by their distance from another."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from warptune.kernels.problems import doublings

Numbers = NDArray[np.int64]

_ROUNDING = 1e-9
_WIDTHS = (4, 48)


class TooSlow(Exception):
    """The search would hold up an event loop."""


class Neighbours:
    """Numbered problems that have the same size fields, each with a numbered config. It never changes."""

    def __init__(self, names: tuple[str, ...], numbers: Numbers, sizes: Numbers, configs: Numbers) -> None:
        self._names, self.numbers = names, numbers.astype(np.int32)
        points = np.zeros((len(numbers), len(names) or 1))
        for column in range(len(names)):
            values, places = np.unique(sizes[:, column], return_inverse=True)
            points[:, column] = np.array([doublings(value) for value in values.tolist()])[places]
        self._tree = cKDTree(points, leafsize=32, balanced_tree=False)
        self._configs = configs.astype(np.int32)
        self.configs: list[int] = np.unique(configs).tolist()

    def outward(
        self, sizes: Mapping[str, int], wanted: Callable[[int], bool], hurry: bool
    ) -> Iterator[tuple[float, int]]:
        """Each problem's number, the nearest first, with a distance that is never more than the true one.

        Those whose config is not `wanted` may be left out, and some come twice.
        """
        point = [doublings(sizes.get(name, 0)) for name in self._names] or [0.0]
        for width in _WIDTHS:
            yield from self._numbered(*self._tree.query(point, width))
            if width >= len(self.numbers):
                return
        if hurry:
            raise TooSlow
        # Few configs are legal here, as at a size that breaks their alignment. Each is asked about once.
        places = np.flatnonzero(np.isin(self._configs, list(filter(wanted, self.configs))))
        distances = np.linalg.norm(self._tree.data[places] - point, axis=1)
        order = np.argsort(distances)
        yield from self._numbered(distances[order], places[order])

    def _numbered(self, distances: NDArray[np.float64], places: Numbers) -> Iterator[tuple[float, int]]:
        # The tree pads a short list.
        for at in range(min(len(places), len(self.numbers))):
            yield distances.item(at) - _ROUNDING, self.numbers.item(places.item(at))
