"""Runs the tuner's own search on a recorded space. It sees a config's time only once it has tried it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from pydantic import BaseModel

from warptune.kernels.kernel import Kernel
from warptune.kernels.problems import distance
from warptune.kernels.space import Part, Space, combinations, config_key
from warptune.kernels.targets import INTERPRETER_DEVICE
from warptune.records import Config, Device, Sampler, Trial
from warptune.tuner.lattice import ListedLattice
from warptune.tuner.recorded import Recorded
from warptune.tuner.search import Search
from warptune.tuner.stopping import unbudgeted_trials
from warptune.tuner.task import Observation, Precedent, Task

_SPARSE = 256  # combinations for each row, as in the export of a search


class Run(NamedTuple):
    seed: int
    tried: list[Observation]
    best_us: float

    @property
    def fraction_of_best(self) -> float:
        return self.fraction_after(len(self.tried))

    def fraction_after(self, trials: int) -> float:
        return self.best_us / _least_time(self.tried[:trials])


class Replay:
    def __init__(self, recorded: Recorded, history: Sequence[Recorded] = ()) -> None:
        self._outcomes = {config_key(seen.config): seen for seen in recorded.observations}
        self._best_us = _least_time(list(self._outcomes.values()))
        self._space = Space(_RecordedKernel(self._outcomes), _NoProblem(), INTERPRETER_DEVICE)
        self._lattice = None
        if sum(map(combinations, self._space.parts)) > _SPARSE * len(self._outcomes):
            self._lattice = ListedLattice(self._space.parts, (seen.config for seen in recorded.observations))
        nearest_first = sorted(history, key=lambda earlier: distance(recorded.sizes, earlier.sizes))
        self._history = [_precedent(earlier) for earlier in nearest_first]

    def run(self, trials: int | None, seed: int, sampler: Sampler = "auto") -> Run:
        """With no `trials`, the search stops as that of a job with no budget does."""
        task = Task(kernel="recorded", problem={}, trials=trials, seed=seed, sampler=sampler, history=self._history)
        search, most = Search(self._space, task, self._lattice), trials or unbudgeted_trials(sampler)
        tried: list[Observation] = []
        while len(tried) < most and (config := search.ask()) is not None:
            tried.append(seen := self._outcomes[config_key(config)])
            search.tell(Trial(problem={}, config=config, status=seen.status, time_us=seen.time_us))
        return Run(seed, tried, self._best_us)


def _least_time(observations: Sequence[Observation]) -> float:
    return min((seen.time_us for seen in observations if seen.time_us), default=float("inf"))


def _precedent(earlier: Recorded) -> Precedent:
    winner = min(earlier.observations, key=lambda seen: seen.time_us or float("inf")).config
    return Precedent(
        problem=dict(earlier.sizes), device=INTERPRETER_DEVICE.name, observations=earlier.observations, winner=winner
    )


class _NoProblem(BaseModel):
    pass


class _RecordedKernel(Kernel):
    """Has a space and knows what is legal, and nothing of times."""

    name = "recorded"
    Problem = _NoProblem

    def __init__(self, outcomes: dict[str, Observation]) -> None:
        self._legal = set(outcomes)
        self._configs = [seen.config for seen in outcomes.values()]

    def space(self, problem: Any, device: Device) -> list[Part]:
        """A part for each implementation. Values are sorted, so that the order of the rows tells nothing."""
        parts: dict[str, dict[str, set[Any]]] = {}
        for config in self._configs:
            part = parts.setdefault(repr((config.get("implementation"), sorted(config))), {})
            for name, value in config.items():
                part.setdefault(name, set()).add(value)
        return [{name: sorted(values, key=_order) for name, values in parts[key].items()} for key in sorted(parts)]

    def default(self, problem: Any, device: Device) -> Config:
        """The first row in the space's order."""
        listed = ListedLattice(self.space(problem, device), self._configs)
        return listed.config(next(listed.every_point()))

    def rejects(self, problem: Any, config: Config, device: Device) -> str | None:
        return None if config_key(config) in self._legal else "it has no row"

    def _cannot_run(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a recorded space has no code")

    inputs = output = reference = launch = _cannot_run


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))
