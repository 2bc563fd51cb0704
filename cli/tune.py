"""`warptune tune`"""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from typer import Argument, Option

from warptune._arguments import parse_assignments, parse_config
from warptune._format import format_fields
from warptune.cli import _options as options
from warptune.cli._backend import Backend, connect, server_of
from warptune.cli._engines import ENGINES, require_engine
from warptune.cli._jobs.recording import open_recording, problems_of, show_recording, show_skipped, submits_of
from warptune.cli._jobs.submit import run_jobs
from warptune.cli._output import Output
from warptune.cli._problems.model import ENGINE_SECONDS, plan_model
from warptune.cli._problems.selection import Selection, select_problems
from warptune.cli._problems.typed import read_sweep
from warptune.errors import InvalidInput
from warptune.records import Job


def tune(
    kernel: Annotated[
        str | None,
        Argument(metavar="[KERNEL]", help="One of `warptune kernels`. With --model or --recording: only it."),
    ] = None,
    fields: options.SweptFields = None,
    suite: options.Suite = None,
    problems: options.ProblemFile = None,
    recording: options.Recording = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME|CONFIG", help="A model's name on the Hugging Face Hub, its config.json, or its folder."),
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="The type that the model is loaded in. Default: its config's.")
    ] = None,
    tp: Annotated[int | None, Option(metavar="N", min=1, help="The model's tensor-parallel GPUs. Default: 1.")] = None,
    ep: Annotated[int | None, Option(metavar="N", min=1, help="The model's expert-parallel GPUs. Default: 1.")] = None,
    tokens: Annotated[
        str | None, Option(metavar="N,...", help="The tokens in each of the model's steps. Default: 1,16,128,2048.")
    ] = None,
    context: Annotated[
        int | None, Option(metavar="N", min=1, help="The keys that a decoding sequence has. Default: 2048.")
    ] = None,
    engine: Annotated[
        str | None,
        Option(
            metavar="|".join(ENGINES), help="Tune this engine's own kernels for the model, at the engine's batch sizes."
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be tuned, and what is skipped.")] = False,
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
    """Find and store the fastest correct configs, for a kernel's problems, a recorded program or a whole model."""
    if engine is not None and (dry_run or not server_of(server, db)):  # A server runs the engine that it has.
        require_engine(engine, only_tell=dry_run)
    if kernel and "=" in kernel:
        raise InvalidInput(f"name the kernel before its fields, as in `warptune tune matmul {kernel}`", "kernel")
    out, sweep, restriction = Output(as_json), read_sweep(fields), parse_assignments(only)
    given = [parse_config(config) for config in configs or ()]
    if model is None:
        _refuse("needs --model", dtype=dtype, tp=tp, ep=ep, tokens=tokens, context=context, engine=engine)
    else:
        _refuse("cannot go with --model", suite=suite, problems=problems)
    if engine:
        _refuse("cannot go with --engine", context=context)
        seconds = seconds or (None if trials else ENGINE_SECONDS)
    if recording is not None:
        given_too = {"model": model, "suite": suite, "problems": problems, "only": only, "config": configs}
        given_too |= {} if sampler == "auto" else {"sampler": sampler}
        _refuse("cannot go with --recording", **given_too)
        if fields:
            raise InvalidInput("fields cannot go with --recording, whose problems are the program's", "recording")
        manifest = open_recording(recording, kernel)
        recorded = {"problems": problems_of(manifest), "skipped": manifest.skipped}
        if dry_run:
            out.document({**recorded, "jobs": []})
            show_recording(out, manifest)
            return
        show_skipped(manifest)
        budget = {"trials": trials, "seconds": seconds, "trial_timeout_s": trial_timeout}
        with connect(server, db, kernels, workers=True) as backend:
            submits = [*submits_of(backend, recording, manifest, seed=seed, **budget)]
            run_jobs(out, backend, submits, devices, detach, beside=recorded)
        return
    if kernel is None and model is None and (problems is None or suite is not None):
        raise InvalidInput(
            "say what to tune: a KERNEL of `warptune kernels`, --recording or --model config.json", "kernel"
        )

    def submit(backend: Backend, name: str, chosen: Selection) -> Callable[..., Job]:
        search = partial(
            backend.tune, name, chosen.problems, only=restriction, configs=given, seed=seed, sampler=sampler
        )
        return chosen.locating_errors()(partial(search, trials=trials, seconds=seconds, trial_timeout_s=trial_timeout))

    if model is None:
        with connect(server, db, kernels, workers=not dry_run) as backend:
            chosen, skipped = select_problems(backend, kernel, sweep, suite, problems)
            listing = {
                "problems": {name: each.problems for name, each in chosen.items()},
                "skipped": [{"line": line, "reason": reason} for line, reason in skipped.items()],
            }
            if dry_run:
                out.document({**listing, "jobs": []})
                rows = [[name, format_fields(problem)] for name, each in chosen.items() for problem in each.problems]
                out.table(["kernel", "problem"], rows)
                return
            submits = [submit(backend, name, each) for name, each in chosen.items()]
            run_jobs(out, backend, submits, devices, detach, beside=None if kernel else listing)
        return
    plan = plan_model(model, tp, ep, tokens, context, engine, dtype)
    plan = plan.narrowed(kernel, sweep) if kernel else plan
    plan.show(out)
    if dry_run:
        out.document(plan.document() | {"jobs": []})
        return
    if not plan.problems:
        raise InvalidInput("no layer of this model can be tuned; --dry-run gives the reasons", "model")
    out.line()
    with connect(server, db, kernels, workers=True) as backend:
        chosen = {name: Selection([(None, each) for each in listed], {}) for name, listed in plan.problems.items()}
        submits = [submit(backend, name, each) for name, each in chosen.items()]
        run_jobs(out, backend, submits, devices, detach, beside=plan.document())


def _refuse(reason: str, **values: object) -> None:
    for name, value in values.items():
        if value is not None and value is not False:
            raise InvalidInput(f"--{name.replace('_', '-')} {reason}", name)
