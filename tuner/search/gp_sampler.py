"""Which configs are probably in the compile cache, and so cost a timing and no build.

Several proposals from one ranking. With many builds under way, ranking for each would leave cores idle.

Our own search: it ranks a sample of the space by the speed that each config is expected to gain.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from warptune.tuner.search.acquisition import Described, LikeHistory, OnItsOwn
from warptune.tuner.search.encoding import Floats, Lattice, Point, Points
from warptune.tuner.search.exploration import Regimes
from warptune.tuner.search.feasibility import FailureModel
from warptune.tuner.search.gp import USUAL_LOG_RELEVANCE
from warptune.tuner.search.transfer import Donor, Lessons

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
