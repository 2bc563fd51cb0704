"""Counts, times and logs each request."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_METHODS = ("GET", "HEAD", "POST")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_log = logging.getLogger(__name__)


class RequestRecorder:
    """Middleware. It labels a request with its route's template, so that no client can add series."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "warptune_http_requests", "Requests answered", ["method", "route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "warptune_http_request_seconds", "Time to the first byte", ["route"], buckets=_SECONDS, registry=registry
        )
        # Finding a series by its labels costs more than all else here.
        self._series: dict[tuple[str, str, int], tuple[Counter, Histogram, int]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        answered = False

        async def send_and_record(message: Message) -> None:
            nonlocal answered
            if not answered:
                answered = True
                self._record(scope, message["status"], time.perf_counter() - started)
            await send(message)

        try:
            return await self._app(scope, receive, send_and_record)
        except Exception:
            if not answered:
                self._record(scope, 500, time.perf_counter() - started)
            raise

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else "other"
        route = getattr(scope.get("route"), "path", "other")
        if (key := (method, route, status)) not in self._series:
            self._series[key] = self._requests.labels(*key), self._seconds.labels(route), _level(method, status)
        requests, durations, level = self._series[key]
        requests.inc()
        durations.observe(seconds)
        if _log.isEnabledFor(level):
            # Not the query, where a careless client may have put its token.
            asked = {
                "method": scope["method"],
                "path": scope["path"][:200],
                "client": (scope.get("client") or [None])[0],
            }
            _log.log(level, "request", extra={**asked, "status": status, "seconds": round(seconds, 4)})


def _level(method: str, status: int) -> int:
    """Lookups come in thousands a second, so reads are left to the metrics."""
    if status >= 500:
        return logging.ERROR
    return logging.INFO if method == "POST" or status in (401, 403) else logging.DEBUG
