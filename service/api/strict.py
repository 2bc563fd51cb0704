"""Routes that refuse what they would otherwise ignore."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from warptune.errors import InvalidInput, unknown_name
from warptune.service.api.body import JsonRequest
from warptune.service.operations.validation import field_path

# A key of a route's `openapi_extra`. Query parameters that start with its value are fields of a problem.
PROBLEM_PREFIX = "x-problem-prefix"


class StrictRoute(APIRoute):
    """Refuses unknown and repeated query parameters, and reads the body with `JsonRequest`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        extra = self.openapi_extra or {}
        known = _query_names(self.dependant) + [parameter["name"] for parameter in extra.get("parameters", ())]
        prefix = extra.get(PROBLEM_PREFIX)
        body_model: Any = self.body_field.field_info.annotation if self.body_field else None

        async def handle_strictly(request: Request) -> Response:
            _check_url(request, known, prefix)
            if body_model:
                request = JsonRequest(request.scope, request.receive)
                await request.read(body_model)
            return await handle(request)

        return handle_strictly


def _query_names(dependant: Dependant) -> list[str]:
    own = [parameter.alias for parameter in dependant.query_params]
    return own + [name for inner in dependant.dependencies for name in _query_names(inner)]


def _check_url(request: Request, known: Sequence[str], prefix: str | None) -> None:
    pairs = request.query_params.multi_items()
    for name, value in (*request.path_params.items(), *pairs):
        if "\0" in name + value:
            field = field_path([name])
            raise InvalidInput(f"{field}: must not contain the NUL character.", field)
    seen: set[str] = set()
    for name, _ in pairs:
        if name in seen:
            field = field_path([name])
            raise InvalidInput(f"{field}: is given more than once. Give one value.", field)
        seen.add(name)
        if name not in known and (prefix is None or not name.startswith(prefix) or name.startswith("_")):
            choices = [*known, f"{prefix}FIELD"] if prefix else known
            raise InvalidInput(unknown_name("query parameter", name, choices), field_path([name]))
