"""The `warptune` command: its verbs, and how it ends."""

import io
import sys
from typing import Annotated

import typer

from warptune import __version__
from warptune.cli._output import tell
from warptune.cli.bench import bench
from warptune.cli.best import best
from warptune.cli.cancel import cancel
from warptune.cli.compare import compare
from warptune.cli.compile import compile_kernel
from warptune.cli.devices import devices
from warptune.cli.doctor import doctor
from warptune.cli.export import export
from warptune.cli.import_ import import_results
from warptune.cli.jobs import jobs
from warptune.cli.kernels import kernels
from warptune.cli.launch import launch
from warptune.cli.prune import prune
from warptune.cli.record import record
from warptune.cli.replay import replay
from warptune.cli.run import run
from warptune.cli.selftest import selftest
from warptune.cli.serve import serve
from warptune.cli.tune import tune
from warptune.cli.wait import wait
from warptune.errors import InvalidInput, WarptuneError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for verb in (serve, tune, bench, best, jobs, wait, cancel, devices, kernels, launch, selftest, replay, export, prune):
    app.command()(verb)
app.command()(compare)
app.command()(doctor)
app.command("import")(import_results)
app.command("compile")(compile_kernel)
for wrapper in (run, record):
    app.command(context_settings={"allow_interspersed_args": False})(wrapper)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"warptune {__version__}")
        raise typer.Exit


@app.callback()
def warptune(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Finds, stores and serves the fastest correct configs of Triton kernels."""


def main() -> None:
    """Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every encoding has µ and ×.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="warptune")
    except (WarptuneError, OSError) as error:
        tell(f"error: {error}")
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
