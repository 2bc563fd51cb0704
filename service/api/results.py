"""The routes that look up, browse and publish results."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from warptune.records import Answer, Page, Published, Refused, Result, ResultBatch
from warptune.service.api.parameters import Paging, Service
from warptune.service.api.quick_lookups import read_lookup
from warptune.service.api.strict import PROBLEM_PREFIX, StrictRoute

router = APIRouter(prefix="/v1", tags=["results"], route_class=StrictRoute)
_FILTER_PREFIX = "problem."
_Imported = Annotated[bool, Query(description="Labels it `imported` rather than `published`")]


@router.get("/configs/{kernel}", openapi_extra={PROBLEM_PREFIX: ""})
def best_config(
    service: Service,
    request: Request,
    kernel: str,
    device: Annotated[str | None, Query(description="May be left out where only one kind is attached")] = None,
    triton: Annotated[str | None, Query(alias="_triton", description="The caller's Triton version")] = None,
    fingerprints: Annotated[str, Query(alias="_fingerprint", description="The caller's, separated by commas")] = "",
    opaque: Annotated[str | None, Query(alias="_problem", description="The problem as a JSON object")] = None,
) -> Answer:
    """The config to use for a problem, and how well it is known to fit."""
    problem, _, (_, given) = read_lookup(request.query_params)
    return service.best(kernel, problem, device=device, triton=triton, fingerprints=given or ())


LOOKUP_ROUTE = router.routes[-1]


@router.get("/results", openapi_extra={PROBLEM_PREFIX: _FILTER_PREFIX})
def list_results(
    service: Service,
    request: Request,
    paging: Paging,
    kernel: str | None = None,
    device: str | None = None,
    winners: Annotated[bool, Query(description="Only those that a lookup can give")] = False,
) -> Page[Result]:
    """The newest first."""
    given = request.query_params.items()
    problem = {name.removeprefix(_FILTER_PREFIX): value for name, value in given if name.startswith(_FILTER_PREFIX)}
    return service.results_page(
        kernel=kernel, device=device, problem=problem, winners=winners, limit=paging.limit, cursor=paging.cursor
    )


@router.post("/results", status_code=201, responses={200: {"model": Published, "description": "It was there already"}})
def publish_result(
    service: Service,
    result: Result,
    response: Response,
    imported: _Imported = False,
) -> Published:
    """Stores a result that was measured elsewhere. It never displaces one that this service measured."""
    published = service.publish(result, imported=imported)
    response.status_code = 201 if published.stored else 200
    return published


@router.post("/results/batch")
def publish_results(service: Service, batch: ResultBatch, imported: _Imported = False) -> Page[Published | Refused]:
    """Stores many results in one transaction. One that is refused does not keep out the others."""
    return Page(items=service.publish_all(batch.results, imported=imported))
