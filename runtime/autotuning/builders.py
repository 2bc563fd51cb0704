"""Builds a search's configs in forked processes, which leave the binaries in Triton's cache.

A list's builds run on threads, which would not do here. A space holds configs that take minutes to build, and a thread
cannot be stopped. Threads would also keep the GIL from the search and the timer. The children never touch the GPU.
"""

import gc
import math
import statistics
import time
from functools import partial
from typing import Any, NamedTuple

import triton
from triton.runtime.cache import triton_key

from warptune.records import Config, Device
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.trials import Trials
from warptune.tuner.compile import Build, become_builder, compiled_by, timed_build
from warptune.tuner.process.child import Child, Failure, first_ready

LONGEST_BUILD_S = 300.0
# Once a config runs, a build may take the longest of these: seconds, times the median build, times the best config's.
_LEAST_S, _TIMES_MEDIAN, _TIMES_BEST = 5.0, 8, 4
_FEWEST_FOR_MEDIAN = 3


class Built(NamedTuple):
    record: Config
    outcome: Build | Failure | None  # None if the caller's process must build it


class Builders:
    def __init__(self, trials: Trials, candidates: Candidates, device: Device, count: int) -> None:
        self._trials, self._candidates = trials, candidates
        triton_key()  # a hash of all of Triton, which each child would make again
        self._children = [Child(partial(_Builder, trials.call, candidates, device), "building") for _ in range(count)]
        self._started: dict[Child, tuple[Config, float]] = {}
        self._seconds: list[float] = []  # of the builds that were not in the cache

    @property
    def under_way(self) -> list[Config]:
        return [record for record, _ in self._started.values()]

    @property
    def has_room(self) -> bool:
        return len(self._started) < len(self._children)

    def start(self, record: Config) -> None:
        """A config's hook may use the GPU, so it runs here, and the child is told what it made of the descriptors."""
        self._trials.run_hook(self._candidates.find(record))
        descriptors = self._trials.call.descriptors().items()
        fields = {name: {key: each for key, each in vars(one).items() if key != "base"} for name, one in descriptors}
        self._trials.restore()
        child = next(child for child in self._children if child not in self._started)
        child.send(LONGEST_BUILD_S, "build", record, fields)
        self._started[child] = record, time.monotonic()

    def next(self, until: float, best_build_s: float | None) -> Built | None:
        """The next build to end, or None once `until` has passed. `best_build_s` is None while no config has run."""
        allowed_s = LONGEST_BUILD_S
        if best_build_s is not None and len(self._seconds) >= _FEWEST_FOR_MEDIAN:
            allowed_s = max(_LEAST_S, _TIMES_MEDIAN * statistics.median(self._seconds), _TIMES_BEST * best_build_s)
        for each, (_, started) in self._started.items():
            each.deadline = started + allowed_s
        if (child := first_ready(self._started, None, until if self._started else -math.inf)) is None:
            return None
        record, started = self._started.pop(child)
        try:
            build, was_cached = child.receive()
        except Failure as failure:
            too_slow = Failure("timeout", f"its build was stopped after {time.monotonic() - started:.0f} s")
            return Built(record, too_slow if failure.status == "timeout" else failure)
        if build and not was_cached:
            self._seconds.append(build.compile_s)
        return Built(record, build)

    def stop(self) -> None:
        """Drops what is under way. A later `start` forks again."""
        self._started.clear()
        for child in self._children:
            child.kill()


class _Builder:
    """Runs in a child."""

    def __init__(self, call: KernelCall, candidates: Candidates, device: Device) -> None:
        self._call, self._candidates, self._device = call, candidates, device
        gc.freeze()  # Collecting the parent's garbage could call CUDA.
        become_builder()

    def build(self, record: Config, descriptors: dict[str, dict[str, Any]]) -> tuple[Build | None, bool]:
        for name, descriptor in self._call.descriptors().items():
            vars(descriptor).update(descriptors[name])
        hits: list[bool] = []
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        build = partial(self._call.build, self._candidates.find(record))
        return timed_build(partial(compiled_by, build, self._call.tuner.base_fn.__name__, self._device)), all(hits)
