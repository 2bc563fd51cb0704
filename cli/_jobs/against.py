"""`bench --against`: races two versions of a kernel, or of a recording's calls, on this machine.

Their modules may have the same names, so each version has a child process of its own. The two take turns on the GPU.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from warptune._format import count, format_fields, format_ratio, format_time
from warptune._recordings import ListedCall, header_of, read_call
from warptune.cli._jobs.recording import open_recording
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
    kernel: str
    problem: Problem
    verdict: Verdict
    speedup: float  # The old time over the new.
    noise: float
    old: Entry
    new: Entry


class Setup(NamedTuple):
    """What both versions share. `environment` says where the winners are."""

    seed: int
    timeout_s: float | None
    environment: dict[str, str]


class _Host:
    """In a version's child. Triton is imported only once it is known whether it has to interpret."""

    _runner: Any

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

        self._device = device_of(torch.empty(0, device="cuda" if on_gpu else "cpu"))
        self._gpu = 0 if on_gpu else None
        return self._device.name


class _KernelsHost(_Host):
    def start(self) -> str:
        device = super().start()
        from warptune.kernels.core.registry import Registry, file_of
        from warptune.tuner.measure.runner import Runner

        # As for a script. Otherwise the other version's neighbours, in the current folder, would hide this one's.
        if file := file_of(self._sources[0]):
            sys.path.insert(0, str(file.parent))
        self._registry = Registry(self._sources)
        self._runner = Runner(self._registry, self._device, self._gpu)
        return device

    def describe(self, name: str) -> KernelInfo:
        from warptune.kernels.core.describe import describe

        return describe(self._registry.get(name))

    def enter(self, name: str, fields: Problem, given: Config | None) -> Entry:
        from warptune.kernels.core.admission import admit
        from warptune.kernels.core.fingerprint import fingerprint
        from warptune.kernels.core.problems import parse_problem
        from warptune.kernels.core.space import Space
        from warptune.runtime.lookup.resolver import configs

        kernel, device = self._registry.get(name), self._device
        admit(kernel, problem := parse_problem(kernel, fields), device)
        if given is None:
            answer = configs().answer(kernel, fields, device)[1]
            config, match = answer.config, str(answer.match)
        else:
            config, match = Space(kernel, problem, device).complete(given), "given"
        self._runner.load(kernel.name, fields, self._setup.seed, for_result=True)
        return Entry(config=config, match=match, fingerprint=fingerprint(kernel, problem, config))


class _RecordingHost(_Host):
    def enter(self, name: str, fields: Problem, listed: ListedCall) -> Entry:
        """An edited kernel has no winner yet, so it takes that of its earlier version."""
        from warptune.kernels.core.registry import Registry
        from warptune.kernels.lookup.rank import precedence
        from warptune.runtime.lookup.sources import source
        from warptune.runtime.recording.children import RecordedRunner
        from warptune.runtime.recording.journal import Journal

        fingerprint = header_of(archive := read_call(Path(self._sources[0]), listed)).fingerprint
        self._runner = RecordedRunner(archive, Registry(()), self._device, self._gpu, Journal())
        self._runner.load(name, fields, self._setup.seed)
        winners = sorted(source().results(name, self._device.name, fields) or (), key=precedence, reverse=True)
        own = [each.config for each in winners if each.provenance.fingerprint == fingerprint]
        config = self._runner.first_that_fits(preferred := own + [each.config for each in winners])
        match = "exact" if config in own else "stale" if config in preferred else "default"
        return Entry(config=config, match=match, fingerprint=fingerprint)


class Version:
    """A version's child, as the race sees it. Its errors say which version is at fault."""

    def __init__(self, age: str, host: type[_Host], setup: Setup, sources: Sequence[str]) -> None:
        self._title, self.run_s = f"the {age} version, {sources[0]}", setup.timeout_s or _RUN_S
        self.child = Child(lambda: host(setup, sources), "running")

    def kernel(self, name: str) -> KernelInfo:
        described: KernelInfo = self.call(_LOAD_S, "describe", name)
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
def started(
    setup: Setup, sources: Sequence[str], against: Path, host: type[_Host] = _KernelsHost
) -> Iterator[Versions]:
    """`against` takes the place of the first of `sources`."""
    platform.require_triton()
    os.environ.update(platform.SINGLE_THREADED)
    import torch  # noqa: F401 (once for both children)

    old, new = (
        Version("old", host, setup, [str(against.absolute()), *sources[1:]]),
        Version("new", host, setup, sources),
    )
    with ExitStack() as stack:
        for version in (old, new):
            stack.callback(version.child.kill)
            version.child.send(_LOAD_S, "call", "start")
        old.reply()
        yield Versions(old, new, new.reply())


