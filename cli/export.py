"""`warptune export`"""

import gzip
import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated

from typer import Option

from warptune._format import count
from warptune.cli import _options as options
from warptune.cli._backend import Backend, connect
from warptune.cli._engines import ENGINES, load_engine
from warptune.cli._export_formats import (
    RecordedSpace,
    results_as_csv,
    results_as_jsonl,
    space_paths,
    wrong_configs_as_jsonl,
)
from warptune.cli._export_python import FILE_NAME, results_as_python
from warptune.cli._output import Output, write_file
from warptune.errors import InvalidInput, WarptuneError, unknown_name
from warptune.records import Job, Result, WrongConfig, device_key

_FORMATS = ("jsonl", "csv", "space", "python")


def export(
    file_format: Annotated[
        str,
        Option(
            "--format",
            metavar="|".join([*_FORMATS, *ENGINES]),
            help="jsonl, for `warptune import`; csv, for a spreadsheet; space: every trial; python: an `autotune` that "
            "knows the winners; an engine: its configs.",
        ),
    ] = "jsonl",
    kernel: options.KernelFilter = None,
    device: Annotated[str | None, Option(metavar="NAME", help="Only this device's.")] = None,
    job_id: Annotated[int | None, Option("--job", metavar="JOB", min=1, help="Only this job's.")] = None,
    folder: Annotated[
        Path | None, Option("--dir", metavar="FOLDER", help="Write files here, and not to standard output.")
    ] = None,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the current winners, or the trials of jobs."""
    if file_format not in (known := [*_FORMATS, *ENGINES]):
        raise InvalidInput(unknown_name("format", file_format, known), "format")
    if file_format in ENGINES and not folder:
        raise InvalidInput(f"an engine finds its files by their names, so --format {file_format} needs --dir FOLDER")
    if as_json and not folder and file_format != "jsonl":
        raise InvalidInput(f"--json and --format {file_format} cannot both have standard output; add --dir")
    out = Output(as_json, carries_data=not folder)

    def wanted(job: Job) -> bool:
        return kernel in (None, job.kernel) and device_key(device or job.device) == device_key(job.device)

    with connect(server, db, kernels) as backend:
        if (kernel or device) and (job_id or file_format == "space"):
            # These filters are applied here, so this call is what refuses an unknown name.
            next(backend.results(kernel=kernel, device=device, winners=True), None)
        job = backend.job(job_id) if job_id else None
        if job and not wanted(job):
            raise InvalidInput(f"job {job.id} is of {job.kernel} on {job.device}; leave out --kernel and --device")
        if file_format == "space":
            jobs = [job] if job else backend.jobs(kernel=kernel)
            spaces = _recorded_spaces(backend, list(filter(wanted, jobs)))
            files = dict(zip(space_paths(spaces), (space.as_csv() for space in spaces), strict=True))
        else:
            results = (
                _results_of(backend, job) if job else list(backend.results(kernel=kernel, device=device, winners=True))
            )
            if file_format in ENGINES and folder:
                _write_for_engine(out, file_format, folder, results)
                return
            if file_format == "python":
                files = {Path(FILE_NAME): results_as_python(results)}
            elif file_format == "csv":
                files = {Path("results.csv"): results_as_csv(results)}
            else:
                # They come first, so that an interrupted import serves no result without them.
                wrong = _found_wrong_beside(backend, results)
                files = {Path("results.jsonl"): wrong_configs_as_jsonl(wrong) + results_as_jsonl(results)}

    if folder:
        _write(out, {folder / path: text for path, text in files.items()})
    elif len(files) > 1:
        raise InvalidInput(f"that is {count(len(files), 'problem')}, each a file of its own; add --dir FOLDER")
    elif as_json:
        out.document({"items": results})
    else:
        out.data(*files.values())


def _found_wrong_beside(backend: Backend, results: list[Result]) -> list[WrongConfig]:
    """Without these, another database would serve a result for sizes at which its config is wrong."""
    exported = {(result.kernel, result.provenance.device.target) for result in results}
    kernels = sorted({kernel for kernel, _ in exported if not kernel.startswith("triton:")})
    found = (each for kernel in kernels for each in backend.wrong_configs(kernel=kernel))
    return [each for each in found if (each.kernel, each.target) in exported]


def _results_of(backend: Backend, job: Job) -> list[Result]:
    """Those that lookups no longer give are marked, or left out if their config was found wrong."""

    def key(each: Result | WrongConfig) -> str:
        return json.dumps([each.problem, each.config], sort_keys=True)

    listed = backend.results(kernel=job.kernel, device=job.device, winners=True)
    served = {(key(each), each.provenance.measured_at) for each in listed if not each.superseded}
    targets = {result.provenance.device.target for result in job.results}
    wrong = defaultdict(list)
    for found in backend.wrong_configs(kernel=job.kernel):
        if found.target in targets:
            wrong[key(found)].append(found)
    kept = []
    for result in job.results:
        origin = result.provenance
        if (key(result), origin.measured_at) in served:
            kept.append(result)
        elif not any(
            f.fingerprint == origin.fingerprint or f.found_at > origin.measured_at for f in wrong[key(result)]
        ):
            kept.append(result.model_copy(update={"superseded": result.eligible}))
    return kept


def _write(out: Output, files: dict[Path, str]) -> None:
    for path, text in files.items():
        # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
        content = text.encode("utf-8-sig" if path.suffix == ".csv" and not text.isascii() else "utf-8")
        write_file(path, gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)
        out.line(str(path))
    out.document({"files": list(files)})


def _write_for_engine(out: Output, engine: str, folder: Path, results: list[Result]) -> None:
    exported = load_engine(engine).export(results, folder)
    _write(out, {folder / file.name: file.text for file in exported.files})
    out.line()
    out.table(["file", "batch sizes"], [[file.name, file.summary] for file in exported.files])
    for line in ("", *exported.instructions):
        out.line(line)


def _recorded_spaces(backend: Backend, newest_first: list[Job]) -> list[RecordedSpace]:
    """Of a config that several jobs tried, the newest trial is kept."""
    spaces: dict[tuple[str, str, str], RecordedSpace] = {}
    for job in newest_first:
        for trial in backend.trials(job.id):
            key = (job.kernel, job.device, json.dumps(trial.problem, sort_keys=True))
            space = spaces.setdefault(key, RecordedSpace(job.kernel, job.device, trial.problem))
            space.trials.setdefault(json.dumps(trial.config, sort_keys=True), trial)
    if not spaces:
        raise WarptuneError("there are no such trials to export")
    return list(spaces.values())
