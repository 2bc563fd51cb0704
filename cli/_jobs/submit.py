"""What `tune`, `bench` and `wait` share: queueing jobs for each device, and seeing them end."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from warptune.cli._backend import Backend
from warptune.cli._jobs.progress import ctrl_c_deferred, follow
from warptune.cli._jobs.report import job_heading, show_failures, show_job
from warptune.cli._output import Output, tell
from warptune.client import Client
from warptune.errors import InvalidInput, Unavailable, WarptuneError
from warptune.records import Job, Trial, device_key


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
            jobs = follow(jobs, backend.job if isinstance(backend, Client) else ctrl_c_deferred()(backend.job))
        elif not isinstance(backend, Client) and backend.scheduler and backend.scheduler.leading:
            for job in jobs:  # This process is their only scheduler, and is about to end.
                job.waiting = "no service is running on this database: `warptune wait` or `warptune serve` runs it"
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
        report_jobs(out, backend, jobs)
    return jobs


def _cancel(backend: Backend, job: Job) -> None:
    with suppress(WarptuneError):
        job = backend.cancel(job.id)
    if job.finished:
        kept = f"{sum(p.trials for p in job.progress):,} trials and {len(job.results):,} results"
        tell(f"Job {job.id}: {job.state}. Its {kept} are kept.")
    else:
        tell(f"Job {job.id} could not be cancelled; try `warptune cancel {job.id}`.")


def report_jobs(out: Output, backend: Backend, jobs: Sequence[Job]) -> None:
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
