"""Chooses the next config: the legal, untried one with the most expected improvement."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy.special import ndtr

from warptune.tuner.lattice import Floats, Lattice, Point, Points
from warptune.tuner.surrogate import Surrogate

Judge = Callable[[Point], bool]

_RANDOM_TRIALS = 6
_MOST_MODELLED = 256
_PARENTS = 8
_MUTANTS, _STRANGERS = 700, 300
_RANDOM_BATCHES = 20
_MOST_SKIPPED = 3000
_MOST_LISTED = 200_000


class ModelSampler:
    """`legal` and `skipped` are asked lazily, the most promising point first. Skipped points come last of all."""

    def __init__(self, lattice: Lattice, legal: Judge, skipped: Judge, seed: int) -> None:
        self._lattice, self._legal, self._skipped = lattice, legal, skipped
        self._chance = np.random.default_rng(seed)
        self._surrogate = Surrogate(lattice.features(lattice.random(1, self._chance)).shape[1])
        self._learned_at = 0

    def propose(self, times: dict[Point, float | None], pending: set[Point]) -> Point | None:
        """`times` holds None for a failure. Returns None once the space is spent."""
        sources: list[Iterable[Point]] = [
            self._at_random(),
            itertools.islice(self._lattice.every_point(), _MOST_LISTED),
        ]
        if len(times) >= _RANDOM_TRIALS and any(times.values()):
            sources.insert(0, self._by_promise(times, pending))
        fresh = (point for point in itertools.chain(*sources) if point not in times and point not in pending)
        fallback = None
        for looked_at, point in enumerate(filter(self._legal, fresh)):
            if not self._skipped(point):
                return point
            fallback = fallback or point
            if looked_at > _MOST_SKIPPED:
                break
        return fallback

    def _at_random(self) -> Iterator[Point]:
        for _ in range(_RANDOM_BATCHES):
            yield from map(tuple, self._lattice.random(256, self._chance).tolist())

    def _by_promise(self, times: dict[Point, float | None], pending: set[Point]) -> Iterator[Point]:
        ranked = sorted(times, key=lambda point: times[point] or np.inf)
        if len(ranked) > _MOST_MODELLED:
            kept = set(ranked[: _MOST_MODELLED // 2]) | set(list(times)[-_MOST_MODELLED // 2 :])
            ranked = [point for point in ranked if point in kept]
        # Speed, unlike time, squeezes the hopeless configs together and spreads the good ones out.
        speeds = np.array([1 / (times[point] or np.inf) for point in ranked])
        passed = speeds > 0
        x = self._lattice.features(np.array(ranked))
        y = np.where(passed, speeds, speeds[passed].min())
        y = (y - y.mean()) / (y.std() or y.mean())
        if len(times) >= 1.2 * self._learned_at:
            self._surrogate.learn_relevance(x, y)
            self._learned_at = len(times)

        pool = self._pool(ranked[: min(_PARENTS, int(passed.sum()))])
        under_way = self._lattice.features(np.array(sorted(pending))) if pending else x[:0]
        targets = np.column_stack([y, passed - passed.mean()])
        means, deviation = self._surrogate.predict(x, targets, under_way, self._lattice.features(pool))
        chance_to_pass = np.clip(means[:, 1] + passed.mean(), 0.01, 1)
        promise = _expected_improvement(means[:, 0] - y.max(), deviation) * chance_to_pass
        return map(tuple, pool[np.argsort(-promise)].tolist())

    def _pool(self, leaders: list[Point]) -> Points:
        lattice, chance = self._lattice, self._chance
        parents = np.array(leaders)[np.minimum(chance.geometric(0.35, _MUTANTS), len(leaders)) - 1]
        near = [lattice.neighbours(point) for point in leaders[:3]]
        return np.vstack([*near, lattice.mutations(parents, 3, chance), lattice.random(_STRANGERS, chance)])


def _expected_improvement(gain: Floats, deviation: Floats) -> Floats:
    z = gain / deviation
    improvement: Floats = gain * ndtr(z) + deviation * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    return improvement
