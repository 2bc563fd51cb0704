"""The sampler `auto`: Bayesian optimisation, which ranks a sample of the space by constrained expected improvement."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from warptune.tuner.search.acquisition import ColdStartModel, Covariates, WarmStartModel
from warptune.tuner.search.encoding import Encoding, Floats, Point, Points
from warptune.tuner.search.exploration import RegionExplorer
from warptune.tuner.search.feasibility import FeasibilityModel
from warptune.tuner.search.gp import DEFAULT_LOG_LENGTHSCALE
from warptune.tuner.search.transfer import SourceProblem, TransferModel

_INITIAL_TRIALS = 10
_EXPLORATION_TRIALS = 6
_FEWEST_FITTED = 3
_REFIT_GROWTH = 1.15
_MOST_MODELLED = 192
_PARENTS = 8
_MUTANTS, _RANDOM_CANDIDATES = 900, 600
_CACHED_BONUS = 1.25
_CACHED_SHARE = 0.2  # of the median build's time
_PENDING_FOR_EACH_EXTRA = 6


class GPSampler:
    def __init__(
        self,
        encoding: Encoding,
        sources: Sequence[SourceProblem],
        compile_cache: "CompileCacheModel",
        rng: np.random.Generator,
    ) -> None:
        self._encoding, self._compile_cache, self._rng = encoding, compile_cache, rng
        self._sources = [source for source in sources if any(source.times.values())]
        self._feasibility = FeasibilityModel(encoding, sources, rng)
        self._fitted_at = self._explored = 0
        self._batch: ProposalBatch | None = None
        # Of the point last given, as a share of the best speed so far. It is None if that was not estimated.
        self.expected_improvement: float | None = None

    @property
    def has_history(self) -> bool:
        return bool(self._sources)

    @cached_property
    def _transfer(self) -> TransferModel | None:
        """Fitted late, so that the first builds do not wait for it."""
        return TransferModel(self._encoding, self._sources, self._rng) if self._sources else None

    @cached_property
    def _explorer(self) -> RegionExplorer | None:
        by_history = partial(self._feasibility.probability, {})
        return RegionExplorer(self._encoding, self._transfer, by_history, self._rng) if self._transfer else None

    @cached_property
    def _models(self) -> list[ColdStartModel | WarmStartModel]:
        prior = np.full(self._encoding.width, DEFAULT_LOG_LENGTHSCALE)
        if self._transfer is None:
            return [ColdStartModel(prior)]
        prior += (self._transfer.log_lengthscales - self._transfer.log_lengthscales.mean()) / 2
        return [ColdStartModel(prior), WarmStartModel(prior, self._transfer.source_weights)]

    def ranked(self, times: dict[Point, float | None], pending: set[Point]) -> Iterator[Point]:
        """The most promising first."""
        self.expected_improvement = None
        passed = sorted((point for point in times if times[point]), key=lambda point: times[point] or 0)
        if self._transfer is None and (len(times) < _INITIAL_TRIALS or len(passed) < _FEWEST_FITTED):
            yield from self._space_filling([*times, *sorted(pending)])
            return
        failed = [point for point in times if not times[point]][-_MOST_MODELLED // 2 :]
        passed = _best_and_latest(passed, list(times))
        speeds = np.array([(times[passed[0]] or 0) / (times[point] or 1) for point in passed])
        visited = self._covariates(self._encoding.stacked([*passed, *failed, *sorted(pending)]))
        stalled = len(passed) > 1 and next(reversed(times)) != passed[0]
        if stalled and (len(times) + len(pending)) % 2 and self._explored < _EXPLORATION_TRIALS and self._explorer:
            self._explored += 1
            yield from self._explorer.unexplored(visited, speeds)

        if self._batch is None or self._batch.is_spent:
            self._batch = ProposalBatch(*self._scored(times, visited, speeds, passed), {*times, *pending}, len(pending))
        for point, improvement in self._batch.offer({*times, *pending}):
            self.expected_improvement = improvement
            yield point
        self.expected_improvement = None

    def _scored(
        self, times: dict[Point, float | None], visited: Covariates, speeds: Floats, passed: list[Point]
    ) -> tuple[Points, Floats]:
        """A sample of the space and its expected improvements, the most promising first."""
        posterior = self._model_posterior(visited, speeds, len(times))
        candidates = self._candidates(passed[:_PARENTS])
        at = self._covariates(candidates)
        improvements = posterior @ [model.expected_improvement(visited, speeds, at) for model in self._models]
        # Squared, since no time ever corrects the improvement that the model imagines past a limit.
        improvements *= self._feasibility.probability(times, candidates, at.features) ** 2
        bonus = np.where(self._compile_cache.is_cached(candidates), _CACHED_BONUS, 1)
        order = np.argsort(-improvements * bonus, kind="stable")
        return candidates[order], improvements[order]

    def _space_filling(self, visited: list[Point]) -> Iterator[Point]:
        """Random points, first those that share the fewest values with any of these."""
        candidates = self._encoding.random(_RANDOM_CANDIDATES, self._rng)
        shared = (candidates[:, None] == self._encoding.stacked(visited[-_MOST_MODELLED:])).sum(axis=2)
        return map(tuple, candidates[np.argsort((shared**2).sum(axis=1), kind="stable")].tolist())

    def _model_posterior(self, visited: Covariates, speeds: Floats, trials: int) -> Floats:
        """Each model's posterior probability, for Bayesian model averaging."""
        if len(speeds) >= _FEWEST_FITTED and trials >= _REFIT_GROWTH * self._fitted_at:
            self._fitted_at = trials
            for model in self._models:
                model.gp.fit(model.inputs(visited), model.residuals(visited, speeds))
        if len(self._models) == 1:
            return np.ones(1)
        posterior: Floats = softmax([model.log_marginal_likelihood(visited, speeds) for model in self._models])
        return posterior

    def _covariates(self, points: Points) -> Covariates:
        features = self._encoding.features(points)
        in_sources = self._transfer.source_log_speeds(points, features) if self._transfer else features[:, :0]
        return Covariates(features, in_sources)

    def _candidates(self, best: list[Point]) -> Points:
        encoding, rng = self._encoding, self._rng
        groups = [encoding.random(_RANDOM_CANDIDATES, rng), *map(encoding.neighbours, best[:3])]
        if best:
            parents = np.array(best)[np.minimum(rng.geometric(0.35, _MUTANTS), len(best)) - 1]
            groups.append(encoding.mutations(parents, 2.5, rng))
        if self._transfer:
            groups += [self._transfer.best_points, encoding.mutations(self._transfer.best_points, 2, rng)]
        return encoding.stacked(list(dict.fromkeys(map(tuple, np.vstack(groups).tolist()))))


