"""The list of results with its plots, and one result with the Python and curl snippets that look it up."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from warptune._format import format_value
from warptune.db.reports import results
from warptune.db.reports.results import result_stats
from warptune.db.results import ResultFilter
from warptune.errors import InvalidInput
from warptune.records import Problem, Result
from warptune.web.backend import Backend, Service
from warptune.web.badges import Labels
from warptune.web.job_form import PREFIX
from warptune.web.paging import PageNumber, Paging
from warptune.web.plots import speed
from warptune.web.render import link, page

_PLOTTED = 500
_HISTORY = 10

router = APIRouter(include_in_schema=False)


class _ResultsView(BaseModel):
    """The filters' form sends an empty string for what is left open."""

    kernel: str = ""
    device: str = ""
    problem: str = ""
    winners: bool = False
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
        wanted = service.result_filter(view.kernel or None, view.device or None, _fields(view.problem), view.winners)
    except InvalidInput as error:
        return page(request, "results.html", 422, error=str(error), **form)
    with ThreadPoolExecutor(1) as beside:  # Both may read the whole table.
        plots = beside.submit(_plots, service, labels, wanted, view)
        entries, total = results.sorted_entries(service.database, wanted, view.sort, view.order == "desc", paging.rows)
    listing = {
        "labels": labels,
        "entries": entries,
        "total": total,
        "counted": total < paging.rows.start + results.MOST_COUNTED,
        "paging": paging,
    }
    return page(request, "results.html", 200, error=None, plots=plots.result(), **listing, **form)


@router.get("/results/{result_id}")
def result(request: Request, service: Service, result_id: int) -> Response:
    labels, entry = Labels(service), results.entry(service.database, result_id)
    found, loaded = entry.result, labels.is_loaded(entry.result.kernel)
    problem = labels.brief(found.kernel, found.problem)
    url, wants_token = str(request.base_url).rstrip("/"), request.state.access != "open"
    fields = {PREFIX + name: format_value(value) for name, value in problem.items()}
    return page(
        request,
        "result.html",
        labels=labels,
        entry=entry,
        result=found,
        problem=problem,
        shared_limit=_shared_limit(found),
        snippets=_lookup_snippets(found, problem, url, has_schema=loaded, wants_token=wants_token),
        again=link("/jobs/new", kernel=found.kernel, device=found.device, **fields) if loaded else None,
        history=results.history(service.database, result_id, _HISTORY),
    )


def _plots(service: Backend, labels: Labels, wanted: ResultFilter, view: _ResultsView) -> dict[str, object] | None:
    if (subject := results.latest_points(service.database, wanted, _PLOTTED)) is None:
        return None
    points = [point._replace(problem=labels.brief(subject.kernel, point.problem)) for point in subject.points]
    sizes, metrics = speed.sizes_of(points), speed.metrics_of(points)
    size, metric = view.x if view.x in sizes else next(iter(sizes), ""), view.y if view.y in metrics else metrics[0]
    known = result_stats(service.database)
    tflops, gigabytes_per_s = known.tflops[subject.kernel, subject.device], known.gigabytes_per_s[subject.device]
    return {
        "example": results.entry(service.database, points[0].id).result,
        "problems": len(points),
        "capped": subject.is_partial,
        "sizes": sizes,
        "size": size,
        "metrics": {each: speed.METRICS[each] for each in metrics},
        "metric": metric,
        "curves": speed.speed_against(points, size, metric) if size else None,
        "roofline": speed.roofline(points, tflops, gigabytes_per_s) if tflops and gigabytes_per_s else None,
    }


def _shared_limit(result: Result) -> int | None:
    from warptune.kernels.core.targets import TARGETS

    target = TARGETS.get(result.provenance.device.target)
    return target.shared_bytes if target else None


def _fields(text: str) -> dict[str, str]:
    """`m=16 dtype=bf16`, as the pages show a problem."""
    try:
        return dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        raise InvalidInput("Write the problem as name=value pairs, such as m=16 dtype=bf16.", "problem") from None


def _lookup_snippets(
    result: Result, problem: Problem, url: str, *, has_schema: bool, wants_token: bool
) -> dict[str, str]:
    """By language. With no schema to read them, a problem's values must travel as JSON to keep their types."""
    plain = has_schema and all(isinstance(value, int | float | str) for value in problem.values())
    fields = (
        {name: format_value(value) for name, value in problem.items()} if plain else {"_problem": json.dumps(problem)}
    )
    query = urlencode({"device": result.device, **fields}, quote_via=quote)
    address = f"{url}/v1/configs/{quote(result.kernel, safe='')}?{query}"
    authorization = ' -H "Authorization: Bearer $WARPTUNE_TOKEN"' if wants_token else ""
    return {
        "Python": (
            "from warptune import Client\n\n"
            f"client = Client({url!r})\n"
            f"answer = client.best({result.kernel!r}, {problem!r}, device={result.device!r})\n"
            "print(answer.match, answer.config)"
        ),
        "curl": f"curl {shlex.quote(address)}{authorization}",
    }