def race_recordings(setup: Setup, new: Path, old: Path, kernel: str | None) -> tuple[str, list[Race]]:
    """The device, and a race for each call that both have."""
    pairs = paired_calls(new, old, kernel)
    with started(setup, [str(new)], old, _RecordingHost) as versions:
        return versions.device, [race(versions, pair[1].kernel, pair[1].problem, pair, setup.seed) for pair in pairs]


def paired_calls(new: Path, old: Path, kernel: str | None) -> list[tuple[ListedCall, ListedCall]]:
    """The old call first."""
    ours, theirs, pairs = _calls_in(new, kernel), _calls_in(old, kernel), []
    for key, calls in ours.items():
        # A key may have several calls, as where a function makes kernels of one name. Unchanged ones pair up first.
        rivals = theirs.get(key, {})
        pairs += [(rivals.pop(each), calls.pop(each)) for each in [*calls] if each in rivals]
        pairs += [(rivals.pop(one), calls.pop(other)) for one, other in [*zip(rivals, calls, strict=False)]]
    for folder, unpaired in (new, ours), (old, theirs):
        for call in (call for calls in unpaired.values() for call in calls.values()):
            tell(f"Only {folder} has {call.kernel} {format_fields(call.problem)}")
    if not pairs:
        raise InvalidInput(f"{new} and {old} have no autotuned call in common", "against")
    return pairs


def _calls_in(folder: Path, kernel: str | None) -> dict[object, dict[str, ListedCall]]:
    """By kernel and key, and then by fingerprint."""
    calls: dict[object, dict[str, ListedCall]] = defaultdict(dict)
    for call in open_recording(folder, kernel).calls:
        calls[call.kernel, frozenset(call.problem.items())][header_of(read_call(folder, call)).fingerprint] = call
    return calls


def race(versions: Versions, kernel: str, problem: Problem, given: tuple[object, object], seed: int) -> Race:
    """Each version runs its own best config, and is verified against its own reference before and after.

    `given` is for the old host and the new: a config to run instead, or a recorded call.
    """
    from warptune.db.reports.compare import LEAST_NOISE
    from warptune.tuner.measure.timer import Timing, time_in_rounds

    entries: dict[Version, Entry] = {
        version: version.call(_LOAD_S, "enter", kernel, problem, own)
        for version, own in zip((versions.old, versions.new), given, strict=True)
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
    return Race(kernel=kernel, problem=problem, verdict=verdict, speedup=speedup, noise=noise, old=old, new=new)


def report(out: Output, kernel: str | None, device: str, races: list[Race]) -> None:
    """Raises if the new version is slower anywhere."""
    out.document({"kernel": kernel, "device": device, "items": races})
    for place, name in enumerate(dict.fromkeys(each.kernel for each in races)):
        if place:
            out.line()
        _show(out, name, device, [each for each in races if each.kernel == name])
    if all(each.old.fingerprint == each.new.fingerprint for each in races):
        tell("Both versions have the same fingerprint, so only their configs can differ.")
    if slower := [each for each in races if each.verdict == "slower"]:
        lines = [
            f"  {'' if kernel else f'{each.kernel} '}{format_fields(each.problem)}: "
            f"takes {format_ratio(1 / each.speedup)} as long"
            for each in slower
        ]
        heading = f"the new version is slower in {len(slower):,} of {count(len(races), 'race')}:"
        raise WarptuneError("\n".join([heading, *lines]))


def _show(out: Output, kernel: str, device: str, races: list[Race]) -> None:
    shared, label = problem_labeller([each.problem for each in races])
    out.line(f"{kernel} {shared}".strip(), f" on {device_label(device)}")
    out.line()
    headings = ["problem", ">old", ">new", ">ratio", ">noise", "verdict", "config"]
    first = 0 if any(label(each.problem) for each in races) else 1
    out.table(headings[first:], [[label(each.problem), *_cells(each)][first:] for each in races])


def _cells(each: Race) -> list[Cell]:
    old, new = (format_fields(entry.config) for entry in (each.old, each.new))
    times = [format_time(each.old.time_us), format_time(each.new.time_us), format_ratio(each.speedup)]
    return [*times, f"{each.noise:.1%}", verdict_text(each.verdict), new if old == new else f"{new} (old: {old})"]
