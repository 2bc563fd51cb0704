"""Searches a space with the tuner's own search. The cores build while the GPU times, and all that ran is verified."""

import math
import os
import random
import statistics
import time
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from threadpoolctl import threadpool_limits

from warptune.errors import WarptuneError
from warptune.records import INTERPRETER, Config, Device, Trial
from warptune.runtime.autotuning.builders import Builders, Built
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.standalone import CONFIG_ERRORS, record_of
from warptune.runtime.autotuning.timing import by_own_benchmark, has_own_benchmark
from warptune.runtime.autotuning.trials import Trials
from warptune.runtime.autotuning.verify import NoWinner, Verification
from warptune.runtime.autotuning.votes import POLLED, Sample, poll_of
from warptune.tuner.compile import Build
from warptune.tuner.measure.diagnosis import failure_of
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer
from warptune.tuner.pipeline import PATIENCE
from warptune.tuner.process.child import Failure
from warptune.tuner.search.stopping import DEFAULT_INTERPRETER_TRIALS, unbudgeted_trials
from warptune.tuner.task import Precedent, Task

if TYPE_CHECKING:
    from warptune.tuner.search.plain import PlainSpace
    from warptune.tuner.search.study import Search

_MOST_BUILDERS = 32
_OPENING, _DRAWN = 8, 2048  # configs
_FEWEST_FOR_CONSENSUS = 3
_LEADERS = 4
_CLOSE, _MORE_SAMPLES = 1.25, 4


