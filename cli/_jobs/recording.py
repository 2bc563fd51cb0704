"""A recording as the user reads it, and as jobs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from warptune._format import format_fields
from warptune._recordings import ListedCall, Manifest, read_call, read_manifest
from warptune.cli._backend import Backend
from warptune.cli._jobs.shares import budget_of, shares_of
from warptune.cli._output import Output, tell
from warptune.errors import InvalidInput, unknown_name
from warptune.records import Job, Problem, RecordedJobRequest


def open_recording(folder: Path, kernel: str | None) -> Manifest:
    """With `kernel`, only what is of that one. All of it is checked, so that a damaged one starts no job."""
    manifest = read_manifest(folder)
    if kernel is not None:
        if kernel not in (known := {*manifest.problems, *(call.kernel for call in manifest.calls)}):
            raise InvalidInput(f"{folder}: {unknown_name('kernel', kernel, known)}", "kernel")
        manifest = Manifest(
            calls=[call for call in manifest.calls if call.kernel == kernel],
            problems={name: listed for name, listed in manifest.problems.items() if name == kernel},
            skipped=[each for each in manifest.skipped if each.kernel == kernel],
        )
    for call in manifest.calls:
        read_call(folder, call)
    return manifest


def problems_of(manifest: Manifest) -> dict[str, list[Problem]]:
    """Those that are tuned."""
    problems: dict[str, list[Problem]] = {}
    for share in shares_of(manifest.problems):
        problems.setdefault(share.kernel, []).append(share.problem)
    for call in manifest.calls:
        problems.setdefault(call.kernel, []).append(call.problem)
    return problems


def show_recording(out: Output, manifest: Manifest) -> None:
    if shares := shares_of(manifest.problems):
        rows = [[name, f"{time:.1%}", f"{budget:.0%}", format_fields(each)] for name, each, time, budget in shares]
        out.table(["kernel", ">time", ">budget", "problem"], rows)
    if rows := [[call.kernel, format_fields(call.problem)] for call in manifest.calls]:
        out.table(["kernel", "problem"], rows)
    show_skipped(manifest)


def show_skipped(manifest: Manifest) -> None:
    for (kernel, reason), keys in Counter((each.kernel, each.reason) for each in manifest.skipped).items():
        tell(f"Not recorded: {kernel}{f' ({keys:,} keys)' if keys > 1 else ''}: {reason}")


def submits_of(backend: Backend, folder: Path, manifest: Manifest, **options: Any) -> Iterator[Callable[..., Job]]:
    """Sends the calls, and gives for each job a function that queues it on a device."""
    alike: defaultdict[tuple[str, float], list[Problem]] = defaultdict(list)
    for share in shares_of(manifest.problems):
        alike[share.kernel, share.of_budget].append(share.problem)
    for (kernel, of_budget), problems in alike.items():
        budget = budget_of(of_budget, options.get("trials"), options.get("seconds"))
        yield partial(backend.tune, kernel, problems, **options | budget)
    # Ranks that prune differently make several calls for one key, and a job has a key once.
    seen: Counter[object] = Counter()
    jobs: defaultdict[tuple[str, int], list[ListedCall]] = defaultdict(list)
    for call in manifest.calls:
        seen[key := (call.kernel, frozenset(call.problem.items()))] += 1
        jobs[call.kernel, seen[key]].append(call)
    for calls in jobs.values():
        try:
            request = RecordedJobRequest(calls=[call.digest for call in calls], **options)
        except ValidationError as error:
            raise InvalidInput("{loc[0]}: {msg}".format_map(error.errors()[0])) from None
        for call in calls:
            backend.store_call(read_call(folder, call))
        yield partial(_submit, backend, request)


def _submit(backend: Backend, request: RecordedJobRequest, device: str | None) -> Job:
    return backend.tune_calls(request.model_copy(update={"device": device}))
