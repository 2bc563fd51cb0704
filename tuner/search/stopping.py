"""When a search with no budget ends: nothing has been gained for a while, and little is expected."""

from collections import deque

from warptune.records import Sampler

_REAL_GAIN = 0.005
_PATIENCE, _LONGEST_PATIENCE = 24, 96
_RECENT = 8
_WORTHWHILE_GAIN = 0.002


def unbudgeted_trials(sampler: Sampler) -> int:
    """The most that a search with no budget gets. Only our own can tell when to stop sooner."""
    return 256 if sampler == "auto" else 128


class Patience:
    """A search that is `informed` by history and found its best early has little left to find, so it waits less."""

    def __init__(self, informed: bool) -> None:
        self._informed = informed
        self._best_us: float | None = None
        self._trials = self._fruitless = 0
        self._expected: deque[float] = deque([1.0], maxlen=_RECENT)

    def observe(self, time_us: float | None) -> None:
        self._trials += 1
        self._fruitless += 1
        if time_us and (self._best_us is None or time_us * (1 + _REAL_GAIN) < self._best_us):
            self._best_us, self._fruitless = time_us, 0

    def expect(self, gain: float | None) -> None:
        """`gain` is what the latest proposal promises, or None if that was not estimated."""
        if gain is not None:
            self._expected.append(gain)

    @property
    def is_spent(self) -> bool:
        return self._best_us is not None and self._fruitless >= self._allowed()

    def _allowed(self) -> int:
        if max(self._expected) < _WORTHWHILE_GAIN:
            return _PATIENCE
        earned = _PATIENCE + 2 * (self._trials - self._fruitless)
        return min(earned, _LONGEST_PATIENCE) if self._informed else _LONGEST_PATIENCE
