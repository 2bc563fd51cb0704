"""The arguments and options that several verbs take."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from warptune import records


def check_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise BadParameter("give a number of seconds above 0")
    return seconds


KernelName = Annotated[str, Argument(metavar="KERNEL", help="One of `warptune kernels`.")]
Fields = Annotated[list[str] | None, Argument(metavar="NAME=VALUE", help="The problem's fields.")]
SweptFields = Annotated[
    list[str] | None,
    Argument(
        metavar="NAME=VALUE",
        help="The problem's fields; m=1,16,128 gives all combinations. They override a suite's or a file's.",
    ),
]
JobId = Annotated[int, Argument(metavar="JOB", min=1, help="One of `warptune jobs`.")]

Suite = Annotated[str | None, Option("--suite", metavar="NAME", help="A named list of problems.")]
ProblemFile = Annotated[
    Path | None,
    Option(
        "--problems", metavar="FILE", help="CSV, JSON, an export, a snapshot or a TunableOp file; - is standard input."
    ),
]
Recording = Annotated[Path | None, Option("--recording", metavar="FOLDER", help="One that `warptune record` wrote.")]
Devices = Annotated[
    list[str] | None, Option("--device", metavar="NAME", help="Repeat it for one job on each of several devices.")
]
DeviceName = Annotated[str | None, Option("--device", metavar="NAME", help="One of `warptune devices`.")]
KernelFilter = Annotated[str | None, Option("--kernel", metavar="NAME", help="Only this kernel's.")]
OneConfig = Annotated[
    str | None, Option("--config", metavar="JSON", help="Parameters left out come from the default config.")
]
Seed = Annotated[int, Option("--seed", metavar="N", min=0, max=2**31 - 1, help="Seeds the inputs and the search.")]
TrialTimeout = Annotated[
    float | None,
    Option("--trial-timeout", callback=check_seconds, metavar="SECONDS", help="How long one trial may take."),
]
Sampler = Annotated[
    records.Sampler,
    Option("--sampler", help="auto learns from earlier jobs, and stops by itself. The others do neither."),
]
Detach = Annotated[bool, Option("--detach", help="Queue the job and return at once.")]

Server = Annotated[
    str | None, Option("--server", metavar="URL", help="The service to talk to. Default: WARPTUNE_SERVER.")
]
Database = Annotated[
    str | None,
    Option("--db", metavar="URL", help="The database. Default: WARPTUNE_DB, else an SQLite file in your data folder."),
]
KernelSources = Annotated[
    list[str] | None, Option("--kernels", metavar="FILE_OR_MODULE", help="Load your own kernels. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else, on standard output.")]