class CompileCacheModel:
    """Which configs are probably in the compile cache, and so cost a timing and no build.

    `earlier` were tried on this device. A parameter whose change took no time to build is a run-time argument.
    """

    def __init__(self, earlier: Iterable[Point]) -> None:
        self._earlier = set(earlier)
        self._seconds: dict[Point, float] = {}
        self._runtime_columns: set[int] = set()
        self._binaries = set(self._earlier)

    def add(self, point: Point, compile_s: float | None) -> None:
        if compile_s is None:
            return
        cached = self._seconds and compile_s < _CACHED_SHARE * statistics.median(self._seconds.values())
        if cached and self._binary(point) not in self._binaries:
            changes = np.array(list(self._seconds)) != point
            if len(columns := set(changes[changes.sum(axis=1) == 1].argmax(axis=1).tolist())) == 1:
                self._runtime_columns |= columns
                self._binaries = set(map(self._binary, [*self._earlier, *self._seconds]))
        self._seconds[point] = compile_s
        self._binaries.add(self._binary(point))

    def is_cached(self, points: Points) -> NDArray[np.bool_]:
        points = points.copy()
        points[:, list(self._runtime_columns)] = 0
        return np.array([point in self._binaries for point in map(tuple, points.tolist())])

    def _binary(self, point: Point) -> Point:
        return tuple(0 if column in self._runtime_columns else index for column, index in enumerate(point))


class ProposalBatch:
    """Several proposals from one ranking. With many builds pending, ranking for each would leave cores idle.

    `points` come the most promising first. `known` had been proposed when they were ranked.
    """

    def __init__(self, points: Points, improvements: Floats, known: set[Point], pending: int) -> None:
        self._points, self._improvements, self._known = points, improvements, known
        self._offers_left = 1 + pending // _PENDING_FOR_EACH_EXTRA

    @property
    def is_spent(self) -> bool:
        return self._offers_left == 0

    def offer(self, known: set[Point]) -> Iterator[tuple[Point, float]]:
        """Without the next neighbours of what was proposed since: a new ranking would count them as explored."""
        self._offers_left -= 1
        apart = np.ones(len(self._points), dtype=bool)
        for point in known - self._known:
            apart &= (self._points != point).sum(axis=1) > 1
        return ((tuple(self._points[at].tolist()), float(self._improvements[at])) for at in np.flatnonzero(apart))


def _best_and_latest(fastest_first: list[Point], in_order: list[Point]) -> list[Point]:
    if len(fastest_first) <= _MOST_MODELLED:
        return fastest_first
    kept = {*fastest_first[: _MOST_MODELLED // 2], *in_order[-_MOST_MODELLED // 2 :]}
    return [point for point in fastest_first if point in kept]
