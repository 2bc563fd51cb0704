"""The API's reference, rendered from its OpenAPI document."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from markupsafe import Markup

from warptune._format import format_value
from warptune.web.render import page

_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "maxLength": "up to {} characters",
    "maxItems": "up to {} items",
}
_SCALAR = {"boolean", "integer", "number", "string", "null"}

router = APIRouter(include_in_schema=False)


@router.get("/docs")
def reference(request: Request) -> Response:
    document = request.app.openapi()
    routes = [
        {"method": method.upper(), "path": path, **operation}
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    ]
    records = document["components"]["schemas"]
    return page(request, "reference.html", routes=routes, records=records, type_of=_type_of, limits_of=_limits_of)


def _type_of(schema: Mapping[str, Any]) -> Markup:
    """In words, with a link to each record."""
    if reference := schema.get("$ref"):
        return Markup('<a href="#{0}">{0}</a>').format(reference.rpartition("/")[2])
    if forms := schema.get("anyOf") or schema.get("oneOf"):
        if {form.get("type") for form in forms} == _SCALAR:
            return Markup("any scalar")
        return Markup(" or ").join(map(_type_of, forms))
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        return Markup(" | ").join(map(format_value, values))
    if schema.get("type") == "array":
        return Markup("list of {}").format(_type_of(schema.get("items", {})))
    if isinstance(values := schema.get("additionalProperties"), Mapping):
        return Markup("object of {}").format(_type_of(values))
    kinds = schema.get("format") or schema.get("type", "any")
    return Markup(" or ").join([kinds] if isinstance(kinds, str) else kinds)


def _limits_of(schema: Mapping[str, Any]) -> Iterator[str]:
    for form in schema.get("anyOf", [schema]):
        yield from (words.format(f"{form[key]:,.0f}") for key, words in _BOUNDS.items() if key in form)
    if schema.get("default") not in (None, [], {}, ""):
        yield f"default {format_value(schema['default'])}"
