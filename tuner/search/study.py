"""One problem's Optuna study, driven by ask and tell. It never proposes an illegal config, nor one twice."""

import math
from collections import defaultdict, deque
from functools import cache
from itertools import chain, compress, zip_longest

import numpy as np
import optuna

from warptune.kernels.core.estimates import Weights, estimated_seconds
from warptune.kernels.core.space import Space, config_key, implementation_of
from warptune.records import Config, Scalar, Trial, device_key
from warptune.tuner.search.encoding import Encoding, Point
from warptune.tuner.search.gp_sampler import CompileCacheModel, GPSampler
from warptune.tuner.search.sampler import LegalSampler, SpaceExhausted
from warptune.tuner.search.stopping import EarlyStopping
from warptune.tuner.search.transfer import SourceProblem
from warptune.tuner.task import Task

_INHERITED_WINNERS = 2
_STARTS = 12


class Search:
    def __init__(self, space: Space, task: Task, encoding: Encoding | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._encoding = space, encoding or Encoding(space.parts)
        rng = np.random.default_rng([task.seed, len(task.resumed)])
        uses_gp = task.sampler == "auto"
        sources = self._sources(task) if uses_gp else []
        here = [device_key(precedent.device) == device_key(space.device.name) for precedent in task.history]
        self._compile_cache = CompileCacheModel(point for source in compress(sources, here) for point in source.times)
        self._gp_sampler = GPSampler(self._encoding, sources, self._compile_cache, rng) if uses_gp else None
        self._sampler = LegalSampler(
            self._encoding, cache(self._legal), cache(self._skipped), self._gp_sampler or task.sampler, rng
        )
        self._study = optuna.create_study(sampler=self._sampler)
        budgeted = task.trials or task.seconds
        self._stopping = EarlyStopping(self._gp_sampler.has_history) if self._gp_sampler and not budgeted else None
        self._running: dict[str, optuna.Trial] = {}
        self._seen = {config_key(trial.config) for trial in task.resumed}
        self._awaited: set[str] = set()
        self._exhausted = False
        for trial in task.resumed:
            if (point := self._encoding.point(trial.config)) is not None:
                self._finish(self._enqueued(point), trial)
        incumbent = [task.incumbent] if task.incumbent and space.searches(task.incumbent) else []
        initial = _initial_configs(space, task) if uses_gp else []
        self._first = deque([*task.configs, *incumbent, space.default(), *initial])

    @property
    def has_converged(self) -> bool:
        """With no budget, once more search is unlikely to pay and the configs that went first have had their trials."""
        return self._stopping is not None and self._stopping.should_stop and not self._first and not self._awaited

    def ask(self) -> Config | None:
        """None once the space is exhausted or, with no budget, while more search is unlikely to pay."""
        while self._first:
            config = self._first.popleft()
            if config_key(config) not in self._seen:
                self._seen.add(config_key(config))
                self._awaited.add(config_key(config))
                if (point := self._encoding.point(config)) is not None:
                    self._running[config_key(config)] = self._enqueued(point)
                return config
        if self._exhausted or (self._stopping and self._stopping.should_stop):
            return None
        try:
            asked = self._study.ask(self._sampler.distributions)
        except SpaceExhausted:
            self._exhausted = True
            return None
        if self._stopping and self._gp_sampler:
            self._stopping.expect(self._gp_sampler.expected_improvement)
        config = self._encoding.config(self._sampler.point_of(asked.params))
        self._seen.add(config_key(config))
        self._running[config_key(config)] = asked
        return config

    def tell(self, trial: Trial) -> None:
        self._awaited.discard(config_key(trial.config))
        if (asked := self._running.pop(config_key(trial.config), None)) is not None:
            self._finish(asked, trial)

    def _sources(self, task: Task) -> list[SourceProblem]:
        """Each precedent's trials, as far as they lie in this space."""

        @cache
        def encoded(*items: tuple[str, Scalar]) -> Point | None:
            return self._encoding.point(dict(items)) or self._encoding.point(self._space.upgraded(dict(items)))

        sources = []
        for precedent in task.history:
            points = ((encoded(*seen.config.items()), seen.time_us) for seen in precedent.observations)
            sources.append(SourceProblem(precedent.problem, {point: time_us for point, time_us in points if point}))
        return sources

    def _enqueued(self, point: Point) -> optuna.Trial:
        self._study.enqueue_trial(self._sampler.params_of(point))
        return self._study.ask(self._sampler.distributions)

    def _finish(self, asked: optuna.Trial, trial: Trial) -> None:
        self._compile_cache.add(self._sampler.point_of(asked.params), trial.compile_s)
        if self._stopping:
            self._stopping.observe(trial.time_us)
        # A failure is told as an endless time: one told as FAIL would teach a sampler nothing.
        self._study.tell(asked, trial.time_us or float("inf"))

    def _legal(self, point: Point) -> bool:
        config = self._encoding.config(point)
        # A config that lies in several parts of a union belongs to the first.
        return self._space.rejects_member(config) is None and (point[0] == 0 or self._encoding.point(config) == point)

    def _skipped(self, point: Point) -> bool:
        return self._space.skips(self._encoding.config(point))


def _initial_configs(space: Space, task: Task) -> list[Config]:
    """The kernel's hints, taking turns with the winners of the most similar problems."""

    def usable(configs: list[Config]) -> list[Config]:
        return list({config_key(c): c for c in configs if space.searches(c) and not space.rejects(c)}.values())

    winners = usable([space.upgraded(precedent.winner) for precedent in task.history if precedent.winner])
    winners = [config for config in winners if not space.skips(config)][:_INHERITED_WINNERS]
    starts = _by_estimate(space, usable(space.starts), task.weights)
    return list(filter(None, chain(*zip_longest(starts[:_STARTS], winners))))


def _by_estimate(space: Space, configs: list[Config], weights: Weights) -> list[Config]:
    """Each implementation keeps its places, and fills them with its configs of the shortest estimate first."""

    def seconds(config: Config) -> float:
        return estimated_seconds(space.kernel, space.problem, config, space.device, weights) or math.inf

    queues: dict[str, deque[Config]] = defaultdict(deque)
    for config in sorted(configs, key=seconds):
        queues[implementation_of(config)].append(config)
    return [queues[implementation_of(config)].popleft() for config in configs]
