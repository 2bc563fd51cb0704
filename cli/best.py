"""`warptune best`"""

from warptune._arguments import parse_one_problem
from warptune._format import format_fields, format_ratio, format_time
from warptune.cli import _options as options
from warptune.cli._backend import attach_workers, connect
from warptune.cli._output import Output, device_label
from warptune.client import Client
from warptune.errors import InvalidInput
from warptune.records import Answer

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
    out.document(answer)
    out.facts(_facts(answer))


def _facts(answer: Answer) -> dict[str, str]:
    facts = {
        "problem": f"{answer.kernel} {format_fields(answer.problem)}",
        "device": device_label(answer.device),
        "config": format_fields(answer.config),
        "match": f"{answer.match}: {_MEANINGS[answer.match]}",
    }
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
