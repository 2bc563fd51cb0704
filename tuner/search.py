"""One problem's Optuna study, driven by ask and tell. It never proposes an illegal config, nor one twice."""

from collections import deque
from functools import cache
from itertools import chain, zip_longest
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from warptune.kernels.space import Space, config_key
from warptune.records import Config, Trial
from warptune.tuner.lattice import Lattice, Point
from warptune.tuner.sampler import ModelSampler
from warptune.tuner.task import Task

_INHERITED_WINNERS = 6
_STARTS = 12


class SpaceSpent(Exception):
    """Every config has been proposed."""


class Search:
    def __init__(self, space: Space, task: Task) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._lattice = space, Lattice(space.parts)
        self._distributions = _distributions(self._lattice)
        sampler = ModelSampler(self._lattice, cache(self._legal), cache(self._skipped), task.seed + len(task.resumed))
        self._study = optuna.create_study(sampler=_Adapter(sampler, self._distributions))
        self._running: dict[str, optuna.Trial] = {}
        self._seen = {config_key(trial.config) for trial in task.resumed}
        self._spent = False
        for trial in task.resumed:
            if (point := self._lattice.point(trial.config)) is not None:
                self._finish(self._enqueued(point), trial)

        # What was asked for by name, what serves now, the default, similar problems' winners, the kernel's hints.
        default = space.default()
        winners = [space.upgraded(precedent.winner) for precedent in task.history if precedent.winner]
        inherited = [config for config in winners if space.searches(config) and not space.rejects(config)]
        incumbent = [task.incumbent] if task.incumbent and space.searches(task.incumbent) else []
        promising = list({config_key(c): c for c in inherited if not space.skips(c)}.values())[:_INHERITED_WINNERS]
        starts = [config for config in space.starts if space.searches(config) and not space.rejects(config)]
        self._first = deque(
            [*task.configs, *incumbent, default, *filter(None, chain(*zip_longest(starts[:_STARTS], promising)))]
        )

    def ask(self) -> Config | None:
        while self._first:
            config = self._first.popleft()
            if config_key(config) not in self._seen:
                self._seen.add(config_key(config))
                if (point := self._lattice.point(config)) is not None:
                    self._running[config_key(config)] = self._enqueued(point)
                return config
        if self._spent:
            return None
        try:
            asked = self._study.ask(self._distributions)
        except SpaceSpent:
            self._spent = True
            return None
        config = self._lattice.config(_point_of(asked.params, self._distributions))
        self._seen.add(config_key(config))
        self._running[config_key(config)] = asked
        return config

    def tell(self, trial: Trial) -> None:
        if (asked := self._running.pop(config_key(trial.config), None)) is not None:
            self._finish(asked, trial)

    def _enqueued(self, point: Point) -> optuna.Trial:
        self._study.enqueue_trial(dict(zip(self._distributions, point, strict=True)))
        return self._study.ask(self._distributions)

    def _finish(self, asked: optuna.Trial, trial: Trial) -> None:
        # A failure is told as an endless time: one told as FAIL would teach a sampler nothing.
        self._study.tell(asked, trial.time_us or float("inf"))

    def _legal(self, point: Point) -> bool:
        config = self._lattice.config(point)
        # A config that lies in several parts of a union belongs to the first.
        return self._space.rejects_member(config) is None and (point[0] == 0 or self._lattice.point(config) == point)

    def _skipped(self, point: Point) -> bool:
        return self._space.skips(self._lattice.config(point))


class _Adapter(optuna.samplers.BaseSampler):
    """Lets Optuna ask our sampler, which chooses all parameters together."""

    def __init__(self, sampler: ModelSampler, distributions: dict[str, BaseDistribution]) -> None:
        self._sampler, self._distributions = sampler, distributions

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        times: dict[Point, float | None] = {}
        pending = set()
        for other in study.get_trials(deepcopy=False):
            if other.state == TrialState.COMPLETE:
                times[_point_of(other.params, search_space)] = other.value if other.value != float("inf") else None
            elif other.number != trial.number:
                pending.add(_point_of(other.params, search_space))
        if (point := self._sampler.propose(times, pending)) is None:
            raise SpaceSpent
        return dict(zip(search_space, point, strict=True))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise RuntimeError(f"{param_name} was not chosen with the other parameters")


def _distributions(lattice: Lattice) -> dict[str, BaseDistribution]:
    """A point's indices. The first has at least two values, or Optuna would not ask the sampler in a space of one."""
    counts = {f"index of {name}": max(len(part.get(name, [0])) for part in lattice.parts) for name in lattice.names}
    return {name: IntDistribution(0, count - 1) for name, count in {"part": len(lattice.parts) + 1, **counts}.items()}


def _point_of(params: dict[str, Any], distributions: dict[str, BaseDistribution]) -> Point:
    return tuple(params[name] for name in distributions)
