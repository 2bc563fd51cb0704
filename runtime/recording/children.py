"""Rebuilds a recorded call, and builds or runs its configs. The recording's code runs here, and only in a child."""

import json
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner

from warptune._recordings import SearchBudget, header_of, members_of
from warptune.errors import WarptuneError
from warptune.kernels.core.faults import summary
from warptune.kernels.core.registry import Registry
from warptune.records import Config, Device, Problem, Trial
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.compile import fits
from warptune.runtime.autotuning.first_call import allow_none_in_hooks
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.search import SpaceSearch
from warptune.runtime.autotuning.standalone import ConfigSpace, record_of
from warptune.runtime.autotuning.trials import Trials
from warptune.runtime.autotuning.tune import tune
from warptune.runtime.autotuning.verify import Verification
from warptune.runtime.recording.journal import Entry, Journal
from warptune.runtime.recording.objects import OBJECTS, Decoder
from warptune.tuner.compile import Build, become_builder, compiled_by, timed_build
from warptune.tuner.measure.diagnosis import failure_of
from warptune.tuner.measure.runner import Runner
from warptune.tuner.process.child import Failure
from warptune.tuner.task import Precedent, TaskFailed


def rebuilt(archive: bytes, device: torch.device, seed: int) -> tuple[KernelCall, Candidates]:
    try:
        members = members_of(archive)
        saved = json.loads(members[OBJECTS])
        named = Decoder(saved["nodes"], members, device, seed).named
        options = named(saved["autotuner"])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            tuner = Autotuner(arg_names=options["fn"].arg_names, **options)
        call = KernelCall(tuner, (*named(saved["args"]).values(),), named(saved["kwargs"]), **named(saved["checks"]))
        space = ConfigSpace(named(saved["space"])) if saved["space"] else None
    except torch.OutOfMemoryError as error:
        raise TaskFailed(f"the call's tensors do not fit in the GPU's free memory: {error}") from None
    except Exception as error:
        raise TaskFailed(f"the recorded call is damaged, or needs what is not here: {summary(error)}") from None
    allow_none_in_hooks(tuner)
    tuner.nargs = call.positional
    listed = Candidates(options["configs"] or [])
    if space is None or (left := header_of(archive).configs) is None:
        return call, Candidates(space, space) if space else listed
    return call, Candidates([space.find(record) or _found(listed, record) for record in left], space)


class RecordedBuilder:
    def __init__(self, archive: bytes, device: Device) -> None:
        self._archive, self._device = archive, device
        become_builder()

    def build(self, kernel: str, problem: Problem, record: Config) -> Build | None:
        call, candidates = self._without_data
        config = _found(candidates, record)

        def launch() -> None:
            if config.pre_hook:  # It may set a descriptor's block shape.
                config.pre_hook(call.for_hooks(config))
            call.build(config)

        return timed_build(partial(compiled_by, launch, kernel, self._device))

    @cached_property
    def _without_data(self) -> tuple[KernelCall, Candidates]:
        return rebuilt(self._archive, torch.device("meta"), 0)


