"""`warptune wait`"""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

from typer import Option

from warptune.cli import _options as options
from warptune.cli._backend import attach_workers, connect
from warptune.cli._jobs.progress import ctrl_c_deferred, follow
from warptune.cli._jobs.submit import report_jobs
from warptune.cli._output import Output, tell
from warptune.client import Client
from warptune.errors import WarptuneError
from warptune.records import DeviceInfo, Job

if TYPE_CHECKING:
    from warptune.service.operations import Operations


def wait(
    job_id: options.JobId,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    accept_code: Annotated[bool, Option("--accept-code", help="Run it here even if it is a recording's.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Follow a job to its end. With no scheduler on the database, run it here."""
    out = Output(as_json)
    with connect(server, db, kernels) as backend, ExitStack() as stack:
        fetch = backend.job if isinstance(backend, Client) else _Takeover(backend, db, kernels, stack, accept_code).job
        job = backend.job(job_id)
        try:
            ended = follow([job], fetch)
        except KeyboardInterrupt:
            tell(
                f"Job {job_id} is not cancelled. `warptune wait {job_id}` goes on, `warptune cancel {job_id}` ends it."
            )
            raise
        out.document(ended[0])
        report_jobs(out, backend, ended)


class _Takeover:
    """Runs the awaited job here once the database has no scheduler, be that at the start or when another goes away."""

    def __init__(
        self, operations: "Operations", db: str | None, kernels: list[str] | None, stack: ExitStack, accept_code: bool
    ) -> None:
        self._operations, self._db, self._kernels, self._stack = operations, db, kernels, stack
        self._accepts_code, self._decided = accept_code, False

    def job(self, job_id: int) -> Job:
        with ctrl_c_deferred():
            job = self._operations.job(job_id)
            if self._decided or job.finished or self._operations.is_scheduled():
                return job
        self._decided = True
        self._take_over(job)
        with ctrl_c_deferred():
            return self._operations.job(job_id)

    def _take_over(self, job: Job) -> None:
        """Only where this machine has the job's device and kernel: waiting must not fail a job."""
        try:
            if job.calls and not self._accepts_code:
                raise WarptuneError("it is of a recording, which holds code. To run that here, give --accept-code")
            here = self._stack.enter_context(attach_workers(self._db, self._kernels))
            if not (here.scheduler and here.scheduler.leading):
                self._decided = False  # Another process was quicker.
            elif _has_device(here.devices(), job):
                if not job.calls:
                    here.catalog.get(job.kernel)
                here.scheduler.adopt(job.id)
                self._operations = here
                return
        except WarptuneError as error:
            tell(f"Job {job.id} cannot run here: {error}")
        self._stack.close()


def _has_device(devices: list[DeviceInfo], job: Job) -> bool:
    return any(device.workers and device.name == job.device for device in devices)
