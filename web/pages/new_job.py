"""The form for a new job, and the problems that it would queue."""

import re
from collections.abc import Mapping
from typing import Annotated, get_args
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from warptune.db.jobs import read_job
from warptune.errors import InvalidInput, WarptuneError
from warptune.records import Problem, Sampler, device_key
from warptune.web.backend import Backend, Service
from warptune.web.badges import Labels
from warptune.web.job_form import JobForm, values_of
from warptune.web.render import page

_PREVIEWED = 24
_ANSWER = "reading."

router = APIRouter(include_in_schema=False)


async def _submitted(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


@router.get("/jobs/new")
def new_job(request: Request, service: Service) -> Response:
    """The query fills the form in, perhaps with what was typed for another kernel."""
    form = _form(service, request.query_params)
    if form.values.get("suite") not in form.info.suites:
        form.values.pop("suite", None)
    return _form_page(request, service, form)


@router.get("/jobs/{job_id}/again")
def again(request: Request, service: Service, job_id: int) -> Response:
    return _form_page(request, service, _form(service, values_of(read_job(service.database, job_id))))


@router.get("/jobs/new/problems")
def preview(request: Request, service: Service) -> Response:
    form = _form(service, request.query_params)
    kernel, labels = service.catalog.load().get(form.info.name), Labels(service)
    from warptune.kernels.core.problems import parse_with_fields

    problems = form.problems(kernel)
    shown: list[Problem] = []
    try:
        if not form.errors:
            shown = [labels.brief(kernel.name, parse_with_fields(kernel, each)[1]) for each in problems[:_PREVIEWED]]
    except InvalidInput as error:
        form.errors["problem"] = str(error)
    # A field that is still empty is no mistake yet.
    errors = {name: message for name, message in form.errors.items() if form.values.get(name) or name == "problem"}
    return page(request, "problem_preview.html", shown=shown, total=len(problems), errors=errors)


@router.post("/jobs/new")
def submit(request: Request, service: Service, values: Annotated[dict[str, str], Depends(_submitted)]) -> Response:
    form, status = _form(service, values), 422
    try:
        if wanted := form.request(service.catalog.load().get(form.info.name)):
            return RedirectResponse(f"/jobs/{service.submit(wanted).id}", 303)
    except WarptuneError as error:
        form.refuse(error)
        status = 422 if isinstance(error, InvalidInput) else 503
    return _form_page(request, service, form, status)


def _form(service: Backend, given: Mapping[str, str]) -> JobForm:
    """With no kernel named, the first one's. The answer to a question replaces the text that raised it."""
    chosen = given.get("kernel") and service.catalog.load().get(given["kernel"]).name
    info = next(info for info in service.kernels() if not chosen or chosen == info.name)
    values = {name: value for name, value in given.items() if not name.startswith(_ANSWER)}
    for name, typed in values.items():
        answer = given.get(_ANSWER + name, "")
        if answer and re.search(r"\d,\d", typed) and _digits(answer) == _digits(typed):
            values[name] = answer
    earlier = None
    if number := values.get("job"):
        if not (number.isdecimal() and len(number) < 20):
            raise InvalidInput("job must be a job's number", "job")
        earlier = read_job(service.database, int(number))
    return JobForm(info, values, earlier if earlier and earlier.kernel == info.name else None)


def _digits(text: str) -> str:
    return "".join(text.replace(",", " ").split())


def _form_page(request: Request, service: Backend, form: JobForm, status: int = 200) -> Response:
    choices = {"kernels": service.kernels(), "devices": service.devices(wait=False), "samplers": get_args(Sampler)}
    return page(request, "new_job.html", status, form=form, device_key=device_key, **choices)
