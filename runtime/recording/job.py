"""Tunes one recorded call, in a worker. It reads the call's header, and leaves all else to children of its own."""

import ctypes
import math
import mmap
import time
from collections.abc import Generator, Iterator
from functools import partial

import triton
from pydantic import BaseModel

from warptune._format import format_fields
from warptune._recordings import CallHeader, header_of
from warptune.records import Config, Finalist, Result, Trial
from warptune.runtime.recording.children import RecordedBuilder, RecordedRunner
from warptune.tuner.measure.diagnosis import LONGEST_DETAIL
from warptune.tuner.measure.final_round import provenance
from warptune.tuner.pipeline import Deadlines, TrialMaker
from warptune.tuner.process.child import Failure
from warptune.tuner.process.pool import ProcessPool
from warptune.tuner.search.plain import PlainSpace
from warptune.tuner.task import Task, TaskFailed
from warptune.tuner.tune import listed_trials, searched_trials, why_none_passed

# More than so many in the final round are no longer the configs' fault.
_MOST_LATE_FAULTS = 8
_MOST_RUNNERS_UP, _MOST_NOTES = 3, 20
_MADE_UP_DATA = "Its floats are drawn anew. If the kernel needs the real ones, record with --all-values"


class Verdict(BaseModel):
    """Of a final round. Configs go by their places among its entrants."""

    ranked: list[tuple[int, float]]
    wrong: dict[int, str]
    unfit: dict[int, str]
    doubt: str | None
    method: str
    disturbances: list[str]


class _Launches:
    """In memory that the runner shares, so that a crash or a hang can be laid to a config."""

    def __init__(self) -> None:
        self._shared = (ctypes.c_int64 * 2).from_buffer(mmap.mmap(-1, 16))

    def note(self, place: int) -> None:
        self._shared[:] = [self._shared[0] + 1, place]

    @property
    def latest(self) -> tuple[int, int]:
        """How many there were, and the last one's config."""
        return self._shared[0], self._shared[1]


def tune(task: Task, own_pool: ProcessPool) -> Iterator[Trial | Result]:
    header, launches = header_of(archive := task.recorded_call or b""), _Launches()
    builder = partial(RecordedBuilder, archive, own_pool.device)
    runner = partial(RecordedRunner, archive, own_pool.registry, own_pool.device, own_pool.gpu, launches.note)

    def make_trial(config: Config, outcome: float | Failure) -> Trial:
        if not isinstance(outcome, Failure):
            return Trial(problem=task.problem, config=config, status="ok", time_us=outcome)
        detail = outcome.detail[:LONGEST_DETAIL]
        return Trial(
            problem=task.problem, config=config, status=outcome.status, detail=detail, triton=triton.__version__
        )

    trials = list(task.resumed)
    with own_pool.apart(builder, runner) as pool:
        for trial in _trials(task, pool, header, make_trial):
            trials.append(trial)
            yield trial
        if not (entrants := [trial.config for trial in trials if trial.status == "ok"]):
            raise TaskFailed(why_none_passed(trials))
        verdict = yield from _final_round(task, pool, entrants, launches, make_trial)
    for place, why in verdict.wrong.items():
        yield make_trial(entrants[place], Failure("wrong", why))
    if verdict.doubt:
        raise TaskFailed(f"no config could be verified: {verdict.doubt}. {_MADE_UP_DATA}")
    yield _result(task, own_pool, header, entrants, verdict)


def _trials(task: Task, pool: ProcessPool, header: CallHeader, make_trial: TrialMaker) -> Iterator[Trial]:
    """A list is tried whole, as the program takes its winner for the best of all."""
    if (space := header.space) is None:
        return listed_trials(task.model_copy(update={"seconds": None}), pool, header.configs or [], make_trial)
    if not (task.trials or task.seconds):
        task = task.model_copy(update={"trials": space.trials, "seconds": space.seconds})
    return searched_trials(task, pool, PlainSpace(space.parts, pool.device, header.configs).search(task), make_trial)


def _final_round(
    task: Task, pool: ProcessPool, entrants: list[Config], launches: _Launches, make_trial: TrialMaker
) -> Generator[Trial, None, Verdict]:
    """A config that crashes or hangs only now is taken out of `entrants`, and the round starts again."""
    for faults in range(_MOST_LATE_FAULTS + 1):
        before = launches.latest
        try:
            reply = _while_it_launches(task, pool, entrants, launches)
        except Failure as failure:
            is_unexplained = launches.latest == before or failure.status == "out_of_resources"
            if is_unexplained or len(entrants) == 1 or faults == _MOST_LATE_FAULTS:
                raise TaskFailed(f"the configs could not be verified ({failure.status}): {failure.detail}") from None
            pool.runner.kill()
            yield make_trial(entrants.pop(launches.latest[1]), failure)
        else:
            break
    if reply is None:
        raise TaskFailed("the recorded call was an empty batch, which tells nothing. Record a call with data")
    return Verdict.model_validate(reply)


def _while_it_launches(task: Task, pool: ProcessPool, entrants: list[Config], launches: _Launches) -> object:
    """The runner's deadline counts from its latest launch."""
    allowed_s, seen = Deadlines(task, pool).unbuilt_run_s, launches.latest
    while not pool.runner_ready(task):
        pool.next_reply()
    pool.runner.send(allowed_s, "final_round", entrants)
    while pool.next_reply(time.monotonic() + min(1.0, allowed_s / 4)) is None:
        if seen != (seen := launches.latest):
            pool.runner.deadline = time.monotonic() + allowed_s
    return pool.runner.receive()


def _result(task: Task, pool: ProcessPool, header: CallHeader, entrants: list[Config], verdict: Verdict) -> Result:
    if not 0 < verdict.ranked[0][1] < math.inf:
        raise TaskFailed(f"its do_bench gave {verdict.ranked[0][1]} µs, which is no time")
    best, *others = (Finalist(config=entrants[place], time_us=us) for place, us in verdict.ranked if us < math.inf)
    origin = provenance(pool, header.fingerprint, verdict.disturbances, None)
    notes = [f"{format_fields(entrants[place])} was dropped: {why[:500]}" for place, why in verdict.unfit.items()]
    if header.zeros:
        notes.insert(0, f"It answers only while these are zero, as they were in its checks: {', '.join(header.zeros)}")
    if header.triton != triton.__version__:
        notes.insert(0, f"it was recorded with Triton {header.triton}, and answers programs with {triton.__version__}")
    return Result(
        kernel=task.kernel,
        problem=task.problem,
        device=pool.device.name,
        config=best.config,
        time_us=best.time_us,
        provenance=origin.model_copy(update={"verified": header.verified, "timing": verdict.method}),
        source="tuned",
        runners_up=others[:_MOST_RUNNERS_UP],
        notes=notes[:_MOST_NOTES],
    )
