"""The Optuna sampler. Whichever strategy it follows, it gives only legal points, and none twice."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from warptune.records import Sampler
from warptune.tuner.search.encoding import Encoding, Point
from warptune.tuner.search.gp_sampler import GPSampler

Filter = Callable[[Point], bool]

_TPE_DRAWS = 8
_RANDOM_BATCHES = 20
_MOST_SKIPPED = 3000
_MOST_LISTED = 200_000


class SpaceExhausted(Exception):
    """Every config has been proposed."""


class LegalSampler(BaseSampler):
    """`legal` and `skipped` are asked lazily, the most promising point first. Skipped points come last of all."""

    def __init__(
        self,
        encoding: Encoding,
        legal: Filter,
        skipped: Filter,
        strategy: GPSampler | Sampler,
        rng: np.random.Generator,
    ) -> None:
        self._encoding, self._legal, self._skipped = encoding, legal, skipped
        self._strategy, self._rng = strategy, rng
        self._grid = encoding.every_point()
        self._tpe = TPESampler(seed=int(rng.integers(2**31))) if strategy == "tpe" else None
        # The first has at least two values, or Optuna would not ask the sampler in a space of one.
        counts = {
            f"index of {name}": max(len(part.get(name, [0])) for part in encoding.parts) for name in encoding.names
        }
        self.distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, count - 1) for name, count in {"part": len(encoding.parts) + 1, **counts}.items()
        }

    def point_of(self, params: dict[str, Any]) -> Point:
        return tuple(params[name] for name in self.distributions)

    def params_of(self, point: Point) -> dict[str, Any]:
        return dict(zip(self.distributions, point, strict=True))

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        times: dict[Point, float | None] = {}
        pending = set()
        for other in study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.RUNNING]):
            if other.state == TrialState.COMPLETE:
                times[self.point_of(other.params)] = other.value if other.value != float("inf") else None
            elif other.params:
                pending.add(self.point_of(other.params))
        last_resort = itertools.islice(self._encoding.every_point(), _MOST_LISTED)
        offered = itertools.chain(self._favoured(study, trial, times, pending), self._at_random(), last_resort)
        return self.params_of(self._first_fit(p for p in offered if p not in times and p not in pending))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise RuntimeError(f"{param_name} was not chosen with the other parameters")

    def _favoured(
        self, study: Study, trial: FrozenTrial, times: dict[Point, float | None], pending: set[Point]
    ) -> Iterable[Point]:
        if isinstance(self._strategy, GPSampler):
            return self._strategy.ranked(times, pending)
        if (tpe := self._tpe) is not None:
            draws = (
                [tpe.sample_independent(study, trial, *named) for named in self.distributions.items()]
                for _ in range(_TPE_DRAWS)
            )
            return map(self._encoding.clipped, draws)
        return itertools.islice(self._grid, _MOST_LISTED if self._strategy == "grid" else 0)

    def _at_random(self) -> Iterator[Point]:
        for _ in range(_RANDOM_BATCHES):
            yield from map(tuple, self._encoding.random(256, self._rng).tolist())

    def _first_fit(self, fresh: Iterator[Point]) -> Point:
        fallback = None
        for point in itertools.islice(filter(self._legal, fresh), _MOST_SKIPPED):
            if not self._skipped(point):
                return point
            fallback = fallback or point
        if fallback is None:
            raise SpaceExhausted
        return fallback
