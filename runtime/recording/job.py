"""Tunes one recorded call, in a worker. It reads the call's header, and leaves all else to children of its own.

A list's configs are first built and run one by one, as in any job. The runner then does the decorator's own tuning: of
those that ran, or of a space. It is started again, without the config at fault, whenever one crashes or hangs it.
"""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

import triton
from pydantic import BaseModel

from warptune._recordings import CallHeader, header_of
from warptune.kernels.core.space import config_key
from warptune.records import Config, Finalist, Result, Trial
from warptune.runtime.autotuning.builders import LONGEST_BUILD_S
from warptune.runtime.autotuning.cache import MOST_RUNNERS_UP, note_on
from warptune.runtime.recording.children import RecordedBuilder, RecordedRunner
from warptune.runtime.recording.journal import Journal
from warptune.tuner.measure.diagnosis import LONGEST_DETAIL
from warptune.tuner.measure.final_round import provenance
from warptune.tuner.pipeline import Deadlines
from warptune.tuner.process.child import Failure
from warptune.tuner.process.pool import ProcessPool
from warptune.tuner.task import Task, TaskFailed
from warptune.tuner.tune import listed_trials, why_none_passed

# Of configs that had run. More than so many are no longer their own fault.
_MOST_LATE_FAULTS = 8
_POLL_S = 0.2
_MADE_UP_DATA = "Its floats are drawn anew. If the kernel needs the real ones, record with --all-values"


class Verdict(BaseModel):
    ranked: list[tuple[Config, float]]
    doubt: str | None
    method: str
    disturbances: list[str]


def tune(task: Task, own_pool: ProcessPool) -> Iterator[Trial | Result]:
    header, journal = header_of(archive := task.recorded_call or b""), Journal()
    builder = partial(RecordedBuilder, archive, own_pool.device)
    runner = partial(RecordedRunner, archive, own_pool.registry, own_pool.device, own_pool.gpu, journal)
    with closing(journal), own_pool.apart(builder, runner) as pool:
        verdict = yield from _Tuning(task, pool, journal).trials(header)
    if verdict.doubt:
        raise TaskFailed(f"no config could be verified: {verdict.doubt}. {_MADE_UP_DATA}")
    yield _result(task, own_pool, header, verdict)


class _Tuning:
    def __init__(self, task: Task, pool: ProcessPool, journal: Journal) -> None:
        self._task, self._pool, self._journal = task, pool, journal
        self._tried = {config_key(trial.config): trial for trial in task.resumed}
        self._started = time.monotonic() - max((trial.elapsed_s for trial in task.resumed), default=0.0)
        self._launching: Config | None = None

    def trials(self, header: CallHeader) -> Generator[Trial, None, Verdict]:
        if header.space is None:  # It is tried whole, as the program takes its winner for the best of all.
            unlimited = self._task.model_copy(update={"seconds": None})
            for trial in listed_trials(unlimited, self._pool, header.configs or [], self._trial):
                yield from self._if_news(trial)
        late_faults = 0
        while True:
            if header.space is None and not any(trial.status == "ok" for trial in self._tried.values()):
                raise TaskFailed(why_none_passed([*self._tried.values()]))
            try:
                return (yield from self._conclude())
            except Failure as failure:
                self._pool.runner.kill()
                late_faults += config_key(self._launching or {}) in self._tried
                if self._launching is None or failure.status == "out_of_resources" or late_faults > _MOST_LATE_FAULTS:
                    raise TaskFailed(f"its configs could not be checked ({failure.status}): {failure.detail}") from None
                yield from self._if_news(self._trial(self._launching, failure))

    def _conclude(self) -> Generator[Trial, None, Verdict]:
        """The runner's deadline counts from its latest entry in the journal."""
        pool, task, self._launching = self._pool, self._task, None
        while not pool.runner_ready(task):
            pool.next_reply()
        self._journal.clear()
        run_s = Deadlines(task, pool).unbuilt_run_s
        budget = task.trials, task.seconds
        pool.runner.send(run_s + LONGEST_BUILD_S, "conclude", [*self._tried.values()], budget, task.history)
        has_ended = False
        while not has_ended:
            has_ended = pool.next_reply(time.monotonic() + _POLL_S) is not None
            for entry in self._journal.news():
                self._launching = entry.launching
                pool.runner.allow(run_s if entry.launching else run_s + LONGEST_BUILD_S)
                if entry.trial:
                    yield from self._if_news(entry.trial)
        if (reply := pool.runner.receive()) is None:
            raise TaskFailed("the recorded call was an empty batch, which tells nothing. Record a call with data")
        return Verdict.model_validate(reply)

    def _trial(self, config: Config, outcome: float | Failure) -> Trial:
        trial = Trial(problem={}, config=config, status="ok", elapsed_s=time.monotonic() - self._started)
        if isinstance(outcome, Failure):
            trial.status, trial.detail = outcome.status, outcome.detail
        else:
            trial.time_us = outcome
        return trial

    def _if_news(self, trial: Trial) -> Iterator[Trial]:
        """A config has one trial, and a second if it passed and has now failed."""
        earlier = self._tried.get(key := config_key(trial.config))
        if earlier is None or (earlier.status == "ok" and trial.status != "ok"):
            trial.problem, trial.detail = self._task.problem, trial.detail and trial.detail[:LONGEST_DETAIL]
            self._tried[key] = trial
            yield trial


def _result(task: Task, pool: ProcessPool, header: CallHeader, verdict: Verdict) -> Result:
    if not 0 < verdict.ranked[0][1] < math.inf:
        raise TaskFailed(f"its do_bench gave {verdict.ranked[0][1]} µs, which is no time")
    best, *others = (Finalist(config=config, time_us=us) for config, us in verdict.ranked if us < math.inf)
    origin = provenance(pool, header.fingerprint, verdict.disturbances, None)
    notes = [note_on(header.zeros)] if header.zeros else []
    if header.triton != triton.__version__:
        notes.append(f"It was recorded with Triton {header.triton}, and answers programs with {triton.__version__}")
    return Result(
        kernel=task.kernel,
        problem=task.problem,
        device=pool.device.name,
        config=best.config,
        time_us=best.time_us,
        provenance=origin.model_copy(update={"verified": header.verified, "timing": verdict.method}),
        source="tuned",
        runners_up=others[:MOST_RUNNERS_UP],
        notes=notes,
    )
