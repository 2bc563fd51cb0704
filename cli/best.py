"""`warptune best`"""

import json

from warptune._arguments import parse_one_problem
from warptune._format import format_fields, format_ratio, format_time, format_value
from warptune.cli import _options as options
from warptune.cli._backend import Backend, attach_workers, connect
from warptune.cli._jobs.report import problem_labeller
from warptune.cli._output import Output, device_label
from warptune.client import Client
from warptune.errors import InvalidInput, unknown_name
from warptune.records import Answer, Problem

_KEYS_SHOWN = 20
_MEANINGS = {
    "exact": "measured on this problem",
    "nearest": "measured on other sizes, and legal for these",
    "stale": "measured with another Triton version or other kernel code",
    "default": "no stored config fits, or is expected to be as fast; `warptune tune` finds a better one",
}


def best(
    kernel: options.KernelName,
    fields: options.Fields = None,
    device: options.DeviceName = None,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Look up the config to use for a problem."""
    out, problem = Output(as_json), parse_one_problem(fields)
    with connect(server, db, kernels) as backend:
        try:
            answer = backend.best(kernel, problem, device=device)
        except InvalidInput as error:
            if device or error.field != "device" or isinstance(backend, Client):
                raise
            # The database knows no device, or several, so this machine's is meant.
            with attach_workers(db, kernels) as here:
                answer = here.best(kernel, problem)
        if kernel.startswith("triton:") and answer.result is None:
            key = _stored_key(backend, kernel, problem, answer.device)
            answer = answer if key is None else backend.best(kernel, key, device=answer.device)
    out.document(answer)
    out.facts(_facts(answer))


def _stored_key(backend: Backend, kernel: str, typed: Problem, device: str) -> Problem | None:
    """A `triton:` kernel has no schema to read text by, so the typed fields pick among the keys that have a winner."""
    known = backend.kernel(kernel).problem_schema["properties"]
    if unknown := [name for name in typed if name not in known]:
        raise InvalidInput(f"{kernel}: {unknown_name('field', unknown[0], known)}", unknown[0])
    keys = {
        json.dumps(result.problem, sort_keys=True): result.problem
        for result in backend.results(kernel=kernel, device=device, winners=True, unchecked=True)
        if all(
            name in result.problem and text in (format_value(value := result.problem[name]), str(value))
            for name, text in typed.items()
        )
    }
    # One that is typed in full is meant, though others have more fields.
    found = [key for key in keys.values() if key.keys() == typed.keys()] or list(keys.values())
    if len(found) > 1:
        _, label = problem_labeller(found)
        listed = [f"  {label(key)}" for key in found[:_KEYS_SHOWN]] + ["  …"] * (len(found) > _KEYS_SHOWN)
        raise InvalidInput("\n".join([f"{len(found):,} keys of {kernel} fit. Add the fields of one:", *listed]))
    return found[0] if found else None


def _facts(answer: Answer) -> dict[str, str]:
    facts = {
        "problem": f"{answer.kernel} {format_fields(answer.problem)}",
        "device": device_label(answer.device),
        "config": format_fields(answer.config),
        "match": f"{answer.match}: {_MEANINGS[answer.match]}",
    }
    if answer.kernel.startswith("triton:") and answer.result is None:
        facts |= {"config": "none", "match": "default: this key has no winner, so its first call tunes"}
    if result := answer.result:
        if result.problem != answer.problem:
            facts["measured on"] = format_fields(result.problem)
        ratio = f", {format_ratio(result.speedup)} the baseline's speed" if result.speedup else ""
        facts["time"] = format_time(result.time_us) + ratio
        facts["source"] = (
            f"{result.source}, {result.provenance.measured_at:%Y-%m-%d}, Triton {result.provenance.triton}"
        )
    if answer.devices_with_results:
        facts["results on"] = ", ".join(answer.devices_with_results)
    return facts
