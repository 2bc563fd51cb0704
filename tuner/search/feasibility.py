"""The probability that a config passes, by a linear classifier.

Most failures exceed a limit that several sizes use up together, such as shared memory, so a plane separates them.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import erfcx, ndtr

from warptune.tuner.search.encoding import Encoding, Floats, Point, Points
from warptune.tuner.search.transfer import SourceProblem

_MOST_INHERITED = 400
_PRIOR_STD, _PRIOR_MARGIN = 6.0, 2.0
_SWEEPS, _DAMPING = 12, 0.4
_PASSES_AGAIN, _PASSES_AFTER_FAILING = 0.9, 0.05


class FeasibilityModel:
    def __init__(self, encoding: Encoding, sources: Sequence[SourceProblem], rng: np.random.Generator) -> None:
        self._encoding = encoding
        self._earlier = {
            point: bool(time_us) for source in reversed(sources) for point, time_us in source.times.items()
        }
        listed = sorted(self._earlier)
        self._inherited = {listed[n]: self._earlier[listed[n]] for n in rng.permutation(len(listed))[:_MOST_INHERITED]}

    def probability(self, times: dict[Point, float | None], at: Points, features: Floats) -> Floats:
        outcomes = self._inherited | {point: bool(time_us) for point, time_us in times.items()}
        if all(outcomes.values()):
            return np.ones(len(at))
        seen = self._encoding.features(np.array(list(outcomes)))
        probabilities = _probit(seen, np.array([*outcomes.values()]), features)
        earlier = np.array([self._earlier.get(point, np.nan) for point in map(tuple, at.tolist())], dtype=float)
        probabilities[earlier == 0] *= _PASSES_AFTER_FAILING
        return np.where(earlier == 1, np.maximum(probabilities, _PASSES_AGAIN), probabilities)


def _probit(features: Floats, passed: Floats, at: Floats) -> Floats:
    """Bayesian probit regression by expectation propagation.

    A limit separates the trials perfectly. Laplace's approximation then loses the plane, and this does not.
    """
    seen, asked = (np.column_stack([np.ones(len(rows)), rows - 0.5]) for rows in (features, at))
    seen *= np.where(passed, 1, -1)[:, None]
    prior = np.eye(seen.shape[1]) / _PRIOR_STD**2
    precisions, shifts = np.zeros((2, len(seen)))  # the natural parameters of each trial's Gaussian site
    for _ in range(_SWEEPS):
        covariance = np.linalg.inv(prior + (seen.T * precisions) @ seen)
        weights = covariance @ (_PRIOR_MARGIN * prior[0] + seen.T @ shifts)
        updated = _site_updates(seen @ weights, ((seen @ covariance) * seen).sum(axis=1), precisions, shifts)
        precisions, shifts = (1 - _DAMPING) * np.array(updated) + _DAMPING * np.array([precisions, shifts])
    predicted: Floats = ndtr(asked @ weights / np.sqrt(1 + ((asked @ covariance) * asked).sum(axis=1)))
    return predicted


def _site_updates(margins: Floats, variances: Floats, precisions: Floats, shifts: Floats) -> tuple[Floats, Floats]:
    """Moment matching: for each trial, the site that moves its margin's cavity distribution as its outcome does."""
    variance = 1 / np.maximum(1 / variances - precisions, 1e-9)
    mean, scale = variance * (margins / variances - shifts), np.sqrt(1 + variance)
    z = mean / scale
    hazard = np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))
    new_mean = mean + variance * hazard / scale
    new_variance = variance - (variance / scale) ** 2 * hazard * (z + hazard)
    return 1 / new_variance - 1 / variance, new_mean / new_variance - mean / variance