class RecordedRunner(Runner):
    def __init__(self, archive: bytes, registry: Registry, device: Device, gpu: int | None, journal: Journal) -> None:
        super().__init__(registry, device, gpu)
        self._archive, self._journal = archive, journal
        # For kernels that make descriptors. The program must have had one too.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=self._torch_device))
        torch.set_grad_enabled(False)

    def load(self, kernel_name: str, fields: Problem, seed: int, for_result: bool = False) -> None:
        self._seed = seed
        call, self._offered = rebuilt(self._archive, self._torch_device, seed)
        with _diagnosing():
            self._trials = Trials(call)

    def trial(self, config: Config, best_us: float | None) -> float:
        """Runs and times it. Its outputs are checked in `conclude`, against those of all the others."""
        trials = self._trials
        launch = partial(trials.launch, _found(self._offered, config))
        with _diagnosing():
            if self._torch_device.type == "cpu":
                return self._timer.samples(launch, trials.restore, 1)[0]
            launch()
            trials.restore()
            return self._time(launch, trials.rewind, best_us)

    def first_that_fits(self, preferred: Sequence[Config]) -> Config:
        """Of these, or else of all that pruning left."""
        call, offered = self._trials.call, self._offered
        configs = chain(filter(None, map(offered.find, preferred)), offered.configs)
        with _diagnosing():
            return record_of(next((config for config in configs if fits(call, config)), offered.configs[0]))

    def verify(self, entrant: Any) -> None:
        """One config alone can only be held against the call's reference, and against its own other launches."""
        config = _found(self._offered, entrant)
        with _diagnosing():
            if fault := Verification(self._trials, [config]).intermittent_fault(config):
                raise Failure("wrong", fault)

    def samples(self, entrant: Any, count: int) -> list[float]:
        launch = partial(self._trials.launch, _found(self._offered, entrant))
        with _diagnosing():
            return self._timer.samples(launch, self._trials.rewind, count)

    def conclude(
        self, trials: list[Trial], budget: tuple[int | None, float | None], history: list[Precedent]
    ) -> dict[str, Any] | None:
        """The decorator's own tuning, on new tensors. It gives a `Verdict`'s fields, or None for an empty batch."""
        started, journal, search = time.monotonic(), self._journal, None
        del self._trials, self._offered
        call, offered = rebuilt(self._archive, self._torch_device, self._seed)
        call.on_launch = lambda config: journal.write(Entry(launching=record_of(config)))
        tried = {_found(offered, trial.config): trial for trial in trials}
        if space := offered.space:
            own = header_of(self._archive).space or SearchBudget()
            space.trials, space.seconds = budget if any(budget) else (own.trials, own.seconds)
            search = partial(_ResumedSearch, tried, journal, offered, self._device, history)
        with _diagnosing():
            ran = [config for config, trial in tried.items() if trial.status == "ok"]
            on_gpu = self._torch_device.type == "cuda"
            outcome = tune(call, ran, on_gpu, search=search, if_no_winner=lambda _, tried: self._note_failures(tried))
        if outcome is None:
            return None
        self._note_failures(outcome.tried)
        return {
            "ranked": [(record_of(timed.config), timed.time_us) for timed in outcome.ranked],
            "doubt": outcome.doubt,
            "method": outcome.method,
            "disturbances": self.disturbances(time.monotonic() - started),
        }

    def _note_failures(self, tried: dict[Any, Trial]) -> None:
        for config, trial in tried.items():
            if trial.status != "ok":
                self._journal.write(Entry(trial=trial.model_copy(update={"config": record_of(config)})))


class _ResumedSearch(SpaceSearch):
    """It goes on from a job's stored trials, and hands each new one to the worker at once."""

    def __init__(
        self,
        earlier: dict[Any, Trial],
        journal: Journal,
        candidates: Candidates,
        device: Device,
        history: list[Precedent],
        trials: Trials,
    ) -> None:
        super().__init__(trials, candidates, device, history)
        self.tried, self._journal, self._told = dict(earlier), journal, dict(earlier)
        self._started -= max((trial.elapsed_s for trial in earlier.values()), default=0.0)
        self._queue = deque(config for config in self._queue if config not in earlier)

    def _end_one(self, until: float) -> bool:
        self._journal.write(Entry())
        has_ended_one = super()._end_one(until)
        for config, trial in self.tried.items():
            if self._told.get(config) is not trial:
                self._told[config] = trial
                self._journal.write(Entry(trial=trial))
        return has_ended_one


def _found(candidates: Candidates, record: Config) -> Any:
    if (config := candidates.find(record)) is None:
        raise TaskFailed(f"the recorded call is damaged: it lists {record}, and holds no such config")
    return config


@contextmanager
def _diagnosing() -> Iterator[None]:
    try:
        yield
    except WarptuneError:
        raise
    except Exception as error:
        raise failure_of(error) from error
