"""Corrections to the OpenAPI document that FastAPI generates."""

from typing import Any

from fastapi import FastAPI

from warptune.records import CODE_TOKEN_HEADER
from warptune.service.api.access import HEALTH_PATH
from warptune.service.api.body import RECORDINGS_PATH
from warptune.service.api.errors import MEDIA_TYPE, ProblemDetails
from warptune.service.api.events import EVENT_SCHEMA, EventStream
from warptune.service.api.strict import PROBLEM_PREFIX

_ERROR = {"content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}}


def complete_openapi(app: FastAPI, wants_token: bool) -> None:
    """Adds what FastAPI cannot see: our errors and events, the token, and the parameters that a kernel defines."""
    document = app.openapi()
    schemas = document["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    schemas["ProblemDetails"] = ProblemDetails.model_json_schema()
    document["components"]["securitySchemes"] = {
        "token": {"type": "http", "scheme": "bearer"},
        "code_token": {"type": "apiKey", "in": "header", "name": CODE_TOKEN_HEADER},
    }
    for path, operations in document["paths"].items():
        for operation in operations.values():
            responses = operation["responses"]
            responses.pop("422", None)
            responses["4XX"] = {"description": "Refused: `detail` names the field and the remedy", **_ERROR}
            responses["503"] = {"description": "The database or a needed package is not available", **_ERROR}
            if stream := responses.get("200", {}).get("content", {}).get(EventStream.media_type):
                stream["schema"] = EVENT_SCHEMA
            if wants_token and path != HEALTH_PATH:
                operation["security"] = [{"token": []}]
            if path.startswith(RECORDINGS_PATH):
                operation.setdefault("security", [{}])[0]["code_token"] = []
            if PROBLEM_PREFIX in operation:
                operation["parameters"].append(_problem_parameter(operation.pop(PROBLEM_PREFIX)))


def _problem_parameter(prefix: str) -> dict[str, Any]:
    scalar = {"type": ["string", "number", "boolean"]}
    return {
        "name": "problem",
        "in": "query",
        "description": f"Fields of the kernel's `problem_schema`, one parameter each: `{prefix}m=16&{prefix}n=4096`",
        "style": "form",
        "explode": True,
        "schema": {"type": "object", "propertyNames": {"pattern": f"^{prefix}"}, "additionalProperties": scalar},
    }
