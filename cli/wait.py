"""`warptune wait`"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from warptune.cli import _options as options
from warptune.cli._backend import attach_workers, connect
from warptune.cli._output import Output, tell
from warptune.cli._progress import follow
from warptune.cli._submit import conclude
from warptune.client import Client
from warptune.errors import WarptuneError
from warptune.records import DeviceInfo, Job


def wait(
    job_id: options.JobId,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Follow a job to its end. With no scheduler on the database, run it here."""
    out = Output(as_json)
    with connect(server, db, kernels) as backend:
        job = backend.job(job_id)
        try:
            with nullcontext() if job.finished or isinstance(backend, Client) else _running_here(job, db, kernels):
                ended = follow([job], backend.job)
        except KeyboardInterrupt:
            tell(
                f"Job {job_id} is not cancelled. `warptune wait {job_id}` goes on, `warptune cancel {job_id}` ends it."
            )
            raise
        conclude(out, backend, ended)


@contextmanager
def _running_here(job: Job, db: str | None, kernels: list[str] | None) -> Iterator[None]:
    """Only where the lock is free and this machine has the job's device and kernel: waiting must not fail a job."""
    with ExitStack() as stack:
        try:
            here = stack.enter_context(attach_workers(db, kernels))
            if (scheduler := here.scheduler) and scheduler.leading and _has_device(here.devices(), job):
                here.catalog.get(job.kernel)
                scheduler.adopt(job.id)
            else:
                stack.close()
        except WarptuneError as error:
            stack.close()
            tell(f"Job {job.id} cannot run here: {error}")
        yield


def _has_device(devices: list[DeviceInfo], job: Job) -> bool:
    return any(device.workers and device.name == job.device for device in devices)
