"""The finalists' race: the contestants are timed again, taking turns, so that drift hits them all alike.

From a task's trials to its result.
"""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import torch
import triton

from warptune._version import VERSION
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.space import Space, config_key
from warptune.records import Ceilings, Config, Finalist, Provenance, Result, Trial
from warptune.tuner.measure.nvml import driver_version
from warptune.tuner.measure.runner import Contestant
from warptune.tuner.measure.timer import GpuStopwatch, InterpreterStopwatch
from warptune.tuner.pipeline import Deadlines
from warptune.tuner.process.child import Failure
from warptune.tuner.process.pool import Rig
from warptune.tuner.task import Task, TaskFailed

_TURN_US = 3_000
_SLOW_US = 20_000
_LEAST_NOISE = 0.005


@dataclass
class Lane:
    contestant: Contestant
    samples: list[float] = field(default_factory=list)

    @property
    def time_us(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float | None:
        if len(self.samples) < 2:
            return None
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.time_us

    def clearly_beats(self, other: "Lane") -> bool:
        """By two standard errors of the medians. A normal median's is 0.93 of the interquartile range over √n."""
        errors = (0.93 * (lane.spread or 0.0) / math.sqrt(len(lane.samples)) for lane in (self, other))
        return self.time_us * (1 + max(_LEAST_NOISE, 2 * math.hypot(*errors))) < other.time_us


class Race:
    def __init__(self, rig: Rig, task: Task) -> None:
        self._rig, self._task = rig, task
        self._deadlines = Deadlines(task, rig)
        self._chance = random.Random(task.seed)
        self._started = time.monotonic()
        self.notes: list[str] = []
        self.out: list[Contestant] = []

    def baselines(self) -> list[str]:
        """None in the interpreter, whose times say nothing of a GPU."""
        try:
            if self._rig.gpu is not None:
                return list(self._rig.call(self._task, self._deadlines.unbuilt_run_s, "baseline_names"))
        except Failure as failure:
            self.notes.append(f"no baseline ran: {failure.detail}")
        return []

    def run(self, contestants: Sequence[Contestant], rounds: int, expected_us: float) -> list[Lane]:
        """The fastest first. A config is verified before and after; one that fails stays out, and the rest rerun."""
        per_turn = max(2, min(6, int(_TURN_US / expected_us)))
        if self._rig.gpu is None:
            rounds, per_turn = 2, 1
        elif expected_us > _SLOW_US:
            rounds, per_turn = 3, 1
        while True:
            lanes = [Lane(contestant) for contestant in contestants if contestant not in self.out]
            if (failed := self._attempt(lanes, rounds, per_turn)) is None:
                return sorted(lanes, key=lambda lane: lane.time_us)
            self.out.append(failed.contestant)

    def disturbances(self) -> list[str]:
        """Other load and throttling. The GPU's process asks, since it knows which of the GPU's users it is."""
        try:
            seconds = time.monotonic() - self._started
            return list(self._rig.call(self._task, self._deadlines.run_s, "disturbances", seconds))
        except Failure as failure:
            self.notes.append(f"the GPU could not be checked for other load: {failure.detail[:500]}")
            return []

    def ceilings(self) -> Ceilings | None:
        try:
            found: Ceilings | None = self._rig.call(self._task, self._deadlines.run_s, "ceilings")
        except Failure as failure:
            self.notes.append(f"the GPU's ceilings could not be measured: {failure.detail[:500]}")
            return None
        return found

    def _attempt(self, lanes: list[Lane], rounds: int, per_turn: int) -> Lane | None:
        """The lane that failed, if one did."""
        rig, task, deadlines = self._rig, self._task, self._deadlines
        try:
            for lane in lanes:
                rig.call(task, deadlines.unbuilt_run_s, "verify", lane.contestant)
            for _ in range(rounds):
                for lane in self._chance.sample(lanes, len(lanes)):
                    lane.samples += rig.call(task, deadlines.run_s, "samples", lane.contestant, per_turn)
            for lane in lanes:
                rig.call(task, deadlines.run_s, "verify", lane.contestant)
        except Failure as failure:
            who = lane.contestant if isinstance(lane.contestant, str) else config_key(lane.contestant)
            self.notes.append(f"{who} left the race ({failure.status}): {failure.detail[:500]}")
            return lane
        return None


_IN_HEAT, _HEAT_ROUNDS, _HEAT_WITHIN = 10, 3, 1.1
_IN_FINAL, _FINAL_ROUNDS, _BENCH_ROUNDS = 3, 9, 21


def decide(task: Task, rig: Rig, space: Space, trials: list[Trial]) -> Result:
    race = Race(rig, task)
    passed = sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us or 0)
    incumbent = task.incumbent if task.mode == "tune" and task.incumbent_match == "exact" else None
    default = Space(space.kernel, space.problem, space.device).default()
    failed = {config_key(trial.config) for trial in trials if trial.status != "ok"}
    also = [incumbent, default if any(trial.config == default for trial in passed) else None]
    lanes = _final(task, rig, race, passed, [c for c in also if c is not None and config_key(c) not in failed])
    disturbances, ceilings = race.disturbances(), race.ceilings()

    configs = [(lane.contestant, lane) for lane in lanes if not isinstance(lane.contestant, str)]
    tried = {config_key(trial.config): trial for trial in passed}
    config, winner = next(entry for entry in configs if config_key(entry[0]) in tried)
    holder = next((lane for contestant, lane in configs if contestant == incumbent), None)
    holds = holder is not None and not winner.clearly_beats(holder)
    if incumbent is not None and holder is not None and holds and space.searches(incumbent):
        config, winner = incumbent, holder

    with kernel_code(space.kernel, "cost"):
        flops, bytes_moved = space.kernel.cost(space.problem) or (None, None)
    return Result(
        kernel=task.kernel,
        problem=task.problem,
        device=rig.device.name,
        config=config,
        time_us=winner.time_us,
        spread=winner.spread,
        baselines={lane.contestant: lane.time_us for lane in lanes if isinstance(lane.contestant, str)},
        provenance=_provenance(rig, fingerprint(space.kernel, space.problem, config), disturbances, ceilings),
        source="tuned" if task.mode == "tune" else "bench",
        eligible=task.mode == "tune" and (winner is holder or not holds),
        match=task.incumbent_match if task.mode == "bench" and not task.configs else None,
        default_time_us=next((lane.time_us for contestant, lane in configs if contestant == default), None),
        runners_up=[Finalist(config=c, time_us=lane.time_us, spread=lane.spread) for c, lane in configs if c != config],
        resources=trial.resources if (trial := tried.get(config_key(config))) else None,
        flops=flops,
        bytes_moved=bytes_moved,
        notes=race.notes,
    )


