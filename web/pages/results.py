"""The list of results with its plots, and one result with the Python and curl snippets that look it up."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from warptune._format import format_value
from warptune.db.reports import results
from warptune.db.reports.results import result_stats
from warptune.db.results import ResultFilter
from warptune.errors import InvalidInput
from warptune.records import INTERPRETER, Answer, Problem, Result
from warptune.web.backend import Backend, Service
from warptune.web.badges import Labels
from warptune.web.job_form import PREFIX, typed_fields
from warptune.web.pages.tokens import token_field
from warptune.web.paging import PageNumber, Paging
from warptune.web.plots import speed
from warptune.web.problem_filter import typed_filter
from warptune.web.render import link, page

_PLOTTED = 500
_HISTORY = 10

router = APIRouter(include_in_schema=False)


class _ResultsView(BaseModel):
    """The filters' form sends an empty string for what is left open."""

    kernel: str = ""
    device: str = ""
    problem: str = ""
    show: Literal["served", "all"] = "served"
    sort: results.Order = "measured_at"
    order: Literal["asc", "desc"] = "desc"
    page: PageNumber = 1
    x: str = ""
    y: speed.Metric | None = None


@router.get("/results")
def result_list(request: Request, service: Service, view: Annotated[_ResultsView, Query()]) -> Response:
    labels, paging = Labels(service), Paging(view.page)
    form = {
        "view": view,
        "kernels": result_stats(service.database).kernels,
        "devices": [device.name for device in service.devices(wait=False)],
    }
    try:
        wanted = typed_filter(service, view.kernel, view.device, view.problem)
    except InvalidInput as error:
        return page(request, "results.html", 422, error=str(error), **form)
    served = labels.served
    only = served if view.show == "served" else None
    with ThreadPoolExecutor(1) as beside:  # Both may read the whole table.
        plots = beside.submit(_plots, service, labels, wanted, view)
        entries, total = results.sorted_entries(
            service.database, wanted, only, view.sort, view.order == "desc", paging.rows
        )
    listing = {
        "labels": labels,
        "entries": entries,
        "total": total,
        "counted": total < paging.rows.start + results.MOST_COUNTED,
        "paging": paging,
        "overruled": results.count_overruled(service.database, wanted, only) if only else 0,
    }
    return page(request, "results.html", 200, error=None, plots=plots.result(), **listing, **form)


@router.get("/results/{result_id}")
def result(request: Request, service: Service, result_id: int) -> Response:
    labels, entry = Labels(service), results.entry(service.database, result_id)
    found, loaded = entry.result, labels.is_loaded(entry.result.kernel)
    problem = labels.brief(found.kernel, found.problem)
    url, wants_token = str(request.base_url).rstrip("/"), request.state.access != "open"
    answer, version = _fetching(service, found)
    fields = {PREFIX + name: format_value(value) for name, value in problem.items()}
    return page(
        request,
        "result.html",
        labels=labels,
        entry=entry,
        result=found,
        problem=problem,
        meanings=labels.meanings(found),
        shared_limit=_shared_limit(found),
        answer=answer,
        version=version,
        snippets={} if version is None else _lookup_snippets(found, problem, version, url, loaded, wants_token),
        across=_across_tokens(service, found, problem) if loaded and found.device != INTERPRETER else None,
        again=link("/jobs/new", kernel=found.kernel, device=found.device, **fields) if loaded else None,
        history=results.history(service.database, result_id, _HISTORY),
    )


def _plots(service: Backend, labels: Labels, wanted: ResultFilter, view: _ResultsView) -> dict[str, object] | None:
    subject = results.served_points(service.database, wanted, labels.served, _PLOTTED, view.show == "all")
    if subject is None:
        return None
    points = [point._replace(problem=labels.brief(subject.kernel, point.problem)) for point in subject.points]
    sizes, metrics = speed.sizes_of(points), speed.metrics_of(points)
    size, metric = view.x if view.x in sizes else next(iter(sizes), ""), view.y if view.y in metrics else metrics[0]
    known = result_stats(service.database)
    by_precision: dict[str, list[results.Point]] = {}
    for whole, point in zip(subject.points, points, strict=True):
        by_precision.setdefault(results.precision_of(whole.problem), []).append(point)
    roofs = {name: known.tflops.get((subject.kernel, subject.device, name), 0.0) for name in by_precision}
    ratios = [point.ratio for point in points if point.ratio]
    return {
        "example": results.entry(service.database, points[0].id).result,
        "problems": len(points),
        "statuses": {point.status for point in points},
        "losses": sorted(ratio for ratio in ratios if round(ratio, 2) < 1),
        "capped": subject.is_partial,
        "sizes": sizes,
        "size": size,
        "metrics": {each: speed.METRICS[each] for each in metrics},
        "metric": metric,
        "curves": speed.speed_against(points, size, metric) if size else None,
        "roofline": speed.roofline(by_precision, roofs, known.gigabytes_per_s[subject.device]),
    }


def _shared_limit(result: Result) -> int | None:
    from warptune.kernels.core.targets import TARGETS

    target = TARGETS.get(result.provenance.device.target)
    return target.shared_bytes if target else None


def _across_tokens(service: Backend, result: Result, problem: Problem) -> str | None:
    from warptune.kernels.core.problems import size_fields

    if token_field(list(size_fields(service.catalog.load().get(result.kernel).Problem))) is None:
        return None
    return link("/tokens", kernel=result.kernel, device=result.device, problem=typed_fields(problem))


def _fetching(service: Backend, result: Result) -> tuple[Answer | None, tuple[str, str] | tuple[()] | None]:
    """What a plain lookup gives, and the Triton version and fingerprint that one must state to get this result.

    The latter is empty if it need state none, and None if no lookup gives it.
    """

    def look_up(triton: str | None = None, *fingerprints: str) -> Answer | None:
        with suppress(InvalidInput):
            fields = {"_problem": json.dumps(result.problem)}
            return service.best(result.kernel, fields, device=result.device, triton=triton, fingerprints=fingerprints)
        return None

    if (plain := look_up()) and plain.result == result:
        return plain, ()
    version = result.provenance.triton, result.provenance.fingerprint
    return plain, version if (pinned := look_up(*version)) and pinned.result == result else None


def _lookup_snippets(
    result: Result, problem: Problem, version: tuple[str, ...], url: str, has_schema: bool, wants_token: bool
) -> dict[str, str]:
    """By language. With no schema to read them, a problem's values must travel as JSON to keep their types."""
    plain = has_schema and all(isinstance(value, int | float | str) for value in problem.values())
    fields = (
        {name: format_value(value) for name, value in problem.items()} if plain else {"_problem": json.dumps(problem)}
    )
    stated = dict(zip(("_triton", "_fingerprint"), version, strict=False))
    arguments = f", triton={version[0]!r}, fingerprints=[{version[1]!r}]" if version else ""
    query = urlencode({"device": result.device, **fields, **stated}, quote_via=quote)
    address = f"{url}/v1/configs/{quote(result.kernel, safe='')}?{query}"
    authorization = ' -H "Authorization: Bearer $WARPTUNE_TOKEN"' if wants_token else ""
    return {
        "Python": (
            "from warptune import Client\n\n"
            f"client = Client({url!r})\n"
            f"answer = client.best({result.kernel!r}, {problem!r}, device={result.device!r}{arguments})\n"
            "print(answer.match, answer.config)"
        ),
        "curl": f"curl {shlex.quote(address)}{authorization}",
    }
