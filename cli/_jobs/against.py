"""`bench --against`: races two versions of a kernel on this machine.

Their modules may have the same names, so each version has a child process of its own. The two take turns on the GPU.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from warptune._format import count, format_fields, format_ratio, format_time
from warptune.cli._jobs.report import problem_labeller
from warptune.cli._output import Cell, Output, device_label, tell, verdict_text
from warptune.errors import InvalidInput, WarptuneError
from warptune.records import INTERPRETER, Config, KernelInfo, Problem, Verdict
from warptune.tuner.process import platform
from warptune.tuner.process.child import Child, Failure, first_ready

_LOAD_S, _RUN_S = 600.0, 140.0
_ROUNDS, _SLOW_ROUNDS, _SLOW_US = 21, 9, 20_000
_TURN_US = 3_000


class Entry(BaseModel):
    """One version's part in a race."""

    config: Config
    match: str
    fingerprint: str
    time_us: float = 0.0
    spread: float = 0.0


class Race(BaseModel):
    problem: Problem
    verdict: Verdict
    speedup: float  # The old time over the new.
    noise: float
    old: Entry
    new: Entry


class Setup(NamedTuple):
    """What both versions share. `environment` says where the winners are."""

    kernel: str
    seed: int
    timeout_s: float | None
    environment: dict[str, str]


class _Host:
    """In a version's child. Triton is imported only once it is known whether it has to interpret."""

    def __init__(self, setup: Setup, sources: Sequence[str]) -> None:
        self._setup, self._sources = setup, sources

    def call(self, method: str, *arguments: object) -> object:
        try:
            return getattr(self if hasattr(self, method) else self._runner, method)(*arguments)
        except InvalidInput as error:  # Raised, it would reach the parent as a failure of the work.
            return error

    def start(self) -> str:
        os.environ.update(self._setup.environment)
        on_gpu = platform.gpu_count() > 0
        platform.use_interpreter(not on_gpu)
        import torch

        from warptune.kernels.core.launching import device_of
        from warptune.kernels.core.registry import Registry, file_of
        from warptune.tuner.measure.runner import Runner

        # As for a script. Otherwise the other version's neighbours, in the current folder, would hide this one's.
        if file := file_of(self._sources[0]):
            sys.path.insert(0, str(file.parent))
        registry = Registry(self._sources)
        self._kernel = registry.get(self._setup.kernel)
        self._device = device_of(torch.empty(0, device="cuda" if on_gpu else "cpu"))
        self._runner = Runner(registry, self._device, 0 if on_gpu else None)
        return self._device.name

    def describe(self) -> KernelInfo:
        from warptune.kernels.core.describe import describe

        return describe(self._kernel)

    def enter(self, fields: Problem, given: Config | None) -> Entry:
        from warptune.kernels.core.admission import admit
        from warptune.kernels.core.fingerprint import fingerprint
        from warptune.kernels.core.problems import parse_problem
        from warptune.kernels.core.space import Space
        from warptune.runtime.lookup.resolver import configs

        kernel, device = self._kernel, self._device
        admit(kernel, problem := parse_problem(kernel, fields), device)
        if given is None:
            answer = configs().answer(kernel, fields, device)[1]
            config, match = answer.config, str(answer.match)
        else:
            config, match = Space(kernel, problem, device).complete(given), "given"
        self._runner.load(kernel.name, fields, self._setup.seed, for_result=True)
        return Entry(config=config, match=match, fingerprint=fingerprint(kernel, problem, config))


class Version:
    """A version's child, as the race sees it. Its errors say which version is at fault."""

    def __init__(self, age: str, setup: Setup, sources: Sequence[str]) -> None:
        self._title, self.run_s = f"the {age} version, {sources[0]}", setup.timeout_s or _RUN_S
        self.child = Child(lambda: _Host(setup, sources), "running")

    def kernel(self, name: str) -> KernelInfo:
        described: KernelInfo = self.call(_LOAD_S, "describe")
        return described

    def call(self, allowed_s: float, method: str, *arguments: object) -> Any:
        self.child.send(allowed_s, "call", method, *arguments)
        return self.reply()

    def reply(self) -> Any:
        first_ready([self.child], None)
        try:
            return self.child.receive()
        except Failure as failure:
            raise WarptuneError(f"{self._title}, failed ({failure.status}): {failure.detail}") from None
        except InvalidInput as error:
            raise InvalidInput(f"{self._title}: {error}") from None
        except WarptuneError as error:
            raise WarptuneError(f"{self._title}: {error}") from None