def _final(task: Task, rig: Rig, race: Race, passed: list[Trial], also: list[Config]) -> list[Lane]:
    """Races the best of `passed` with `also` and the baselines. If all of those best drop out, the next ones race."""
    baselines = race.baselines()
    while passed := [trial for trial in passed if trial.config not in race.out]:
        best_us = passed[0].time_us or 0
        if task.mode == "bench":
            entrants = [trial.config for trial in passed]
        else:
            close = [trial.config for trial in passed if (trial.time_us or 0) <= _HEAT_WITHIN * best_us]
            entrants = close[: 1 if rig.gpu is None else _IN_HEAT]
        finalists = entrants
        if task.mode == "tune" and len(entrants) > _IN_FINAL:
            heat = race.run(entrants, _HEAT_ROUNDS, best_us)
            finalists = [lane.contestant for lane in heat[:_IN_FINAL] if not isinstance(lane.contestant, str)]
        field = list({config_key(config): config for config in (*finalists, *also)}.values())
        lanes = race.run([*field, *baselines], _FINAL_ROUNDS if task.mode == "tune" else _BENCH_ROUNDS, best_us)
        if any(lane.contestant in finalists for lane in lanes):
            return lanes
    raise TaskFailed(f"every config that passed its trial failed when run again: {race.notes[-1]}")


def _provenance(rig: Rig, digest: str, disturbances: list[str], ceilings: Ceilings | None) -> Provenance:
    return Provenance(
        device=rig.device,
        triton=triton.__version__,
        fingerprint=digest,
        measured_at=datetime.now(UTC),
        torch=str(torch.__version__),
        driver=None if rig.gpu is None else f"HIP {torch.version.hip}" if torch.version.hip else driver_version(),
        warptune=VERSION,
        timing=(InterpreterStopwatch if rig.gpu is None else GpuStopwatch).method,
        disturbances=disturbances,
        ceilings=ceilings,
    )
