"""`warptune jobs`"""

import itertools
from typing import Annotated

from typer import Argument, Option

from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._jobs.report import show_failures, show_job
from warptune.cli._jobs.submit import failed_trials
from warptune.cli._output import Cell, Output, device_label, state_text
from warptune.records import Job


def jobs(
    job_id: Annotated[int | None, Argument(metavar="[JOB]", min=1, help="Show this job in full.")] = None,
    state: Annotated[str | None, Option(metavar="NAME", help="Only jobs in this state.")] = None,
    kernel: options.KernelFilter = None,
    limit: Annotated[int, Option(metavar="N", min=1, max=10**9, help="List at most so many.")] = 50,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """List the newest jobs, or show one with its failed trials."""
    out = Output(as_json)
    with connect(server, db, kernels) as backend:
        if job_id is not None:
            job = backend.job(job_id)
            failures = failed_trials(backend, job)
            out.document({**dict(job), "failed_trials": failures})
            show_job(out, job)
            if job.error:
                out.line(f"Error: {job.error}")
            show_failures(out, failures)
            return
        listed = list(itertools.islice(backend.jobs(state=state, kernel=kernel), limit + 1))
        is_autotuned = kernel is not None and kernel.startswith("triton:")
        if kernel and is_autotuned and not listed:
            backend.kernel(kernel)  # Refuses a misspelt name.
    out.document({"items": listed[:limit]})
    if not listed:
        out.line("No jobs.", " `warptune kernels NAME` shows what programs tuned." if is_autotuned else "")
        return
    out.table(
        [">job", "state", "mode", "kernel", "device", ">results", ">trials", "created"], map(_row, listed[:limit])
    )
    for job in listed[:limit]:
        if job.waiting:
            out.line(f"Job {job.id} waits: {job.waiting}")
    if len(listed) > limit:
        out.line("--limit shows older jobs.")


def _row(job: Job) -> list[Cell]:
    return [
        str(job.id),
        state_text(job.state),
        job.mode,
        job.kernel,
        device_label(job.device),
        f"{len(job.results)}/{len(job.problems)}",
        f"{sum(progress.trials for progress in job.progress):,}",
        f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
    ]
