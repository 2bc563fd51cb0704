"""The form for a new job."""

from typing import Annotated, get_args
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from warptune.errors import InvalidInput, WarptuneError
from warptune.records import KernelInfo, Sampler, device_key
from warptune.web.backend import Backend, Service
from warptune.web.job_form import JobForm
from warptune.web.render import page

router = APIRouter(include_in_schema=False)


async def _submitted(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


@router.get("/jobs/new")
def new_job(request: Request, service: Service, kernel: str = "") -> Response:
    """The query fills the form in."""
    return _form_page(request, service, JobForm(_described(service, kernel), request.query_params))


@router.post("/jobs/new")
def submit(request: Request, service: Service, values: Annotated[dict[str, str], Depends(_submitted)]) -> Response:
    form, status = JobForm(_described(service, values.get("kernel", "")), values), 422
    try:
        if wanted := form.request(service.catalog.load().get(form.info.name)):
            return RedirectResponse(f"/jobs/{service.submit(wanted).id}", 303)
    except WarptuneError as error:
        form.refuse(error)
        status = 422 if isinstance(error, InvalidInput) else 503
    return _form_page(request, service, form, status)


def _described(service: Backend, name: str) -> KernelInfo:
    """With no name, the first kernel."""
    chosen = name and service.catalog.load().get(name).name
    return next(info for info in service.kernels() if chosen in ("", info.name))


def _form_page(request: Request, service: Backend, form: JobForm, status: int = 200) -> Response:
    choices = {"kernels": service.kernels(), "devices": service.devices(wait=False), "samplers": get_args(Sampler)}
    return page(request, "new_job.html", status, form=form, device_key=device_key, **choices)
