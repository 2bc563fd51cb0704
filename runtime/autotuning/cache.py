"""The shared cache of `autotune`'s winners. Its keys must be the same in every process."""

import hashlib
import json
import math
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
import triton

from warptune._version import VERSION
from warptune.kernels.core.fingerprint import code_digest
from warptune.kernels.lookup.query import OpaqueQuery
from warptune.kernels.lookup.rank import best_of, precedence
from warptune.records import (
    LONGEST_REASON,
    MOST_PUBLISHED_TRIALS,
    Device,
    Finalist,
    NoResult,
    Problem,
    Provenance,
    Result,
    Trial,
    Tuning,
    autotuned_source,
)
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.standalone import (
    Nameless,
    Winner,
    nearest_first,
    record_of,
    scalar,
    source_digest,
    stored_name,
    stored_problem,
)
from warptune.runtime.autotuning.timing import Timed, has_own_benchmark
from warptune.runtime.autotuning.tune import Outcome
from warptune.runtime.autotuning.zeros import Zeros, unproven_zeros
from warptune.runtime.lookup.sources import source

# The number is the version of all that this file writes. The database knows the decorator's results by the word.
_FORMAT = "autotune-2"
MOST_RUNNERS_UP = 3
_MOST_NOTES = 20


def kernel_name(call: KernelCall) -> str:
    return stored_name(call.tuner.base_fn)


def problem_of(call: KernelCall) -> Problem:
    return stored_problem(call.tuner.keys, call.arguments)


def fingerprint_of(call: KernelCall, candidates: Candidates, zeros: Zeros = ()) -> str:
    """A winner stands for one kernel's code, one field of candidates and one way to check and time them."""
    tuner = call.tuner
    space = candidates.space
    hooks = [*space.values.get("pre_hook", ())] if space else [config.pre_hook for config in tuner.configs]
    hooks += [tuner.user_defined_pre_hook and tuner.pre_hook, tuner.user_defined_post_hook and tuner.post_hook]
    home = sys.modules.get(tuner.base_fn.__module__)
    code = code_digest(None, (tuner.fn, tuner.base_fn, *filter(None, hooks)), home)
    reference = call.reference and _described(call.reference, home)
    field = candidates.description
    text = json.dumps([code, field, reference, call.tolerance, *sorted(call.scratch), *_benchmark_of(tuner, home)])
    return _only_for(zeros, f"{_FORMAT}:{source_digest(tuner.fn)}:{_digest(text)}")


def _only_for(zeros: Zeros, fingerprint: str) -> str:
    head, _, rest = fingerprint.rpartition(":")
    return f"{head}:{_digest(json.dumps([rest, zeros]))}" if zeros else fingerprint


def note_on(zeros: Iterable[str]) -> str:
    return f"It answers only while these are zero, as they were in its checks: {', '.join(zeros)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _benchmark_of(tuner: Any, home: ModuleType | None) -> list[object]:
    if not has_own_benchmark(tuner):
        return []
    methods = [getattr(type(tuner), name) for name in ("_bench", "do_bench")]
    functions = [vars(tuner).get("do_bench", tuner._do_bench), *(getattr(each, "func", each) for each in methods)]
    return [*(_described(each, home) for each in functions), tuner.num_warmups, tuner.num_reps, tuner.use_cuda_graph]


def _described(value: Any, home: ModuleType | None) -> object:
    """A reference or a benchmark, or an argument that `partial` binds to one."""
    if isinstance(value, partial):
        keywords = {name: _described(each, home) for name, each in sorted(value.keywords.items())}
        return [_described(each, home) for each in (value.func, *value.args)], keywords
    if str(getattr(value, "__module__", "")).startswith("triton.") and isinstance(value, FunctionType):
        return value.__name__  # The digest leaves out Triton's own functions.
    if callable(value):
        state = {} if isinstance(value, FunctionType) else getattr(getattr(value, "__self__", value), "__dict__", {})
        settings = [(name, each) for name, each in sorted(state.items()) if isinstance(each, int | float | str)]
        return code_digest(None, (value,), home), settings
    try:
        return scalar("", value)
    except Nameless:
        return code_digest(None, (value,), home)


