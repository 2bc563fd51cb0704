"""A config's chance to pass. Most failures lie past a limit that several sizes use up together: behind a plane."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from warptune.tuner.lattice import Floats, Lattice, Point, Points
from warptune.tuner.lessons import Donor

_MOST_INHERITED = 400
_PRIOR_PRECISION, _PRIOR_LOG_ODDS = 0.005, 2.0
_NEWTON_STEPS = 10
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
        chances = _logistic(self._lattice.features(np.array(list(outcomes))), np.array([*outcomes.values()]), features)
        earlier = np.array([self._earlier.get(point, np.nan) for point in map(tuple, at.tolist())], dtype=float)
        chances[earlier == 0] *= _PASSES_AFTER_FAILING
        return np.where(earlier == 1, np.maximum(chances, _PASSES_AGAIN), chances)


def _logistic(features: Floats, passed: Floats, at: Floats) -> Floats:
    """Logistic regression with Laplace's approximation: where the plane is in doubt, the chance nears a half."""
    seen, asked = (np.column_stack([np.ones(len(rows)), rows - 0.5]) for rows in (features, at))
    weights = guess = _PRIOR_LOG_ODDS * np.eye(seen.shape[1])[0]
    for _ in range(_NEWTON_STEPS):
        chances = expit(seen @ weights)
        covariance = np.linalg.inv((seen.T * (chances * (1 - chances))) @ seen + _PRIOR_PRECISION * np.eye(len(guess)))
        weights = weights + covariance @ (seen.T @ (passed - chances) - _PRIOR_PRECISION * (weights - guess))
    doubt = ((asked @ covariance) * asked).sum(axis=1)
    predicted: Floats = expit(asked @ weights / np.sqrt(1 + np.pi * doubt / 8))
    return predicted
