"""A recording as the user reads it, and as jobs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from warptune._format import format_fields
from warptune._recordings import ListedCall, Manifest, header_of, read_call, read_manifest
from warptune.cli._backend import Backend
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
        header_of(read_call(folder, call))
    return manifest


def problems_of(manifest: Manifest) -> dict[str, list[Problem]]:
    problems = {kernel: [each.problem for each in listed] for kernel, listed in manifest.problems.items()}
    for call in manifest.calls:
        problems.setdefault(call.kernel, []).append(call.problem)
    return problems


def show_recording(out: Output, manifest: Manifest) -> None:
    if rows := [[name, format_fields(each)] for name, listed in problems_of(manifest).items() for each in listed]:
        out.table(["kernel", "problem"], rows)
    show_skipped(manifest)


def show_skipped(manifest: Manifest) -> None:
    for (kernel, reason), keys in Counter((each.kernel, each.reason) for each in manifest.skipped).items():
        tell(f"Not recorded: {kernel}{f' ({keys:,} keys)' if keys > 1 else ''}: {reason}")


def submits_of(backend: Backend, folder: Path, manifest: Manifest, **options: Any) -> Iterator[Callable[..., Job]]:
    """Sends the calls, and gives for each job a function that queues it on a device."""
    for kernel, listed in manifest.problems.items():
        yield partial(backend.tune, kernel, [each.problem for each in listed], **options)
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
