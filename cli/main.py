"""The `warptune` command."""

import sys

import typer

from warptune.cli.serve import serve
from warptune.errors import InvalidInput, WarptuneError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)


@app.callback()
def warptune() -> None:
    """Finds, stores and serves the fastest correct configs of Triton kernels."""


def main() -> None:
    try:
        app(prog_name="warptune")
    except WarptuneError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
