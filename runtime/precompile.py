"""Builds what many problems need on all cores, each distinct build once, and leaves it in Triton's cache.

Looking up thousands of sizes is Python's work, so threads would not help. Forked children have this process's results,
kernels and epilogues, and never touch its GPU. They are only a head start: what fails in one is done again here.
"""

import gc
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import triton
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager, triton_key
from triton.runtime.jit import JITFunction

from warptune.errors import WarptuneError
from warptune.kernels.core.launching import standing_in_for
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.targets import target_of
from warptune.kernels.core.tensors import as_tuple, without_data
from warptune.records import Answer, Device
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.lookup.sources import log
from warptune.tuner.compile import StandInDriver, build_host_stub
from warptune.tuner.process.child import Child, Failure, first_ready

_CHUNK = 128
_ALLOWED_S = 120.0

Lookups = Sequence[Callable[[], Answer]]


class _Launch(NamedTuple):
    """Launches that differ to Triton's launcher may share an entry of its cache, as all widths of a tile do."""

    specialisation: str
    build: str


def launch_without_data(answer: Answer, device: Device) -> None:
    """A dry run: the caller has diverted Triton's launches."""
    kernel = registry().get(answer.kernel)
    problem = parse_problem(kernel, answer.problem)
    inputs, out = without_data(kernel, problem)
    with standing_in_for(device):
        kernel.launch(problem, answer.config, out, *as_tuple(kernel.prepare(problem, answer.config, *inputs)))


def precompile(ranges: Sequence[Lookups], device: Device, load: Callable[[Answer], None]) -> list[Answer]:
    """Calls `load`, once the builds are there, for enough of the answers to cover every specialisation."""
    import joblib  # Slow to import.

    triton_key()  # It hashes all of Triton, which each child would do again.
    starts = [(start, lookups) for lookups in ranges for start in range(0, len(lookups), _CHUNK)]
    chunks = [lookups[start : start + _CHUNK] for start, lookups in starts]
    # Most builds are for a range's first sizes, and one that is found late leaves the other cores idle.
    order = sorted(range(len(chunks)), key=lambda number: starts[number][0])
    children = [Child(lambda: _Helper(chunks, device), "building") for _ in range(joblib.cpu_count())]
    try:
        return _Schedule(chunks, order, load).run(children)
    finally:
        for child in children:
            child.kill()


class _Schedule:
    def __init__(self, chunks: Sequence[Lookups], order: list[int], load: Callable[[Answer], None]) -> None:
        self._chunks, self._load = chunks, load
        # Builds join at the front, as they take the longest.
        self._jobs: deque[tuple[Any, ...]] = deque(("survey", number) for number in order)
        self._answers: dict[int, list[Answer]] = {}
        self._seen: set[_Launch] = set()
        self._queued: set[str] = set()
        self._built: set[str] = set()
        self._unloaded: list[tuple[Answer, set[str]]] = []
        self._has_warned = False

    def run(self, children: list[Child]) -> list[Answer]:
        running: dict[Child, tuple[Any, ...]] = {}
        while self._jobs or running or self._unloaded:
            for child in children:
                if self._jobs and child not in running:
                    running[child] = self._jobs.popleft()
                    child.send(_ALLOWED_S, *running[child])
            # One load at a time, so that no child waits long for its next job.
            loaded = self._load_one()
            while running and (ready := first_ready(running, None, 0.0 if loaded else float("inf"))):
                self._collect(ready, *running.pop(ready))
                loaded = True
        return [answer for number in sorted(self._answers) for answer in self._answers[number]]

    def _load_one(self) -> bool:
        for place, (answer, builds) in enumerate(self._unloaded):
            if builds <= self._built:
                del self._unloaded[place]
                self._load(answer)
                return True
        return False

    def _collect(self, child: Child, method: str, subject: Any, *_: object) -> None:
        reply = None
        try:
            reply = child.receive()
        except (Failure, WarptuneError) as error:
            if method == "survey":  # First, as an invalid size is the caller's error and needs no warning.
                self._answers[subject] = [look_up().model_copy(deep=True) for look_up in self._chunks[subject]]
                self._unloaded += [(answer, set()) for answer in self._answers[subject]]
            if not self._has_warned:
                log.warning("warmup is slower, as it repeats on one core what failed in a child: %s", error)
            self._has_warned = True
        if method == "build":
            self._built.add(subject)
        elif reply is not None:
            self._answers[subject], new = reply
            for answer, launches in new:
                self._note(answer, launches)

    def _note(self, answer: Answer, launches: list[_Launch]) -> None:
        if not self._seen.issuperset(launches):
            self._seen.update(launches)
            self._unloaded.append((answer, builds := {launch.build for launch in launches}))
            self._jobs.extendleft(("build", build, answer) for build in builds - self._queued)
            self._queued |= builds


class _CacheKey(Exception):
    """Stops `triton.compile` where it has worked out its key."""


def _raise_key(key: str) -> NoReturn:
    raise _CacheKey(key)


class _Helper:
    """Runs in a child, so nothing that it patches is put back."""

    def __init__(self, chunks: Sequence[Lookups], device: Device) -> None:
        gc.freeze()  # Collecting the parent's garbage could free its GPU memory, and would copy all its pages.
        self._chunks, self._device = chunks, device
        self._known: dict[object, _Launch] = {}
        self._launches: list[_Launch] = []
        self._wanted: str | None = None
        self._run = JITFunction.run
        JITFunction.run = lambda function, /, *arguments, **options: self._divert(function, arguments, options)
        driver.set_active(StandInDriver(target_of(device)))

    def survey(self, number: int) -> tuple[list[Answer], list[tuple[Answer, list[_Launch]]]]:
        """A chunk's answers, and those of them with a launch that this child had not seen."""
        answers, new = [look_up() for look_up in self._chunks[number]], []
        for answer in answers:
            self._wanted, self._launches, before = None, [], len(self._known)
            launch_without_data(answer, self._device)
            if len(self._known) > before:
                new.append((answer, self._launches))
        return answers, new

    def build(self, build: str, answer: Answer) -> None:
        self._wanted = build
        launch_without_data(answer, self._device)

    def _divert(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        options = {name: value for name, value in options.items() if name not in ("grid", "warmup")}
        *_, bind = function.device_caches[driver.active.get_current_device()]
        _, specialisation, others = bind(*arguments, **options)
        if (launch := self._known.get(key := (id(function), tuple(specialisation), str(others)))) is None:
            launch = self._known[key] = _Launch(str(key), self._key_of(function, arguments, options))
        self._launches.append(launch)
        if launch.build == self._wanted:
            build_host_stub(self._run(function, *arguments, grid=None, warmup=True, **options))

    def _key_of(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
        usual, triton.knobs.cache.manager_class = triton.knobs.cache.manager_class, _raise_key
        try:
            binary = self._run(function, *arguments, grid=None, warmup=True, **options)
            return str(get_cache_manager(binary.hash))  # Triton asks no cache for a build that the process holds.
        except _CacheKey as stopped:
            return str(stopped)
        finally:
            triton.knobs.cache.manager_class = usual
