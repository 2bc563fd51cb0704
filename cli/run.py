"""`warptune run`"""

import os
import re
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warptune.cli import _options as options
from warptune.client import Client
from warptune.errors import InvalidInput

_STARTUP = str(Path(__file__).with_name("_startup"))
Command = Annotated[list[str], Argument(metavar="-- COMMAND...", help="The program and its arguments.")]
Scratch = Annotated[
    list[str] | None,
    Option(metavar="KERNEL:ARGUMENT", help="A tensor whose contents may depend on the config. May be repeated."),
]


def run(command: Command, server: options.Server = None, db: options.Database = None, scratch: Scratch = None) -> None:
    """Run a program with warptune's autotune in place of Triton's, in it and in its child processes."""
    env = program_environment(server, db, scratch)
    # Python ignores these, and the program would inherit that.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        # The program becomes this process, so its signals, terminal and exit status need no passing on.
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        raise cannot_run(command, error) from None


def cannot_run(command: list[str], error: Exception) -> InvalidInput:
    return InvalidInput(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}")


def program_environment(server: str | None, db: str | None, scratch: list[str] | None) -> dict[str, str]:
    if server and db:
        raise InvalidInput("give --server or --db, not both")
    env = dict(os.environ)
    for entry in scratch or ():
        if not re.fullmatch(r"\S+:\w+", entry):
            raise InvalidInput(
                f"--scratch takes KERNEL:ARGUMENT, such as my_kernel:workspace, not {entry!r}", "scratch"
            )
        env["WARPTUNE_SCRATCH"] = f"{env.get('WARPTUNE_SCRATCH', '')} {entry}".strip()
    if db:
        from warptune.db.core.urls import resolve_url

        # Resolved here, as the program may change its folder.
        env["WARPTUNE_DB"] = resolve_url(db).render_as_string(hide_password=False)
        env.pop("WARPTUNE_SERVER", None)
    elif server := server or env.get("WARPTUNE_SERVER"):
        Client(server).close()  # A bad URL is better refused now than at the first kernel.
        env["WARPTUNE_SERVER"] = server
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, env.get("PYTHONPATH")]))
    return env
