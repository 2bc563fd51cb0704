"""Times the candidates that passed, and spends little on those that cannot win."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner

from warptune.runtime.autotuning.call import Call
from warptune.runtime.autotuning.tensors import Snapshot
from warptune.tuner.measure.timer import GpuStopwatch, InterpreterStopwatch

# Each heat: how many times the best a config may take and still enter, and the rounds that it then runs.
_GPU_HEATS = ((math.inf, 1), (2.0, 2), (1.25, 4), (1.08, 12))
_INTERPRETER_HEATS = ((math.inf, 1),)
_ENOUGH_US = 50_000
_FINALISTS = 3
# How far the caller's benchmark may be from our stopwatch and still be taken to measure the same thing.
_SAME_RATIO, _SAME_SLACK_US = 2.0, 50.0


class Timed(NamedTuple):
    config: Any
    time_us: float


def rank(call: Call, configs: Sequence[Any], snapshot: Snapshot, on_gpu: bool) -> tuple[list[Timed], str]:
    """The winner first, and the method."""
    stopwatch = GpuStopwatch() if on_gpu else InterpreterStopwatch()
    lanes: list[tuple[Any, list[float]]] = [(config, []) for config in configs]
    entered = lanes
    for margin, rounds in _GPU_HEATS if on_gpu else _INTERPRETER_HEATS:
        # A sample is only ever too slow, so the quickest says whether a config has a chance.
        best = min(min(samples, default=math.inf) for _, samples in entered)
        entered = [(config, samples) for config, samples in entered if min(samples, default=0) <= margin * best]
        for _ in range(rounds):
            for config, samples in entered:
                if len(samples) < 3 or sum(samples) < _ENOUGH_US:
                    samples += stopwatch.samples(partial(call.launch, config), snapshot.rewind, 1)
    ranked = sorted((Timed(config, statistics.median(samples)) for config, samples in lanes), key=_time)
    if _has_own_benchmark(call.tuner):
        return _by_own_benchmark(call, ranked, snapshot), "the caller's do_bench"
    return ranked, stopwatch.method


def _has_own_benchmark(tuner: Any) -> bool:
    overridden = type(tuner)._bench is not Autotuner._bench or type(tuner).do_bench is not Autotuner.do_bench
    return overridden or tuner._do_bench is not None or "do_bench" in vars(tuner)


def _by_own_benchmark(call: Call, ranked: list[Timed], snapshot: Snapshot) -> list[Timed]:
    """It decides. It is slow as a rule, so it is spared the rest if it agrees with the stopwatch on the best few."""
    timed: list[Timed] = []
    agrees = True
    for ours in ranked:
        if agrees and len(timed) == _FINALISTS:
            break
        snapshot.restore()
        reply = call.tuner._bench(*call.args, config=ours.config, **call.kwargs)
        time_us = 1e3 * float(reply[0] if isinstance(reply, Sequence) else reply)
        low, high = sorted((time_us, ours.time_us))
        agrees = agrees and low > 0 and high <= _SAME_RATIO * low + _SAME_SLACK_US
        timed.append(Timed(ours.config, time_us))
    return sorted(timed, key=_time)


def _time(timed: Timed) -> float:
    return timed.time_us