class SpaceSearch:
    """`tried` has a trial of each config, in the order in which they ended."""

    def __init__(self, trials: Trials, candidates: Candidates, device: Device, history: list[Precedent]) -> None:
        assert candidates.space
        self._started = time.monotonic()
        self._trials, self._candidates, self._device, self._history = trials, candidates, device, history
        self._budget, on_gpu = candidates.space, device.name != INTERPRETER
        unbudgeted = unbudgeted_trials("auto") if on_gpu else DEFAULT_INTERPRETER_TRIALS
        self._fewest = 1 if trials.call.reference else _FEWEST_FOR_CONSENSUS
        self._most = max(self._fewest, self._budget.trials or (math.inf if self._budget.seconds else unbudgeted))
        # A search learns nothing from the trials that are still under way, so a small budget is not spent all at once.
        width = int(min(len(os.sched_getaffinity(0)), _MOST_BUILDERS, max(2, self._most / 3)))
        self._builders = Builders(trials, candidates, device, width) if on_gpu else _NoBuilders()
        self._timer = GpuTimer() if on_gpu else InterpreterTimer()
        configs = candidates.configs
        self._drawn = [configs[at] for at in random.Random(0).sample(range(len(configs)), min(_DRAWN, len(configs)))]
        self._queue = deque(_covering(self._drawn, int(min(_OPENING, max(self._fewest, self._most / 4)))))
        self._sample: Sample | None = Sample([*self._queue])
        self._has_polled = False
        self._search: Search | None = None
        self._space: PlainSpace | None = None
        self.tried: dict[Any, Trial] = {}

    def run(self) -> Verification:
        try:
            self._start_queued()
            self._make_search()  # while those build
            # Threads of BLAS would wait for cores that the builders hold.
            with threadpool_limits(1, "blas"):
                self._explore()
            self._builders.stop()
            if not (ran := self._ran()):
                counts = Counter(trial.status for trial in self.tried.values()).most_common()
                raise NoWinner(
                    f"no config of {self._trials.call.tuner.base_fn.__name__} could run "
                    f"({', '.join(f'{count} {status}' for status, count in counts)}). "
                    f"The first: {next(iter(self.tried.values())).detail}"
                )
            return self._verify(ran)
        finally:
            self._builders.stop()

    def _explore(self) -> None:
        """The leaders are verified each time that the trials have doubled, lest wrong ones draw the search."""
        checked_at = 0
        while self._advance():
            is_due = len(ran := self._ran()) > 2 * checked_at
            if is_due and (self._sample is None or all(config in self.tried for config in self._sample.voters)):
                checked_at, checked = len(ran), self._verify(ran[:_LEADERS])
                if not checked.is_final:
                    return
                if checked.wrong or checked.unfit:
                    self._verify(self._ran())

    def _advance(self) -> bool:
        """Keeps the builders busy, and ends one trial. False once the search is over."""
        # Even a small budget gives a result, and one that has been checked against other configs.
        ran = len(self._ran())
        lacking = max(0, self._fewest - ran) if len(self.tried) < PATIENCE else 0
        until = math.inf if lacking else self._started + (self._budget.seconds or math.inf)
        most = max(self._most, len(self.tried) + lacking) if ran else self._most
        search = self._search or self._make_search()
        if time.monotonic() >= until or search.has_converged:
            return False
        self._start_queued()
        while self._builders.has_room and len(self.tried) + len(under_way := self._builders.under_way) < most:
            if (record := search.ask()) is None:
                break
            if record not in under_way and self._candidates.find(record) not in self.tried:
                self._builders.start(record)
        return self._end_one(until)

    def _start_queued(self) -> None:
        while self._queue and self._builders.has_room:
            config = self._queue.popleft()
            if config not in self.tried and record_of(config) not in self._builders.under_way:
                self._builders.start(record_of(config))

    def _make_search(self) -> "Search":
        import optuna

        from warptune.tuner.search.plain import PlainSpace

        given = {"trials": self._budget.trials, "seconds": self._budget.seconds, "history": self._history}
        first = [*self._builders.under_way, *map(record_of, self._queue)]
        task = Task(kernel="", problem={}, configs=first, resumed=list(self.tried.values()), **given)
        verbosity = optuna.logging.get_verbosity()  # The program may use Optuna itself.
        self._space = self._space or PlainSpace(self._candidates.parts, self._device, self._candidates.records)
        self._search = self._space.search(task)
        optuna.logging.set_verbosity(verbosity)
        for _ in first:  # so that it knows them to be under way
            self._search.ask()
        return self._search

    def _end_one(self, until: float) -> bool:
        best = next((self.tried[config] for config in self._ran()), None)
        if (built := self._builders.next(until, (best.compile_s or 0.0) if best else None)) is None:
            return False
        config, trial = self._candidates.find(built.record), Trial(problem={}, config=built.record, status="ok")
        failure = built.outcome if isinstance(built.outcome, Failure) else None
        if isinstance(built.outcome, Build):
            trial.compile_s, trial.resources = built.outcome.compile_s, built.outcome.resources
        try:
            trial.time_us = None if failure else self._time(config, best.time_us if best else None)
        except Exception as error:
            failure = failure_of(error)
            is_its_own = isinstance(error, CONFIG_ERRORS) or failure.status != "crashed"
            if isinstance(error, torch.OutOfMemoryError) or not is_its_own:
                raise
        if failure:
            trial.status, trial.detail = failure.status, failure.detail
        trial.elapsed_s, self.tried[config] = time.monotonic() - self._started, trial
        if self._search:
            self._search.tell(trial)
        return True

    def _time(self, config: Any, best_us: float | None) -> float:
        trials = self._trials
        trials.restore()
        trials.launch(config)  # It loads the binary, and shows what `rewind` must restore.
        trials.restore()
        if has_own_benchmark(trials.call.tuner):
            time_us = by_own_benchmark(trials, config)
            if not 0 < time_us < math.inf:
                raise Failure("out_of_resources", f"the caller's do_bench gave {time_us}")
            return time_us
        sample = partial(self._timer.samples, partial(trials.launch, config), trials.rewind)
        samples = sample(1)
        if isinstance(self._timer, GpuTimer) and samples[0] <= _CLOSE * (best_us or math.inf):
            samples += sample(_MORE_SAMPLES)
        return statistics.median(samples)

    def _ran(self) -> list[Any]:
        """The fastest first."""
        times = [
            (trial.time_us, place, each) for place, (each, trial) in enumerate(self.tried.items()) if trial.time_us
        ]
        return [config for _, _, config in sorted(times)]

    def _verify(self, configs: Sequence[Any]) -> Verification:
        """With the voters. Where they are too few to settle a dispute, more are drawn, whatever the budget."""
        ran = self._ran()
        voters = ran if self._sample is None else [config for config in self._sample.voters if config in ran]
        try:
            checked = Verification(self._trials, [*dict.fromkeys([*voters, *configs])], self._sample)
        except WarptuneError:
            if self._has_polled:
                raise
            self._poll()
            return self._verify(configs)
        if not checked.is_final and checked.is_disputed and not self._has_polled:
            self._poll()
            return self._verify(configs)
        if checked.wrong or checked.unfit:
            self._search = None  # It is made again from the trials as they now stand.
            for config, why in (checked.wrong | checked.unfit).items():
                self.tried[config] = self.tried[config].model_copy(update={"status": "wrong", "detail": why})
                self.tried[config].time_us = None
        return checked

    def _poll(self) -> None:
        """Tries a larger sample. Where that is the whole space, it votes as a list does."""
        poll = poll_of(self._drawn, self._trials.call.tuner.arg_names)
        self._has_polled, self._search = True, None
        self._sample = poll if len(poll.voters) < len(self._candidates.configs) else None
        self._queue.extend(poll.voters)
        while self._queue or self._builders.under_way:
            self._start_queued()
            self._end_one(math.inf)


class _NoBuilders:
    """The interpreter builds nothing."""

    def __init__(self) -> None:
        self.under_way: list[Config] = []

    @property
    def has_room(self) -> bool:
        return not self.under_way

    def start(self, record: Config) -> None:
        self.under_way = [record]

    def next(self, until: float, best_build_s: float | None) -> Built | None:
        return Built(self.under_way.pop(), None) if self.under_way else None

    def stop(self) -> None:
        self.under_way = []


def _covering(drawn: list[Any], count: int) -> list[Any]:
    """Those that take each parameter's values most evenly, so that a fault of one value meets a config without it."""
    left, uses = {config: tuple(record_of(config).items()) for config in drawn[: 4 * POLLED]}, Counter[Any]()
    chosen: list[Any] = []
    while left and len(chosen) < count:
        chosen.append(min(left, key=lambda config: sum(uses[value] for value in left[config])))
        uses.update(left.pop(chosen[-1]))
    return chosen
