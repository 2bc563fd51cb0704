"""`warptune bench`"""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

from warptune._arguments import parse_config
from warptune._format import count, format_fields
from warptune.cli import _options as options
from warptune.cli._backend import Backend, connect
from warptune.cli._jobs.report import problem_labeller, timed_configs
from warptune.cli._jobs.submit import run_jobs
from warptune.cli._output import Output
from warptune.cli._problems.selection import select_problems
from warptune.cli._problems.typed import read_sweep
from warptune.errors import InvalidInput, WarptuneError
from warptune.records import Config, Job


def bench(
    kernel: Annotated[
        str | None, Argument(metavar="[KERNEL]", help="One of `warptune kernels`. With --recording: only it.")
    ] = None,
    fields: options.SweptFields = None,
    suite: options.Suite = None,
    problems: options.ProblemFile = None,
    recording: options.Recording = None,
    devices: options.Devices = None,
    configs: Annotated[
        list[str] | None, Option("--config", metavar="JSON", help="Time this in the winner's place. May be repeated.")
    ] = None,
    fail_below: Annotated[
        float | None,
        Option(metavar="RATIO", help="Exit with 1 if a ratio to the baseline is below this, or there is no baseline."),
    ] = None,
    against: Annotated[
        Path | None,
        Option(metavar="PATH", help="Race this older --kernels file or --recording here. Exit with 1 if slower."),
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
    if fail_below is not None:
        if not 0 < fail_below < math.inf:
            raise InvalidInput(f"--fail-below must be a positive ratio, such as 0.95, not {fail_below:g}", "fail-below")
        if detach:
            raise InvalidInput("--fail-below needs the results, so it cannot go with --detach", "fail-below")
    out, sweep, given = Output(as_json), read_sweep(fields), [parse_config(config) for config in configs or ()]
    if against is not None and (devices or detach or fail_below is not None):
        raise InvalidInput("--against races on this machine: leave out --device, --detach and --fail-below")
    if recording is not None:
        from warptune.cli._jobs.against import Setup, race_recordings, report

        if against is None:
            raise InvalidInput("a recording has no baseline, so --recording needs --against FOLDER", "recording")
        if fields or suite or problems or configs or kernels:
            raise InvalidInput(
                "a recording has its own calls: give no fields, --suite, --problems, --config or --kernels"
            )
        setup = Setup(seed, trial_timeout, _winners_at(server, db))
        report(out, kernel, *race_recordings(setup, recording, against, kernel))
        return
    if kernel is None:
        raise InvalidInput("say what to race: a KERNEL of `warptune kernels`, or --recording", "kernel")
    if against is not None:
        from warptune.cli._jobs.against import Setup, race, report, started

        if not kernels:
            raise InvalidInput("--against is another version, so it needs --kernels FILE or --recording", "against")
        with started(Setup(seed, trial_timeout, _winners_at(server, db)), kernels, against) as versions:
            chosen = select_problems(cast(Backend, versions.new), kernel, sweep, suite, problems)[0][kernel]
            wanted: list[Config | None] = [*given] or [None]
            races = [
                race(versions, kernel, problem, (each, each), seed) for problem in chosen.problems for each in wanted
            ]
        report(out, kernel, versions.device, races)
        return
    with connect(server, db, kernels, workers=True) as backend:
        chosen = select_problems(backend, kernel, sweep, suite, problems)[0][kernel]
        submit = partial(backend.bench, kernel, chosen.problems, configs=given, seed=seed)
        with chosen.locating_errors():
            jobs = run_jobs(out, backend, [partial(submit, trial_timeout_s=trial_timeout)], devices, detach)
    if fail_below is not None:
        _check_ratios(out, jobs, fail_below)


def _winners_at(server: str | None, db: str | None) -> dict[str, str]:
    """The flags as the variables that the tuned ops read."""
    if server and db:
        raise InvalidInput("give --server or --db, not both")
    return {"WARPTUNE_SERVER": "", "WARPTUNE_DB": db} if db else {"WARPTUNE_SERVER": server} if server else {}


def _check_ratios(out: Output, jobs: list[Job], least: float) -> None:
    """Each row of the report must pass. One with no baseline fails, or the check could pass by checking nothing."""
    timed = [(job, each) for job in jobs for result in job.results for each in timed_configs(job, result)]
    faults = []
    for job, result in timed:
        if result.speedup is None or result.speedup < least:
            _, label = problem_labeller(job.problems)
            what = [label(result.problem) or format_fields(result.problem), f"on {job.device}"]
            what += [f"with {format_fields(result.config)}"] if job.configs else []
            ratio = "no baseline was timed" if result.speedup is None else f"{result.speedup:.3f}×"
            faults.append(f"  {' '.join(what)}: {ratio}")
    if faults:
        heading = f"{len(faults):,} of {count(len(timed), 'ratio')} did not reach {least:g}×:"
        raise WarptuneError("\n".join([heading, *faults]))
    out.line()
    out.line(f"No ratio is below {least:g}×.")
