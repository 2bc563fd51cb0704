"""`warptune cancel`"""

from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._jobs.report import job_heading
from warptune.cli._output import Output


def cancel(
    job_id: options.JobId,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Stop a job. Its trials and results are kept."""
    out = Output(as_json)
    with connect(server, db, kernels) as backend:
        job = backend.cancel(job_id)
    out.document(job)
    out.line(job_heading(job), "" if job.state == "cancelled" else ". It had ended already.")
