"""Shapes that hold across a whole space, so that a trial in one corner says something of the others.

Each function gives a column for each shape, scaled so that a wide space varies no more than a narrow one.
"""

import numpy as np

from warptune.tuner.lattice import Floats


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
