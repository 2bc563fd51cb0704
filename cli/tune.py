"""`warptune tune`"""

from functools import partial
from typing import Annotated

from typer import Option

from warptune._arguments import parse_assignments, parse_config, parse_sweep
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._output import Output
from warptune.cli._submit import chosen_problems, run_jobs


def tune(
    kernel: options.KernelName,
    fields: options.SweptFields = None,
    suite: options.Suite = None,
    problems: options.ProblemFile = None,
    devices: options.Devices = None,
    trials: Annotated[int | None, Option(metavar="N", help="At most so many trials for each problem.")] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", callback=options.check_seconds, help="At most so long for each problem.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="PARAMETER=VALUE,...", help="Search only these values. May be repeated.")
    ] = None,
    configs: Annotated[
        list[str] | None, Option("--config", metavar="JSON", help="Try this config first. May be repeated.")
    ] = None,
    seed: options.Seed = 0,
    sampler: options.Sampler = "auto",
    trial_timeout: options.TrialTimeout = None,
    detach: options.Detach = False,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Find and store the fastest correct configs."""
    out, sweep, restriction = Output(as_json), parse_sweep(fields), parse_assignments(only)
    given = [parse_config(config) for config in configs or ()]
    with (
        connect(server, db, kernels, workers=True) as backend,
        chosen_problems(backend, kernel, sweep, suite, problems) as chosen,
    ):
        submit = partial(backend.tune, kernel, chosen, only=restriction, configs=given, seed=seed)
        submit = partial(submit, trials=trials, seconds=seconds, trial_timeout_s=trial_timeout, sampler=sampler)
        run_jobs(out, backend, submit, devices, detach)
