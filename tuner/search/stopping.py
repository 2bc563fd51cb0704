"""Early stopping for a search with no budget: nothing has improved for a while, and expected improvement is low."""

from collections import deque

from warptune.kernels.core.noise import NOISE_FLOOR
from warptune.records import Sampler

DEFAULT_INTERPRETER_TRIALS = 8
_PATIENCE, _LONGEST_PATIENCE = 24, 96
_RECENT = 8
_LEAST_EXPECTED_IMPROVEMENT = 0.002


def unbudgeted_trials(sampler: Sampler) -> int:
    """The most that a search with no budget gets. Only `auto` can tell when to stop sooner."""
    return 256 if sampler == "auto" else 128


class EarlyStopping:
    """A search that has history and found its best early has little left to find, so it waits less."""

    def __init__(self, has_history: bool) -> None:
        self._has_history = has_history
        self._best_us: float | None = None
        self._trials = self._since_best = 0
        self._expected: deque[float] = deque([1.0], maxlen=_RECENT)

    def observe(self, time_us: float | None) -> None:
        self._trials += 1
        self._since_best += 1
        if time_us and (self._best_us is None or time_us * (1 + NOISE_FLOOR) < self._best_us):
            self._best_us, self._since_best = time_us, 0

    def expect(self, improvement: float | None) -> None:
        """Takes the latest proposal's expected improvement, or None if that was not estimated."""
        if improvement is not None:
            self._expected.append(improvement)

    @property
    def should_stop(self) -> bool:
        return self._best_us is not None and self._since_best >= self._patience()

    def _patience(self) -> int:
        if max(self._expected) < _LEAST_EXPECTED_IMPROVEMENT:
            return _PATIENCE
        earned = _PATIENCE + 2 * (self._trials - self._since_best)
        return min(earned, _LONGEST_PATIENCE) if self._has_history else _LONGEST_PATIENCE
