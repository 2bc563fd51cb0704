"""Every request gets an answer or a 503 in time, and writes take turns so that they leave reads their threads."""

import asyncio
from contextlib import nullcontext

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune.db.core.deadline import Deadline
from warptune.service.api.errors import error_response
from warptune.service.api.login import LOGIN_PATHS

# The others wait with no thread, no connection, and their bodies unread.
MOST_WRITES_AT_ONCE = 4


class TimeLimit:
    """Middleware. The limit is on the time to the first byte.

    A late request is answered for, and not cancelled: its thread would run on, and its turn go to one more.
    """

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app = app
        self._seconds = seconds
        self._turns_to_write = asyncio.Semaphore(MOST_WRITES_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        writes = scope["method"] not in ("GET", "HEAD") and scope["path"] not in LOGIN_PATHS
        with Deadline(self._seconds) as deadline:
            reply = _Reply(scope, receive, send, deadline)
            try:
                async with self._turns_to_write if writes else nullcontext():
                    if not reply.refusal:
                        await self._app(scope, receive, reply.send)
            except asyncio.CancelledError:
                # Only uvicorn cancels a request, when the service stops. It would answer with a 500.
                if reply.has_begun:
                    raise
                if not reply.refusal:
                    await reply.refuse("the service is stopping. Try again.")
            finally:
                reply.timer.cancel()
                if reply.refusal:
                    await reply.refusal


class _Reply:
    """The application's, or a 503 if that comes first."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, deadline: Deadline) -> None:
        self._scope, self._receive, self._send, self._deadline = scope, receive, send, deadline
        self.has_begun = False
        self.refusal: asyncio.Task[None] | None = None
        self.timer = asyncio.get_running_loop().call_later(deadline.seconds, self._time_out)

    async def send(self, message: Message) -> None:
        if self.refusal:
            return
        if not self.has_begun:
            self.has_begun = True
            self.timer.cancel()
            self._deadline.lift()  # An event stream goes on, and so does work after the reply.
        await self._send(message)

    async def refuse(self, detail: str) -> None:
        self._deadline.expire()
        await error_response(Request(self._scope), 503, detail)(self._scope, self._receive, self._send)

    def _time_out(self) -> None:
        self.refusal = asyncio.create_task(self.refuse(str(self._deadline.error())))
