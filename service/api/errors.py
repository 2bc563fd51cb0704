"""Every error as RFC 9457's `application/problem+json`, or as a page for a browser."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warptune.db.core.records import DamagedRecord
from warptune.errors import InvalidInput, NotFound, QueueFull, WarptuneError
from warptune.service.operations.validation import LONGEST_ECHO, field_path
from warptune.web.render import error_page

MEDIA_TYPE = "application/problem+json"
_log = logging.getLogger(__name__)


class ProblemDetails(BaseModel):
    """An error, in the form of RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause and the remedy")
    field: str | None = Field(description="The part of the request to change, where one is to blame")
    reason: str = Field(description="`detail` without the parts of the request that it names")
    problem_index: int | None = Field(default=None, description="Which of a job's problems was being checked")


class Refusal(InvalidInput):
    """A request refused for a reason that has an HTTP status of its own."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message, field)
        self.status = status


def wants_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "") and not request.scope["path"].startswith("/v1/")


def error_response(request: Request, status: int, detail: str, field: str | None = None, **more: object) -> Response:
    title = HTTPStatus(status).phrase
    if wants_page(request):
        return error_page(request, status, title, detail)
    body = ProblemDetails.model_validate(
        {"title": title, "status": status, "detail": detail, "field": field, "reason": detail, **more}
    )
    return Response(body.model_dump_json(), status, media_type=MEDIA_TYPE)


def handle_errors(app: FastAPI) -> None:
    for kind in (WarptuneError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            return error_response(request, error.status, str(error), error.field)
        case InvalidInput():
            status = 404 if isinstance(error, NotFound) else 422
            more = {"reason": error.reason, "problem_index": error.problem_index}
            return error_response(request, status, str(error), error.field, **more)
        case RequestValidationError():
            return error_response(request, 422, *_explain(error))
        case HTTPException():
            response = error_response(request, error.status_code, _routing_detail(request, error))
            response.headers.update(error.headers or {})
            return response
        case QueueFull():
            response = error_response(request, 429, str(error))
            response.headers["Retry-After"] = "60"
            return response
        case ClientDisconnect():
            return error_response(request, 400, "body: the connection closed before its end.", "body")
        case WarptuneError():
            _log.error("%s", error)
            return error_response(request, 500 if isinstance(error, DamagedRecord) else 503, str(error))
    return error_response(request, 500, "the service failed on this request. Its log has the cause.")


def _routing_detail(request: Request, error: HTTPException) -> str:
    path = request.scope["path"][:LONGEST_ECHO]
    if error.status_code == 404:
        return f"nothing is at {path!r}. /openapi.json lists the routes."
    if error.status_code == 405:
        return f"{path!r} does not take {request.method}. /openapi.json lists its methods."
    return error.detail


def _explain(failure: RequestValidationError) -> tuple[str, str]:
    """The first complaint as a detail and its field."""
    error = failure.errors()[0]
    place, *steps = error["loc"]
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must").replace("should", "must")
    if steps[-1:] == ["bool"] and error["type"] == "bool_type":
        # Pydantic complains once for each member of the union `Scalar`, and names the member as a last step.
        steps, message = steps[:-1], "must be a number, a string, a boolean or null"
    field = field_path(steps) or place
    if error["type"] == "missing":
        return f"{field}: is required. Add it to the request.", field
    given = error.get("input")
    echo = "" if isinstance(given, Mapping | list) else f"; got {repr(given)[:LONGEST_ECHO]}"
    return f"{field}: {message[:1].lower()}{message[1:]}{echo}.", field
