"""The final round, which makes a result: the best trials, the incumbent, the default and the baselines are retimed."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import torch
import triton

from warptune._version import VERSION
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.space import Space, config_key
from warptune.records import Ceilings, Config, Finalist, Provenance, Result, Trial
from warptune.tuner.measure.nvml import driver_version
from warptune.tuner.measure.repeat import LAUNCHES
from warptune.tuner.measure.runner import Entrant
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer, Timing, time_in_rounds
from warptune.tuner.pipeline import Deadlines
from warptune.tuner.process.child import Failure
from warptune.tuner.process.pool import ProcessPool
from warptune.tuner.task import Task, TaskFailed

_TURN_US = 3_000
_SLOW_US = 20_000
_SHORTLIST, _SHORTLIST_ROUNDS, _SHORTLIST_WITHIN = 10, 3, 1.1
_FINALISTS, _FINAL_ROUNDS, _BENCH_ROUNDS = 3, 9, 21
_OnWrong = Callable[[Config, Failure], None]


class FinalRound:
    def __init__(self, pool: ProcessPool, task: Task, on_wrong: _OnWrong | None = None) -> None:
        self._pool, self._task, self._on_wrong = pool, task, on_wrong
        self._deadlines = Deadlines(task, pool)
        self._started = time.monotonic()
        self.notes: list[str] = []
        self.dropped: list[Entrant] = []

    def baselines(self) -> list[str]:
        """None in the interpreter, whose times say nothing of a GPU."""
        if self._pool.gpu is None:
            return []
        return self._ask("no baseline ran", self._deadlines.unbuilt_run_s, "baseline_names") or []

    def run(self, entrants: Sequence[Entrant], rounds: int, expected_us: float) -> list[Timing[Entrant]]:
        """The fastest first. A config is verified before and after; one that fails stays out, and the rest rerun."""
        per_turn = max(2, min(6, int(_TURN_US / expected_us)))
        if self._pool.gpu is None:
            rounds, per_turn = 2, 1
        elif expected_us > _SLOW_US:
            rounds, per_turn = 3, 1
        while True:
            timings = [Timing(entrant) for entrant in entrants if entrant not in self.dropped]
            with suppress(Failure):
                self._attempt(timings, rounds, per_turn)
                return sorted(timings, key=lambda timing: timing.time_us)

    def is_always_right(self, config: Config, time_us: float) -> bool:
        """Verifies it over many launches, and drops it if one is wrong."""
        try:
            self._call(self._deadlines.run_s + 2 * LAUNCHES * time_us / 1e6, "verify_repeatedly", config)
        except Failure:
            return False
        return True

    def disturbances(self) -> list[str]:
        """Other load and throttling. The GPU's process asks, since it knows which of the GPU's users it is."""
        seconds, if_failed = time.monotonic() - self._started, "the GPU could not be checked for other load"
        return self._ask(if_failed, self._deadlines.run_s, "disturbances", seconds) or []

    def ceilings(self) -> Ceilings | None:
        return self._ask("the GPU's ceilings could not be measured", self._deadlines.run_s, "ceilings") or None

    def _ask(self, if_failed: str, allowed_s: float, method: str, *arguments: object) -> Any:
        """For what a result can do without: a failure gives a note, and None."""
        try:
            return self._pool.call(self._task, allowed_s, method, *arguments)
        except Failure as failure:
            self.notes.append(f"{if_failed}: {failure.detail[:500]}")
            return None

    def _attempt(self, timings: list[Timing[Entrant]], rounds: int, per_turn: int) -> None:
        run_s = self._deadlines.run_s
        for timing in timings:
            self._call(self._deadlines.unbuilt_run_s, "verify", timing.subject)
        time_in_rounds(timings, rounds, lambda t: self._call(run_s, "samples", t.subject, per_turn), self._task.seed)
        for timing in timings:
            self._call(run_s, "verify", timing.subject)

    def _call(self, allowed_s: float, method: str, entrant: Entrant, *arguments: object) -> Any:
        """Drops the entrant if it fails."""
        try:
            return self._pool.call(self._task, allowed_s, method, entrant, *arguments)
        except Failure as failure:
            who = entrant if isinstance(entrant, str) else config_key(entrant)
            self.notes.append(f"{who} left the race ({failure.status}): {failure.detail[:500]}")
            self.dropped.append(entrant)
            if self._on_wrong and failure.status == "wrong" and not isinstance(entrant, str):
                self._on_wrong(entrant, failure)
            raise


def decide(
    task: Task, pool: ProcessPool, space: Space, trials: list[Trial], on_wrong: _OnWrong | None = None
) -> Result:
    final = FinalRound(pool, task, on_wrong)
    passed = sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us or 0)
    incumbent = task.incumbent if task.mode == "tune" and task.incumbent_match == "exact" else None
    default = Space(space.kernel, space.problem, space.device).default()
    failed = {config_key(trial.config) for trial in trials if trial.status != "ok"}
    also = [incumbent, default if any(trial.config == default for trial in passed) else None]
    also_timed = [config for config in also if config is not None and config_key(config) not in failed]
    tried = {config_key(trial.config): trial for trial in passed}
    while True:
        timings = _time_finalists(task, pool, final, passed, also_timed)
        configs = [(timing.subject, timing) for timing in timings if not isinstance(timing.subject, str)]
        config, winner = next(entry for entry in configs if config_key(entry[0]) in tried)
        of_incumbent = next((timing for entrant, timing in configs if entrant == incumbent), None)
        incumbent_stays = of_incumbent is not None and not winner.clearly_beats(of_incumbent)
        if incumbent is not None and of_incumbent is not None and incumbent_stays and space.searches(incumbent):
            config, winner = incumbent, of_incumbent
        if final.is_always_right(config, winner.time_us):
            break
    disturbances, ceilings = final.disturbances(), final.ceilings()

    with kernel_code(space.kernel, "cost"):
        flops, bytes_moved = space.kernel.cost(space.problem) or (None, None)
    return Result(
        kernel=task.kernel,
        problem=task.problem,
        device=pool.device.name,
        config=config,
        time_us=winner.time_us,
        spread=winner.spread,
        baselines={timing.subject: timing.time_us for timing in timings if isinstance(timing.subject, str)},
        provenance=provenance(pool, fingerprint(space.kernel, space.problem, config), disturbances, ceilings),
        source="tuned" if task.mode == "tune" else "bench",
        eligible=task.mode == "tune" and (winner is of_incumbent or not incumbent_stays),
        match=task.incumbent_match if task.mode == "bench" and not task.configs else None,
        default_time_us=next((timing.time_us for entrant, timing in configs if entrant == default), None),
        runners_up=[Finalist(config=c, time_us=t.time_us, spread=t.spread) for c, t in configs if c != config],
        resources=trial.resources if (trial := tried.get(config_key(config))) else None,
        flops=flops,
        bytes_moved=bytes_moved,
        failed_baselines=[name for name in final.dropped if isinstance(name, str)],
        notes=final.notes,
    )


def _time_finalists(
    task: Task, pool: ProcessPool, final: FinalRound, passed: list[Trial], also: list[Config]
) -> list[Timing[Entrant]]:
    """Times the best of `passed` with `also` and the baselines. If all of those best fail, the next ones enter."""
    baselines = final.baselines()
    while passed := [trial for trial in passed if trial.config not in final.dropped]:
        best_us = passed[0].time_us or 0
        if task.mode == "bench":
            entrants = [trial.config for trial in passed]
        else:
            close = [trial.config for trial in passed if (trial.time_us or 0) <= _SHORTLIST_WITHIN * best_us]
            entrants = close[: 1 if pool.gpu is None else _SHORTLIST]
        finalists = entrants
        if task.mode == "tune" and len(entrants) > _FINALISTS:
            shortlist = final.run(entrants, _SHORTLIST_ROUNDS, best_us)
            finalists = [timing.subject for timing in shortlist[:_FINALISTS] if not isinstance(timing.subject, str)]
        unique = list({config_key(config): config for config in (*finalists, *also)}.values())
        timings = final.run([*unique, *baselines], _FINAL_ROUNDS if task.mode == "tune" else _BENCH_ROUNDS, best_us)
        if any(timing.subject in finalists for timing in timings):
            return timings
    raise TaskFailed(f"every config that passed its trial failed when run again: {final.notes[-1]}")


def provenance(pool: ProcessPool, digest: str, disturbances: list[str], ceilings: Ceilings | None) -> Provenance:
    return Provenance(
        device=pool.device,
        triton=triton.__version__,
        fingerprint=digest,
        measured_at=datetime.now(UTC),
        torch=str(torch.__version__),
        driver=None if pool.gpu is None else f"HIP {torch.version.hip}" if torch.version.hip else driver_version(),
        warptune=VERSION,
        timing=(InterpreterTimer if pool.gpu is None else GpuTimer).method,
        disturbances=disturbances,
        ceilings=ceilings,
    )
