"""The finalists' race: the contestants are timed again, taking turns, so that drift hits them all alike."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from warptune.kernels.space import config_key
from warptune.records import Ceilings
from warptune.tuner.children import Failure
from warptune.tuner.pipeline import Deadlines
from warptune.tuner.rig import Rig
from warptune.tuner.runner import Contestant
from warptune.tuner.task import Task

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
