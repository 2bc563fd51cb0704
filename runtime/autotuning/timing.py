"""Times the candidates that passed, in stages that drop those too slow to win."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner

from warptune.runtime.autotuning.trials import Trials
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer, Timing, time_in_rounds

# After one sample of each: how many times the best a config may take and still enter, and the rounds that it then runs.
_GPU_STAGES = ((2.0, 2), (1.25, 4), (1.08, 12))
_ENOUGH_US = 50_000
_FINALISTS = 3
OWN_METHOD = "the caller's do_bench"
# How far the caller's benchmark may be from our timer and still be taken to measure the same thing.
_SAME_RATIO, _SAME_SLACK_US = 2.0, 50.0


class Timed(NamedTuple):
    config: Any
    time_us: float


def rank(
    trials: Trials, configs: Sequence[Any], on_gpu: bool, times: dict[Any, float] | None = None
) -> tuple[list[Timed], str]:
    """The winner first, and the method. `times` gets the timer's, also where the caller's benchmark decides."""
    timer = GpuTimer() if on_gpu else InterpreterTimer()

    def sample(timing: Timing[Any]) -> list[float]:
        has_enough = len(timing.samples) >= 3 and sum(timing.samples) >= _ENOUGH_US
        return [] if has_enough else timer.samples(partial(trials.launch, timing.subject), trials.rewind, 1)

    left = timings = [Timing(config) for config in configs]
    time_in_rounds(timings, 1, sample)
    for margin, rounds in _GPU_STAGES if on_gpu else ():
        # A sample is only ever too slow, so the quickest says whether a config has a chance.
        best = min(min(timing.samples) for timing in left)
        left = [timing for timing in left if min(timing.samples) <= margin * best]
        time_in_rounds(left, rounds, sample)
    ranked = sorted((Timed(timing.subject, timing.time_us) for timing in timings), key=attrgetter("time_us"))
    if times is not None:
        times.update(ranked)
    if has_own_benchmark(trials.call.tuner):
        return _ranked_by_own_benchmark(trials, ranked), OWN_METHOD
    return ranked, timer.method


def has_own_benchmark(tuner: Any) -> bool:
    overridden = type(tuner)._bench is not Autotuner._bench or type(tuner).do_bench is not Autotuner.do_bench
    return overridden or tuner._do_bench is not None or "do_bench" in vars(tuner)


def by_own_benchmark(trials: Trials, config: Any) -> float:
    call = trials.call
    trials.restore()
    call.on_launch(config)
    with trials.benchmarked():
        reply = call.tuner._bench(*call.args, config=config, **call.kwargs)
    return 1e3 * float(reply[0] if isinstance(reply, Sequence) else reply)


def _ranked_by_own_benchmark(trials: Trials, ranked: list[Timed]) -> list[Timed]:
    """It decides. It is slow as a rule, so it is spared the rest if it agrees with the timer on the best few."""
    timed: list[Timed] = []
    agrees = True
    for ours in ranked:
        if agrees and len(timed) == _FINALISTS:
            break
        time_us = by_own_benchmark(trials, ours.config)
        low, high = sorted((time_us, ours.time_us))
        agrees = agrees and low > 0 and high <= _SAME_RATIO * low + _SAME_SLACK_US
        timed.append(Timed(ours.config, time_us))
    return sorted(timed, key=attrgetter("time_us"))
