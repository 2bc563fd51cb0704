"""The limit on the size of a request's body, for routes and pages alike."""

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune.service.api.errors import Refusal, error_response

MAX_BODY_BYTES = 4 * 2**20
_TOO_LARGE = f"body: the limit is {MAX_BODY_BYTES // 2**20} MiB. Split the request."


class BodyLimit:
    """Middleware. A stated length is refused before any of the body is read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method", "GET") == "GET":
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > MAX_BODY_BYTES:
            return await error_response(Request(scope), 413, _TOO_LARGE, "body")(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise Refusal(413, _TOO_LARGE, "body")
            return message

        return await self._app(scope, receive_within_limit, send)
