"""`warptune record`"""

import signal
import subprocess
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from warptune._format import count
from warptune._recordings import gather_parts, start_recording
from warptune.cli import _options as options
from warptune.cli._jobs.recording import show_recording
from warptune.cli._output import Output, tell
from warptune.cli.run import Command, Scratch, cannot_run, program_environment
from warptune.errors import WarptuneError
from warptune.tuner.process.platform import gpu_count, require_triton


def record(
    command: Command,
    folder: Annotated[Path, Option("--out", metavar="FOLDER", help="A new or empty folder for the recording.")],
    all_values: Annotated[
        bool, Option("--all-values", help="Keep every tensor's real values, and not only those of indices.")
    ] = False,
    scratch: Scratch = None,
    server: options.Server = None,
    db: options.Database = None,
) -> None:
    """Run a program, and save its layers' problems and autotuned calls for `tune --recording`. Nothing is timed."""
    require_triton()
    env = program_environment(server, db, scratch) | {
        "WARPTUNE_RECORD": str(folder.absolute()),
        "WARPTUNE_RECORD_ALL_VALUES": "1" if all_values else "",
        "WARPTUNE_AUTOTUNE": "never",
    }
    start_recording(folder)
    if "TRITON_INTERPRET" not in env and not gpu_count():
        tell("There is no GPU, so the program runs in Triton's interpreter.")
        env["TRITON_INTERPRET"] = "1"
    try:
        status = _run(command, env)
    finally:
        manifest = gather_parts(folder)
    out = Output(as_json=False)
    show_recording(out, manifest)
    if manifest.calls or manifest.problems:
        totals = {"problem": sum(map(len, manifest.problems.values())), "call": len(manifest.calls)}
        recorded = " and ".join(count(total, noun) for noun, total in totals.items() if total)
        out.line(f"Recorded {recorded}. `warptune tune --recording {folder}` tunes them.")
    if status:
        tell("The program failed, so the recording has only the calls before that.")
        raise Exit(status if status > 0 else 128 - status)
    if not (manifest.calls or manifest.problems):
        why = ": the program called no layer that `accelerate` takes, and no autotuned kernel that has several configs"
        raise WarptuneError(f"nothing was recorded{'' if manifest.skipped else why}")


def _run(command: list[str], env: dict[str, str]) -> int:
    """Ctrl-C ends the program, which shares the terminal, and what it recorded until then is kept."""
    try:
        program = subprocess.Popen(command, env=env)
    except (OSError, ValueError) as error:
        raise cannot_run(command, error) from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: program.send_signal(number))
    return program.wait()
