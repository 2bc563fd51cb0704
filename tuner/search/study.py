"""One problem's Optuna study, driven by ask and tell. It never proposes an illegal config, nor one twice."""

from collections import deque
from functools import cache
from itertools import chain, zip_longest

import numpy as np
import optuna

from warptune.kernels.core.space import Space, config_key
from warptune.records import Config, Scalar, Trial, device_key
from warptune.tuner.search.encoding import Lattice, Point
from warptune.tuner.search.gp_sampler import Built, Guide
from warptune.tuner.search.sampler import LegalSampler, SpaceSpent
from warptune.tuner.search.stopping import Patience
from warptune.tuner.search.transfer import Donor
from warptune.tuner.task import Task

_INHERITED_WINNERS = 2
_STARTS = 12


class Search:
    def __init__(self, space: Space, task: Task, lattice: Lattice | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._lattice = space, lattice or Lattice(space.parts)
        chance = np.random.default_rng([task.seed, len(task.resumed)])
        guided = task.sampler == "auto"
        donors = self._donors(task) if guided else []
        here = [device_key(precedent.device) == device_key(space.device.name) for precedent in task.history]
        self._built = Built(point for donor, local in zip(donors, here, strict=False) if local for point in donor.times)
        self._guide = Guide(self._lattice, donors, self._built, chance) if guided else None
        self._sampler = LegalSampler(
            self._lattice, cache(self._legal), cache(self._skipped), self._guide or task.sampler, chance
        )
        self._study = optuna.create_study(sampler=self._sampler)
        budgeted = task.trials or task.seconds
        self._patience = Patience(self._guide.has_history) if self._guide and not budgeted else None
        self._running: dict[str, optuna.Trial] = {}
        self._seen = {config_key(trial.config) for trial in task.resumed}
        self._awaited: set[str] = set()
        self._spent = False
        for trial in task.resumed:
            if (point := self._lattice.point(trial.config)) is not None:
                self._finish(self._enqueued(point), trial)
        incumbent = [task.incumbent] if task.incumbent and space.searches(task.incumbent) else []
        self._first = deque([*task.configs, *incumbent, space.default(), *(_promising(space, task) if guided else [])])

    @property
    def is_content(self) -> bool:
        """With no budget, once more search is unlikely to pay and the configs that went first have had their trials."""
        return self._patience is not None and self._patience.is_spent and not self._first and not self._awaited

    def ask(self) -> Config | None:
        """None once the space is spent or, with no budget, while more search is unlikely to pay."""
        while self._first:
            config = self._first.popleft()
            if config_key(config) not in self._seen:
                self._seen.add(config_key(config))
                self._awaited.add(config_key(config))
                if (point := self._lattice.point(config)) is not None:
                    self._running[config_key(config)] = self._enqueued(point)
                return config
        if self._spent or (self._patience and self._patience.is_spent):
            return None
        try:
            asked = self._study.ask(self._sampler.distributions)
        except SpaceSpent:
            self._spent = True
            return None
        if self._patience and self._guide:
            self._patience.expect(self._guide.expected_gain)
        config = self._lattice.config(self._sampler.point_of(asked.params))
        self._seen.add(config_key(config))
        self._running[config_key(config)] = asked
        return config

    def tell(self, trial: Trial) -> None:
        self._awaited.discard(config_key(trial.config))
        if (asked := self._running.pop(config_key(trial.config), None)) is not None:
            self._finish(asked, trial)

    def _donors(self, task: Task) -> list[Donor]:
        """Each precedent's trials, as far as they lie in this space."""

        @cache
        def placed(*items: tuple[str, Scalar]) -> Point | None:
            return self._lattice.point(dict(items)) or self._lattice.point(self._space.upgraded(dict(items)))

        donors = []
        for precedent in task.history:
            places = ((placed(*seen.config.items()), seen.time_us) for seen in precedent.observations)
            donors.append(Donor(precedent.problem, {point: time_us for point, time_us in places if point}))
        return donors

    def _enqueued(self, point: Point) -> optuna.Trial:
        self._study.enqueue_trial(self._sampler.params_of(point))
        return self._study.ask(self._sampler.distributions)

    def _finish(self, asked: optuna.Trial, trial: Trial) -> None:
        self._built.add(self._sampler.point_of(asked.params), trial.compile_s)
        if self._patience:
            self._patience.observe(trial.time_us)
        # A failure is told as an endless time: one told as FAIL would teach a sampler nothing.
        self._study.tell(asked, trial.time_us or float("inf"))

    def _legal(self, point: Point) -> bool:
        config = self._lattice.config(point)
        # A config that lies in several parts of a union belongs to the first.
        return self._space.rejects_member(config) is None and (point[0] == 0 or self._lattice.point(config) == point)

    def _skipped(self, point: Point) -> bool:
        return self._space.skips(self._lattice.config(point))


def _promising(space: Space, task: Task) -> list[Config]:
    """The kernel's hints, taking turns with the winners of the most similar problems."""

    def usable(configs: list[Config]) -> list[Config]:
        return list({config_key(c): c for c in configs if space.searches(c) and not space.rejects(c)}.values())

    winners = usable([space.upgraded(precedent.winner) for precedent in task.history if precedent.winner])
    winners = [config for config in winners if not space.skips(config)][:_INHERITED_WINNERS]
    return list(filter(None, chain(*zip_longest(usable(space.starts)[:_STARTS], winners))))