class Versions(NamedTuple):
    old: Version
    new: Version
    device: str


@contextmanager
def started(setup: Setup, sources: Sequence[str], against: Path) -> Iterator[Versions]:
    """`against` takes the place of the first of `sources`."""
    platform.require_triton()
    os.environ.update(platform.SINGLE_THREADED)
    import torch  # noqa: F401 (once for both children)

    old, new = Version("old", setup, [str(against.absolute()), *sources[1:]]), Version("new", setup, sources)
    with ExitStack() as stack:
        for version in (old, new):
            stack.callback(version.child.kill)
            version.child.send(_LOAD_S, "call", "start")
        old.reply()
        yield Versions(old, new, new.reply())


def race(versions: Versions, problem: Problem, config: Config | None, seed: int) -> Race:
    """Each version runs its own best config, and is verified against its own reference before and after."""
    from warptune.db.reports.compare import LEAST_NOISE
    from warptune.tuner.measure.timer import Timing, time_in_rounds

    entries: dict[Version, Entry] = {
        version: version.call(_LOAD_S, "enter", problem, config) for version in (versions.old, versions.new)
    }

    def run(version: Version, method: str, *arguments: object) -> Any:
        return version.call(version.run_s, method, entries[version].config, *arguments)

    for version in entries:
        run(version, "verify")
    slowest_us = max(run(version, "samples", 1)[0] for version in entries)
    is_slow = slowest_us > _SLOW_US or versions.device == INTERPRETER
    rounds, per_turn = (_SLOW_ROUNDS, 1) if is_slow else (_ROUNDS, max(2, min(6, int(_TURN_US / slowest_us))))
    timings = [Timing(version) for version in entries]
    time_in_rounds(timings, rounds, lambda timing: run(timing.subject, "samples", per_turn), seed)
    for timing in timings:
        run(timing.subject, "verify")
        entries[timing.subject].time_us, entries[timing.subject].spread = timing.time_us, timing.spread or 0.0
    old, new = entries.values()
    speedup, noise = old.time_us / new.time_us, max(old.spread + new.spread, LEAST_NOISE)
    verdict: Verdict = "faster" if speedup > 1 + noise else "slower" if 1 / speedup > 1 + noise else "level"
    return Race(problem=problem, verdict=verdict, speedup=speedup, noise=noise, old=old, new=new)


def report(out: Output, kernel: str, device: str, races: list[Race]) -> None:
    """Raises if the new version is slower anywhere."""
    out.document({"kernel": kernel, "device": device, "items": races})
    shared, label = problem_labeller([each.problem for each in races])
    out.line(f"{kernel} {shared}".strip(), f" on {device_label(device)}")
    out.line()
    headings = ["problem", ">old", ">new", ">ratio", ">noise", "verdict", "config"]
    first = 0 if any(label(each.problem) for each in races) else 1
    out.table(headings[first:], [[label(each.problem), *_cells(each)][first:] for each in races])
    if all(each.old.fingerprint == each.new.fingerprint for each in races):
        tell("Both versions have the same fingerprint, so only their configs can differ.")
    if slower := [each for each in races if each.verdict == "slower"]:
        lines = [f"  {format_fields(each.problem)}: takes {format_ratio(1 / each.speedup)} as long" for each in slower]
        heading = f"the new version is slower in {len(slower):,} of {count(len(races), 'race')}:"
        raise WarptuneError("\n".join([heading, *lines]))


def _cells(each: Race) -> list[Cell]:
    old, new = (format_fields(entry.config) for entry in (each.old, each.new))
    times = [format_time(each.old.time_us), format_time(each.new.time_us), format_ratio(each.speedup)]
    return [*times, f"{each.noise:.1%}", verdict_text(each.verdict), new if old == new else f"{new} (old: {old})"]
