"""The routes that look up, browse and publish results."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from warptune.records import (
    Answer,
    Comparison,
    Job,
    Page,
    Published,
    Refused,
    Result,
    ResultBatch,
    Tuning,
    WrongConfig,
    WrongConfigBatch,
)
from warptune.service.api.parameters import Paging, Service
from warptune.service.api.strict import PROBLEM_PREFIX, StrictRoute

router = APIRouter(prefix="/v1", tags=["results"], route_class=StrictRoute)
_FILTER_PREFIX = "problem."
_Imported = Annotated[bool, Query(description="Labels it `imported` rather than `published`")]
_Side = Annotated[str, Query(description="`job=7`, or `device=NAME[,triton=VERSION][,date=2026-03-31]`")]
# The route reads these itself: FastAPI would take a fifth of a lookup's time to fill its arguments.
_LOOKUP_PARAMETERS = [
    {"name": name, "in": "query", "required": False, "schema": {"type": "string"}, "description": description}
    for name, description in {
        "device": "May be left out where only one kind is attached",
        "_triton": "The caller's Triton version",
        "_fingerprint": "The caller's, separated by commas",
        "_problem": "The problem as a JSON object",
    }.items()
]


@router.get(
    "/configs/{kernel}", response_model=Answer, openapi_extra={PROBLEM_PREFIX: "", "parameters": _LOOKUP_PARAMETERS}
)
async def best_config(request: Request, kernel: str) -> Response:
    """The config to use for a problem, and how well it is known to fit."""
    problem = dict(request.query_params)
    device, triton = problem.pop("device", None), problem.pop("_triton", None)
    fingerprints = filter(None, problem.pop("_fingerprint", "").split(","))
    best = partial(request.app.state.operations.best, device=device, triton=triton, fingerprints=fingerprints)
    answer = await request.app.state.lookup_threads.run(partial(best, kernel, problem))
    # Given the record, FastAPI would validate it again.
    return Response(answer.model_dump_json(), media_type="application/json")


@router.get("/results", openapi_extra={PROBLEM_PREFIX: _FILTER_PREFIX})
def list_results(
    service: Service,
    request: Request,
    paging: Paging,
    kernel: str | None = None,
    device: str | None = None,
    winners: Annotated[bool, Query(description="Only those that a lookup can give")] = False,
    unchecked: Annotated[bool, Query(description="Every stored winner, for a caller that judges them itself")] = False,
) -> Page[Result]:
    """The newest first."""
    given = request.query_params.items()
    problem = {name.removeprefix(_FILTER_PREFIX): value for name, value in given if name.startswith(_FILTER_PREFIX)}
    return service.results_page(
        kernel=kernel,
        device=device,
        problem=problem,
        winners=winners,
        unchecked=unchecked,
        limit=paging.limit,
        cursor=paging.cursor,
    )


@router.get("/compare")
def compare_results(service: Service, paging: Paging, a: _Side, b: _Side, kernel: str | None = None) -> Comparison:
    """Each side's newest result for each problem, judged by its ratio to a baseline that both sides raced."""
    return service.compare(a, b, kernel=kernel, limit=paging.limit, cursor=paging.cursor)


@router.get("/wrong-configs")
def list_wrong_configs(service: Service, paging: Paging, kernel: str | None = None) -> Page[WrongConfig]:
    """The configs that were found wrong, the newest first."""
    return service.wrong_configs_page(kernel=kernel, limit=paging.limit, cursor=paging.cursor)


@router.post("/wrong-configs")
def add_wrong_configs(service: Service, batch: WrongConfigBatch) -> Page[WrongConfig | Refused]:
    """Stores configs that were found wrong elsewhere. One that is refused does not keep out the others."""
    return Page(items=service.add_wrong_configs(batch.wrong_configs))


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


@router.post("/tunings", status_code=201)
def publish_tuning(service: Service, tuning: Tuning) -> Job:
    """Stores the trials of `autotune` for a key, as a finished job. The first winner of a key keeps its place."""
    return service.publish_tuning(tuning)


@router.post("/results/batch")
def publish_results(service: Service, batch: ResultBatch, imported: _Imported = False) -> Page[Published | Refused]:
    """Stores many results in one transaction. One that is refused does not keep out the others."""
    return Page(items=service.publish_all(batch.results, imported=imported))
