"""`warptune bench`"""

from functools import partial
from typing import Annotated

from typer import Option

from warptune._arguments import parse_config, parse_sweep
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._output import Output
from warptune.cli._submit import chosen_problems, run_jobs


def bench(
    kernel: options.KernelName,
    fields: options.SweptFields = None,
    suite: options.Suite = None,
    problems: options.ProblemFile = None,
    devices: options.Devices = None,
    configs: Annotated[
        list[str] | None, Option("--config", metavar="JSON", help="Time this in the winner's place. May be repeated.")
    ] = None,
    seed: options.Seed = 0,
    trial_timeout: options.TrialTimeout = None,
    detach: options.Detach = False,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Race stored or given configs against the baselines. No winner changes."""
    out, sweep, given = Output(as_json), parse_sweep(fields), [parse_config(config) for config in configs or ()]
    with (
        connect(server, db, kernels, workers=True) as backend,
        chosen_problems(backend, kernel, sweep, suite, problems) as chosen,
    ):
        submit = partial(backend.bench, kernel, chosen, configs=given, seed=seed, trial_timeout_s=trial_timeout)
        run_jobs(out, backend, submit, devices, detach)
