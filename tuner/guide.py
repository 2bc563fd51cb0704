"""Our own search: it ranks a sample of the space by the speed that each config is expected to gain."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from scipy.special import softmax

from warptune.tuner.batch import Batch
from warptune.tuner.beliefs import Described, LikeHistory, OnItsOwn
from warptune.tuner.built import Built
from warptune.tuner.failures import FailureModel
from warptune.tuner.lattice import Floats, Lattice, Point, Points
from warptune.tuner.lessons import Donor, Lessons
from warptune.tuner.regimes import Regimes
from warptune.tuner.surrogate import USUAL_LOG_RELEVANCE

_OPENING_TRIALS = 10
_PROBES = 6
_FEWEST_FITTED = 3
_REFIT_GROWTH = 1.15
_MOST_MODELLED = 192
_PARENTS = 8
_MUTANTS, _STRANGERS = 900, 600
_BUILT_BONUS = 1.25


class Guide:
    def __init__(self, lattice: Lattice, donors: Sequence[Donor], built: Built, chance: np.random.Generator) -> None:
        self._lattice, self._built, self._chance = lattice, built, chance
        self._donors = [donor for donor in donors if any(donor.times.values())]
        self._failures = FailureModel(lattice, donors, chance)
        self._fitted_at = self._probes = 0
        self._batch: Batch | None = None
        # Of the point last given, as a share of the best speed so far. It is None if that was not estimated.
        self.expected_gain: float | None = None

    @property
    def has_history(self) -> bool:
        return bool(self._donors)

    @cached_property
    def _lessons(self) -> Lessons | None:
        """Learned late, so that the first builds do not wait for it."""
        return Lessons(self._lattice, self._donors, self._chance) if self._donors else None

    @cached_property
    def _regimes(self) -> Regimes | None:
        by_history = partial(self._failures.chance_to_pass, {})
        return Regimes(self._lattice, self._lessons, by_history, self._chance) if self._lessons else None

    @cached_property
    def _beliefs(self) -> list[OnItsOwn | LikeHistory]:
        guess = np.full(self._lattice.width, USUAL_LOG_RELEVANCE)
        if self._lessons is None:
            return [OnItsOwn(guess)]
        guess += (self._lessons.log_relevance - self._lessons.log_relevance.mean()) / 2
        return [OnItsOwn(guess), LikeHistory(guess, self._lessons.trust)]

    def ranked(self, times: dict[Point, float | None], pending: set[Point]) -> Iterator[Point]:
        """The most promising first."""
        self.expected_gain = None
        passed = sorted((point for point in times if times[point]), key=lambda point: times[point] or 0)
        if self._lessons is None and (len(times) < _OPENING_TRIALS or len(passed) < _FEWEST_FITTED):
            yield from self._unlike([*times, *sorted(pending)])
            return
        failed = [point for point in times if not times[point]][-_MOST_MODELLED // 2 :]
        passed = _best_and_latest(passed, list(times))
        speeds = np.array([(times[passed[0]] or 0) / (times[point] or 1) for point in passed])
        visited = self._described(self._lattice.stacked([*passed, *failed, *sorted(pending)]))
        stalled = len(passed) > 1 and next(reversed(times)) != passed[0]
        if stalled and (len(times) + len(pending)) % 2 and self._probes < _PROBES and self._regimes:
            self._probes += 1
            yield from self._regimes.unexplored(visited, speeds)

        if self._batch is None or self._batch.is_spent:
            self._batch = Batch(*self._scored(times, visited, speeds, passed), {*times, *pending}, len(pending))
        for point, gain in self._batch.offer({*times, *pending}):
            self.expected_gain = gain
            yield point
        self.expected_gain = None

    def _scored(
        self, times: dict[Point, float | None], visited: Described, speeds: Floats, passed: list[Point]
    ) -> tuple[Points, Floats]:
        """A sample of the space and its expected gains, the most promising first."""
        credence = self._credence(visited, speeds, len(times))
        pool = self._pool(passed[:_PARENTS])
        at = self._described(pool)
        gains = credence @ [belief.expected_gain(visited, speeds, at) for belief in self._beliefs]
        # Squared, since no time ever corrects the gain that the model imagines past a limit.
        gains *= self._failures.chance_to_pass(times, pool, at.features) ** 2
        order = np.argsort(-gains * np.where(self._built.among(pool), _BUILT_BONUS, 1), kind="stable")
        return pool[order], gains[order]

    def _unlike(self, visited: list[Point]) -> Iterator[Point]:
        """Random points, first those that share the fewest values with any of these."""
        pool = self._lattice.random(_STRANGERS, self._chance)
        shared = (pool[:, None] == self._lattice.stacked(visited[-_MOST_MODELLED:])).sum(axis=2)
        return map(tuple, pool[np.argsort((shared**2).sum(axis=1), kind="stable")].tolist())

    def _credence(self, visited: Described, speeds: Floats, trials: int) -> Floats:
        """Each belief's chance to be the true one."""
        if len(speeds) >= _FEWEST_FITTED and trials >= _REFIT_GROWTH * self._fitted_at:
            self._fitted_at = trials
            for belief in self._beliefs:
                belief.fit(visited, speeds)
        if len(self._beliefs) == 1:
            return np.ones(1)
        credence: Floats = softmax([belief.log_evidence(visited, speeds) for belief in self._beliefs])
        return credence

    def _described(self, points: Points) -> Described:
        features = self._lattice.features(points)
        return Described(features, self._lessons.curves(points, features) if self._lessons else features[:, :0])

    def _pool(self, leaders: list[Point]) -> Points:
        lattice, chance = self._lattice, self._chance
        sources = [lattice.random(_STRANGERS, chance), *map(lattice.neighbours, leaders[:3])]
        if leaders:
            parents = np.array(leaders)[np.minimum(chance.geometric(0.35, _MUTANTS), len(leaders)) - 1]
            sources.append(lattice.mutations(parents, 2.5, chance))
        if self._lessons:
            sources += [self._lessons.leaders, lattice.mutations(self._lessons.leaders, 2, chance)]
        return lattice.stacked(list(dict.fromkeys(map(tuple, np.vstack(sources).tolist()))))


def _best_and_latest(fastest_first: list[Point], in_order: list[Point]) -> list[Point]:
    if len(fastest_first) <= _MOST_MODELLED:
        return fastest_first
    kept = {*fastest_first[: _MOST_MODELLED // 2], *in_order[-_MOST_MODELLED // 2 :]}
    return [point for point in fastest_first if point in kept]
