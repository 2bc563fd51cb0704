"""`warptune serve`"""

from typing import Annotated

from typer import Option

from warptune.cli import _options as options


def serve(
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="The port to listen on.")] = 8000,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run jobs on a Ray cluster: its head's HOST:PORT, or auto."),
    ] = None,
    no_workers: Annotated[bool, Option("--no-workers", help="Answer lookups and queue jobs, but run none.")] = False,
    reload: Annotated[
        bool, Option("--reload", help="Take up edits to the files of --kernels, with no restart.")
    ] = False,
    accept_code: Annotated[
        bool, Option("--accept-code", help="Run the code of recordings from those who have WARPTUNE_CODE_TOKEN.")
    ] = False,
) -> None:
    """Start the service and its dashboard."""
    from warptune.tuner.process.platform import require_triton

    require_triton()
    from warptune.service import server
    from warptune.service.scheduler.modes import serving

    service = serving(db, kernels or [], workers=not no_workers, ray=ray, reload=reload, accept_code=accept_code)
    server.serve(host, port, service, accept_code)
