"""`warptune serve`"""

from typing import Annotated

import typer


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    db: Annotated[str | None, typer.Option(envvar="WARPTUNE_DB")] = None,
    kernels: list[str] | None = None,
    no_workers: Annotated[bool, typer.Option("--no-workers", help="Answer lookups, and run no jobs.")] = False,
) -> None:
    """Start the service and its dashboard."""
    from warptune.db import default_url
    from warptune.service import server

    server.serve(host, port, db or default_url(), kernels or [], not no_workers)
