"""One weight shape across token counts, with a button that tunes the gaps."""

from collections import Counter
from functools import partial

from fastapi import APIRouter, Request, Response

from warptune._arguments import parse_assignments, two_readings
from warptune._format import format_value
from warptune.db.reports import results
from warptune.errors import InvalidInput, unknown_name
from warptune.records import INTERPRETER, Device, Problem, device_key
from warptune.web.backend import Backend, Service
from warptune.web.badges import Labels
from warptune.web.job_form import PREFIX, typed_fields
from warptune.web.plots.speed import ratio_across_tokens
from warptune.web.problem_filter import typed_problem
from warptune.web.render import page
from warptune.web.token_counts import USUAL_COUNTS, Shape

_MOST_COUNTS = 128
_MOST_MEASURED = 40
_SUGGESTIONS = 24
_RECENT = 300
# The size that changes from call to call in the built-in kernels. Any other kernel's is its first.
_TOKEN_FIELDS = ("m", "batch")

router = APIRouter(include_in_schema=False)


@router.get("/tokens")
def tokens(
    request: Request, service: Service, kernel: str = "", device: str = "", problem: str = "", over: str = ""
) -> Response:
    labels = Labels(service)
    devices = [each for each in service.devices(wait=False) if each.name != INTERPRETER]
    chosen = next((each for each in devices if not device or device_key(each.name) == device_key(device)), None)
    form = {
        "labels": labels,
        "kernels": [each.name for each in service.catalog.load()],
        "devices": [each.name for each in devices],
        "device": chosen.name if chosen else device,
    }
    if not problem:
        return page(request, "tokens.html", 200, error=None, counts=None, shapes=_shapes(service, labels), **form)
    try:
        if chosen is None:
            raise InvalidInput(unknown_name("GPU", device, (each.name for each in devices)))
        view = _across(service, labels, *typed_problem(problem, kernel), chosen, over)
    except InvalidInput as error:
        return page(request, "tokens.html", 422, error=str(error), **form)
    return page(request, "tokens.html", 200, error=None, **form, **view)


def token_field(sizes: list[str]) -> str | None:
    return next((name for name in (*_TOKEN_FIELDS, *sizes) if name in sizes), None)


def _across(
    service: Backend, labels: Labels, name: str, words: list[str], device: Device, over: str
) -> dict[str, object]:
    kernel = service.catalog.load().get(name)
    from warptune.kernels.core.estimates import has_estimate
    from warptune.kernels.core.problems import size_fields

    sizes = list(size_fields(kernel.Problem))
    if not (over := over if over in sizes else token_field(sizes) or ""):
        raise InvalidInput(f"{kernel.name} has no size to go across.")
    for field, _, text in (word.partition("=") for word in words):
        if (readings := two_readings(field, text)) and (field != over or readings.one_is_likelier):
            as_list = f", or {field}={text}, with a last comma for a list" if field == over else ""
            raise InvalidInput(f"Write {field}={readings.one} for one number{as_list}.")
    typed = parse_assignments(words)
    asked = _counts(over, [*map(str, typed.pop(over, ()))])
    if several := [field for field, values in typed.items() if len(values) > 1]:
        raise InvalidInput(f"A shape has one value of {several[0]}.")
    fields: Problem = {field: value for field, (value,) in typed.items()}
    whole = _whole_problem(service, kernel.name, fields, over, [*asked, *USUAL_COUNTS])
    wanted = service.result_filter(kernel.name, device.name, whole, False)
    measured = [entry.result for entry in results.newest_entries(service.database, wanted, _MOST_MEASURED)]
    measured = [result for result in measured if type(size := result.problem.get(over)) is int and size > 0]
    family = {field: value for field, value in whole.items() if field not in sizes}
    wanted = service.result_filter(kernel.name, device.name, family, False)
    relatives = [entry.result for entry in results.newest_entries(service.database, wanted, _MOST_MEASURED)]
    known = results.result_stats(service.database)
    tflops = known.tflops.get((kernel.name, device_key(device.name), results.precision_of(whole)))
    gigabytes_per_s = known.gigabytes_per_s.get(device_key(device.name))
    peaks = (1e12 * tflops, 1e9 * gigabytes_per_s) if tflops and gigabytes_per_s else None
    shape = Shape(kernel, fields, over, device, measured, relatives, peaks)
    # One count alone names the shape, as in a problem that was pasted in.
    listed = asked if len(asked) > 1 else [*asked, *USUAL_COUNTS, *(int(str(each.problem[over])) for each in measured)]
    look_up = partial(service.best, kernel.name, device=device.name)
    counts = [shape.at(each, look_up) for each in sorted(set(listed))]
    gaps = [count.tokens for count in counts if count.is_gap]
    job = {PREFIX + field: format_value(value) for field, value in fields.items()}
    return {
        "kernel": kernel.name,
        "shape": labels.brief(kernel.name, whole),
        "sizes": sizes,
        "over": over,
        "counts": counts,
        "has_estimate": has_estimate(kernel),
        "plot": ratio_across_tokens(counts, over),
        "gaps": gaps,
        "job": {"kernel": kernel.name, "device": device.name, **job, PREFIX + over: ", ".join(map(str, gaps))},
    }


def _counts(over: str, typed: list[str]) -> list[int]:
    if len(typed) > _MOST_COUNTS or not all(text.isdecimal() and len(text) < 12 and int(text) for text in typed):
        raise InvalidInput(f"{over} takes up to {_MOST_COUNTS} counts above 0, such as {over}=1,16,2048.")
    return [*map(int, typed)]


def _whole_problem(service: Backend, name: str, fields: Problem, over: str, counts: list[int]) -> Problem:
    """Every field but `over`, with the defaults. A kernel need not take every count."""
    from warptune.kernels.core.problems import parse_with_fields

    refusals = []
    for count in counts:
        try:
            whole = parse_with_fields(service.catalog.load().get(name), fields | {over: count})[1]
        except InvalidInput as error:
            refusals.append(error)
        else:
            return {field: value for field, value in whole.items() if field != over}
    raise refusals[0]


def _shapes(service: Backend, labels: Labels) -> list[tuple[tuple[str, str, str], int]]:
    """Among recent results: kernel, device and typed shape, each with the number of counts that were measured."""
    found: Counter[tuple[str, str, str]] = Counter()
    for name, device, problem, sizes in results.recent_problems(service.database, _RECENT):
        if labels.is_loaded(name) and (over := token_field(list(sizes))):
            shape = {field: value for field, value in labels.brief(name, problem).items() if field != over}
            found[name, device, typed_fields(shape) or f"{over}=1"] += 1
    return found.most_common(_SUGGESTIONS)