class CacheEntry:
    """The stored winner for one kernel, key, device and set of configs."""

    def __init__(self, call: KernelCall, candidates: Candidates, device: Device) -> None:
        self._call, self._device = call, device
        self._kernel, self._problem = kernel_name(call), problem_of(call)
        self._candidates, self._fingerprint = candidates, fingerprint_of(call, candidates)
        self.zeros = unproven_zeros(call)

    def winner(self) -> tuple[Timed, Zeros] | None:
        """One of the call's own configs with its stored time, and the arguments that must be zero for it."""
        stored = source().results(self._kernel, self._device.name, self._problem) or ()
        for zeros in dict.fromkeys([(), self.zeros]):
            fingerprints = [_only_for(zeros, self._fingerprint)]
            query = OpaqueQuery(self._kernel, self._problem, self._device, triton.__version__, fingerprints)
            answer = best_of(query, stored)
            if answer.match == "exact" and answer.result and (config := self._candidates.find(answer.result.config)):
                return Timed(config, answer.result.time_us), zeros
        return None

    def nearest(self) -> Iterator[Any]:
        """The call's configs that won for this source and a key like this one, the nearest key first."""
        fetched = vars(self._call.tuner).setdefault("warptune_winners", {})  # Once for all of a kernel's keys.
        if (device := self._device.name) not in fetched:
            stored = sorted(source().results(self._kernel, device) or (), key=precedence, reverse=True)
            digest = source_digest(self._call.tuner.fn)
            ours = [result for result in stored if autotuned_source(result) == digest]
            fetched[device] = [Winner(each.provenance.triton, each.problem, each.config) for each in ours]
        return nearest_first(fetched[device], self._problem, self._candidates.configs)

    def publish(self, outcome: Outcome, elapsed_s: float) -> None:
        """The first result for an entry keeps it, so `winner` may then give another process's."""
        # The caller's do_bench may give any figure, and a record holds only a time.
        best, *others = outcome.ranked
        if not 0 < best.time_us < math.inf:
            self.publish_failure(f"its do_bench gave {best.time_us} µs, which is no time", outcome.tried, elapsed_s)
            return
        origin = Provenance(
            device=self._device,
            triton=triton.__version__,
            fingerprint=_only_for(self.zeros, self._fingerprint),
            measured_at=datetime.now(UTC),
            torch=str(torch.__version__),
            warptune=VERSION,
            timing=outcome.method,
            verified="reference" if self._call.reference else "consensus",
        )
        runners_up = [
            Finalist(config=record_of(other.config), time_us=other.time_us)
            for other in others[:MOST_RUNNERS_UP]
            if other.time_us < math.inf
        ]
        dropped = [*outcome.wrong.items(), *outcome.unfit.items()][:_MOST_NOTES]
        notes = [f"{config} was dropped: {why[:500]}" for config, why in dropped]
        if self.zeros:
            notes.append(note_on(self.zeros))
        result = Result(
            kernel=self._kernel,
            problem=self._problem,
            device=self._device.name,
            config=record_of(best.config),
            time_us=best.time_us,
            provenance=origin,
            runners_up=runners_up,
            notes=notes,
        )
        self._publish(self._trials(outcome.tried, best.config), elapsed_s, result=result)

    def publish_failure(self, reason: str, tried: dict[Any, Trial], elapsed_s: float) -> None:
        subject = {"kernel": self._kernel, "problem": self._problem, "device": self._device}
        failure = NoResult(**subject, reason=reason[:LONGEST_REASON], ended_at=datetime.now(UTC))
        self._publish(self._trials(tried), elapsed_s, failure=failure)

    def _publish(self, trials: list[Trial], elapsed_s: float, **ending: Any) -> None:
        space = self._candidates.space
        budget = {"most_trials": space.trials, "most_seconds": space.seconds} if space else {}
        source().publish(Tuning(trials=trials, elapsed_s=elapsed_s, **ending, **budget))

    def _trials(self, tried: dict[Any, Trial], *winner: Any) -> list[Trial]:
        """The fastest, if they are more than a service takes."""
        fastest = sorted(tried, key=lambda config: (config not in winner, tried[config].time_us or math.inf))
        kept = set(fastest[:MOST_PUBLISHED_TRIALS])
        return [
            trial.model_copy(update={"config": record_of(config), "detail": trial.detail and trial.detail[:500]})
            for config, trial in tried.items()
            if config in kept
        ]
