"""The trials of a kernel's other keys, which warm-start a search."""

from collections.abc import Iterable
from typing import Any

from warptune.kernels.core.problems import distance
from warptune.records import Device, Problem, Trial, device_key
from warptune.runtime.autotuning.standalone import family_of
from warptune.runtime.lookup.sources import source
from warptune.tuner.task import Observation, Precedent

_MOST_PRECEDENTS = 6


def history_for(tuner: Any, kernel: str, problem: Problem, device: Device) -> list[Precedent]:
    """The nearest keys first: from this process, which may have been unable to store them, and from stored jobs."""
    own = [each for each in vars(tuner).get("warptune_history", ()) if each.device == device.name]
    known: dict[frozenset[Any], Precedent | int] = {frozenset(each.problem.items()): each for each in own}
    for job in source().jobs(kernel):
        if device_key(job.device) == device_key(device.name):
            for result in job.results:
                known.setdefault(frozenset(result.problem.items()), job.id)

    def remoteness(key: frozenset[Any]) -> tuple[bool, float]:
        return family_of(dict(key)) != family_of(problem), distance(_sizes(dict(key)), _sizes(problem))

    history = []
    for key in sorted(known, key=remoteness)[:_MOST_PRECEDENTS]:
        if isinstance(found := known[key], int):
            found = _precedent(
                dict(key), device, (each for each in source().trials(found) if each.problem == dict(key))
            )
        history.append(found)
    return history


def add_to_history(tuner: Any, problem: Problem, device: Device, trials: Iterable[Trial]) -> None:
    vars(tuner).setdefault("warptune_history", []).append(_precedent(problem, device, trials))


def _precedent(problem: Problem, device: Device, trials: Iterable[Trial]) -> Precedent:
    seen = [Observation(config=trial.config, status=trial.status, time_us=trial.time_us) for trial in trials]
    winner = min((each for each in seen if each.time_us), key=lambda each: each.time_us or 0, default=None)
    return Precedent(problem=problem, device=device.name, observations=seen, winner=winner and winner.config)


def _sizes(problem: Problem) -> dict[str, int]:
    return {name: value for name, value in problem.items() if type(value) is int}
