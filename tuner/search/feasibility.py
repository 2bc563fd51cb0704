"""A config's chance to pass. Most failures lie past a limit that several sizes use up together: behind a plane."""

from collections.abc import Sequence

import numpy as np
from scipy.special import erfcx, ndtr

from warptune.tuner.search.encoding import Floats, Lattice, Point, Points
from warptune.tuner.search.transfer import Donor

_MOST_INHERITED = 400
_PRIOR_SPREAD, _PRIOR_MARGIN = 6.0, 2.0
_SWEEPS, _DAMPING = 12, 0.4
_PASSES_AGAIN, _PASSES_AFTER_FAILING = 0.9, 0.05


class FailureModel:
    def __init__(self, lattice: Lattice, donors: Sequence[Donor], chance: np.random.Generator) -> None:
        self._lattice = lattice
        self._earlier = {point: bool(time_us) for donor in reversed(donors) for point, time_us in donor.times.items()}
        listed = sorted(self._earlier)
        self._inherited = {
            listed[n]: self._earlier[listed[n]] for n in chance.permutation(len(listed))[:_MOST_INHERITED]
        }

    def chance_to_pass(self, times: dict[Point, float | None], at: Points, features: Floats) -> Floats:
        outcomes = self._inherited | {point: bool(time_us) for point, time_us in times.items()}
        if all(outcomes.values()):
            return np.ones(len(at))
        chances = _probit(self._lattice.features(np.array(list(outcomes))), np.array([*outcomes.values()]), features)
        earlier = np.array([self._earlier.get(point, np.nan) for point in map(tuple, at.tolist())], dtype=float)
        chances[earlier == 0] *= _PASSES_AFTER_FAILING
        return np.where(earlier == 1, np.maximum(chances, _PASSES_AGAIN), chances)


def _probit(features: Floats, passed: Floats, at: Floats) -> Floats:
    """Bayesian probit regression by expectation propagation.

    A limit separates the trials perfectly. Laplace's approximation then loses the plane, and this does not.
    """
    seen, asked = (np.column_stack([np.ones(len(rows)), rows - 0.5]) for rows in (features, at))
    seen *= np.where(passed, 1, -1)[:, None]
    prior = np.eye(seen.shape[1]) / _PRIOR_SPREAD**2
    precisions, pulls = np.zeros((2, len(seen)))  # of the Gaussian that stands in for each trial
    for _ in range(_SWEEPS):
        covariance = np.linalg.inv(prior + (seen.T * precisions) @ seen)
        weights = covariance @ (_PRIOR_MARGIN * prior[0] + seen.T @ pulls)
        wanted = _stand_ins(seen @ weights, ((seen @ covariance) * seen).sum(axis=1), precisions, pulls)
        precisions, pulls = (1 - _DAMPING) * np.array(wanted) + _DAMPING * np.array([precisions, pulls])
    predicted: Floats = ndtr(asked @ weights / np.sqrt(1 + ((asked @ covariance) * asked).sum(axis=1)))
    return predicted


def _stand_ins(margins: Floats, variances: Floats, precisions: Floats, pulls: Floats) -> tuple[Floats, Floats]:
    """For each trial, the Gaussian that moves what the other trials say of its margin as its outcome does."""
    doubt = 1 / np.maximum(1 / variances - precisions, 1e-9)
    mean, scale = doubt * (margins / variances - pulls), np.sqrt(1 + doubt)
    z = mean / scale
    hazard = np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))
    new_mean, new_doubt = mean + doubt * hazard / scale, doubt - (doubt / scale) ** 2 * hazard * (z + hazard)
    return 1 / new_doubt - 1 / doubt, new_mean / new_doubt - mean / doubt
