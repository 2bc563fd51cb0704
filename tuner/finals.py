"""From a task's trials to its result."""

from datetime import UTC, datetime

import torch
import triton

from warptune._version import VERSION
from warptune.kernels.faults import kernel_code
from warptune.kernels.fingerprint import fingerprint
from warptune.kernels.space import Space, config_key
from warptune.records import Ceilings, Config, Finalist, Provenance, Result, Trial
from warptune.tuner.nvml import driver_version
from warptune.tuner.race import Lane, Race
from warptune.tuner.rig import Rig
from warptune.tuner.stopwatch import GpuStopwatch, InterpreterStopwatch
from warptune.tuner.task import Task, TaskFailed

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
