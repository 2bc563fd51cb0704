"""What `tune`, `bench` and `wait` share: choosing problems, queueing a job for each device, and seeing them end."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from warptune._arguments import combine
from warptune._format import format_fields
from warptune.cli._backend import Backend
from warptune.cli._output import Output, tell
from warptune.cli._problem_file import read_problems
from warptune.cli._progress import follow
from warptune.cli._report import job_heading, show_failures, show_job
from warptune.errors import InvalidInput, Unavailable, WarptuneError, unknown_name
from warptune.records import Job, Problem, Scalar, Trial, device_key


@contextmanager
def chosen_problems(
    backend: Backend, kernel: str, choices: dict[str, list[Scalar]], suite: str | None, file: Path | None
) -> Iterator[list[Problem]]:
    """If one that came from the file is refused inside this block, the error names its line."""
    bases: list[tuple[str | None, Problem]] = []
    if suite is not None or file:
        info = backend.kernel(kernel)
        if suite is not None:
            if suite not in info.suites:
                raise InvalidInput(f"{kernel}: {unknown_name('suite', suite, info.suites)}", "suite")
            bases += [(None, problem) for problem in info.suites[suite]]
        if file:
            bases += read_problems(file, info)
    bases = bases or [(None, {})]
    combined = combine([problem for _, problem in bases], choices)
    try:
        yield [problem for _, problem in combined]
    except InvalidInput as error:
        # The user wrote no list, so its index would tell them nothing.
        if blamed := re.match(r"problems[.\[](\d+)\]?", error.field or ""):
            message = str(error).removeprefix(f"{error.field}: ").removesuffix(f" (for {blamed[0]})")
        elif blamed := re.search(r" \(for problems\[(\d+)\]\)$", str(error)):
            message = f"{str(error).removesuffix(blamed[0])} (for {format_fields(combined[int(blamed[1])][1])})"
        else:
            raise
        place = bases[combined[int(blamed[1])][0]][0]
        raise InvalidInput(f"{place}: {message}" if place else message, error.field) from None


def run_jobs(
    out: Output,
    backend: Backend,
    submits: Sequence[Callable[..., Job]],
    devices: list[str] | None,
    detach: bool,
    beside: Mapping[str, object] | None = None,
) -> list[Job]:
    """One job for each of `submits` and each device. If one is refused, or at Ctrl-C, all are cancelled.

    With `beside`, the JSON document is that, with the jobs added.
    """
    names: list[str | None] = [*{device_key(name): name for name in devices or ()}.values()] or [None]
    jobs: list[Job] = []
    try:
        for name, submit in itertools.product(names, submits):
            jobs.append(submit(device=name))
        if not detach:
            jobs = follow(jobs, backend.job)
    except (KeyboardInterrupt, InvalidInput):
        for job in jobs:
            _cancel(backend, job)
        raise
    except Unavailable:
        for job in jobs:
            tell(f"Job {job.id} is stored, and `warptune wait {job.id}` follows it again.")
        raise
    if beside is not None:
        out.document({**beside, "jobs": jobs})
    else:
        out.document(jobs if len(devices or ()) > 1 else jobs[0])
    if detach:
        for job in jobs:
            out.line(job_heading(job), f". `warptune wait {job.id}` follows it.")
    else:
        conclude(out, backend, jobs)
    return jobs


def _cancel(backend: Backend, job: Job) -> None:
    with suppress(WarptuneError):
        job = backend.cancel(job.id)
    if job.finished:
        kept = f"{sum(p.trials for p in job.progress):,} trials and {len(job.results):,} results"
        tell(f"Job {job.id}: {job.state}. Its {kept} are kept.")
    else:
        tell(f"Job {job.id} could not be cancelled; try `warptune cancel {job.id}`.")


def conclude(out: Output, backend: Backend, jobs: Sequence[Job]) -> None:
    """Shows jobs that have ended, and raises unless all succeeded."""
    for job in () if out.as_json else jobs:
        if job is not jobs[0]:
            out.line()
        show_job(out, job)
        show_failures(out, failed_trials(backend, job), see_all=f"warptune jobs {job.id}")
    faults = [
        f"job {job.id} was cancelled" if job.state == "cancelled" else f"job {job.id} failed: {job.error}"
        for job in jobs
        if job.state != "succeeded"
    ]
    if faults:
        raise WarptuneError("\n".join(faults))


def failed_trials(backend: Backend, job: Job) -> list[Trial]:
    if not any(progress.failed_trials for progress in job.progress):
        return []
    return [trial for trial in backend.trials(job.id) if trial.status != "ok"]
