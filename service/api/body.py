"""A request's body: reading its JSON, and the limits on its size."""

import codecs
import math
from typing import Any, get_args

import pydantic_core
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune._recordings import LARGEST_CALL_BYTES
from warptune.errors import InvalidInput, unknown_name
from warptune.service.api.errors import Refusal, error_response
from warptune.service.operations.validation import field_path

_Steps = tuple[str | int, ...]
RECORDINGS_PATH = "/v1/recordings"
CALLS_PATH = f"{RECORDINGS_PATH}/calls"
MAX_BODY_BYTES = 4 * 2**20
# A form needs no more. Python splits one slowly, and anyone may post the login's.
MAX_FORM_BYTES = 2**18
MOST_VALUES = 500_000
MOST_OBJECTS = 50_000
# For all of them, at any depth. A record may set a lower limit.
_LONGEST: dict[type, tuple[int, str]] = {list: (10_000, "items"), dict: (4_096, "fields"), str: (65_536, "characters")}


class JsonRequest(Request):
    """A request whose body `read` has checked. FastAPI then validates what it gets from `json`."""

    _content: bytes
    _document: Any

    async def read(self, model: type[BaseModel]) -> None:
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json":
            raise Refusal(415, "the body must be JSON. Send `Content-Type: application/json`.", "Content-Type")
        self._content = await super().body()
        await run_in_threadpool(self._parse, model)

    def _parse(self, model: type[BaseModel]) -> None:
        # Parsed, `[],` takes twenty times its bytes. Each value but the first follows one of these marks.
        if sum(map(self._content.count, b",[{")) > MOST_VALUES:
            raise Refusal(413, f"body: the limit is {MOST_VALUES:,} values. Split the request.", "body")
        # As a record, an object takes over a kilobyte.
        if self._content.count(b"{") > MOST_OBJECTS:
            raise Refusal(413, f"body: the limit is {MOST_OBJECTS:,} objects. Split the request.", "body")
        try:
            self._document = pydantic_core.from_json(self._content.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise Refusal(400, f"body: must be valid JSON in UTF-8; {error}.", "body") from None
        if not isinstance(self._document, dict):
            raise InvalidInput(f"body: must be a JSON object with fields of: {', '.join(model.model_fields)}.", "body")
        _check(self._document, model, ())

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> Any:
        return self._document


def _check(value: object, model: type[BaseModel] | None, steps: _Steps) -> None:
    """Refuses the fields that `model` would ignore, and values that are too long or that a database cannot store."""
    if isinstance(value, dict | list | str):
        longest, unit = _LONGEST[type(value)]
        if len(value) > longest:
            field = field_path(steps) or "body"
            raise InvalidInput(f"{field}: must have at most {longest} {unit}; it has {len(value)}.", field)
    if isinstance(value, dict):
        known = model.model_fields if model else {}
        for name, item in value.items():
            if model and name not in known:
                raise InvalidInput(unknown_name("field", name, known), field_path((*steps, name)))
            _check(name, None, steps)
            _check(item, _model_in(known[name].annotation) if model else None, (*steps, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check(item, model, (*steps, index))
    elif fault := _fault_of(value):
        raise InvalidInput(f"{field_path(steps)}: {fault}.", field_path(steps))


def _fault_of(value: object) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"must be a finite number; got {value}"
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return "is too large: an integer must fit in 64 bits"
    if isinstance(value, str) and "\0" in value:
        return "must not contain the NUL character"
    return None


def _model_in(annotation: object) -> type[BaseModel] | None:
    """The record type in `Record`, `Record | None` or `list[Record]`."""
    candidates = (annotation, *get_args(annotation))
    return next((kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


class BodyLimit:
    """Middleware. A stated length is refused before any of the body is read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method", "GET") == "GET":
            return await self._app(scope, receive, send)
        is_json = scope["path"].startswith("/v1/")
        limit, shown = (MAX_BODY_BYTES, "4 MiB") if is_json else (MAX_FORM_BYTES, "256 KiB")
        too_large = f"body: the limit is {shown}. Split the request."
        if scope["path"] == CALLS_PATH:
            limit, too_large = LARGEST_CALL_BYTES, f"body: the limit is {LARGEST_CALL_BYTES >> 20} MiB for a call."
        if int(Headers(scope=scope).get("content-length", 0)) > limit:
            return await error_response(Request(scope), 413, too_large, "body")(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise Refusal(413, too_large, "body")
            return message

        return await self._app(scope, receive_within_limit, send)
