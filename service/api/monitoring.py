"""`/healthz`, Prometheus metrics, and the middleware that counts, times and logs each request."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune import __version__
from warptune.errors import Unavailable
from warptune.service.api.parameters import Service
from warptune.service.api.threads import run_probe
from warptune.service.operations import Operations

router = APIRouter(tags=["monitoring"])
_METHODS = ("GET", "HEAD", "POST")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
# Prometheus gives a scrape 10 s.
_LONGEST_PROBE_S = 5
_Reply = TypeVar("_Reply")
_log = logging.getLogger(__name__)


class Health(BaseModel):
    status: Literal["ok"]
    version: str


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def health(request: Request, service: Service) -> Health:
    """503 while the database does not answer."""
    try:
        await _probe(request, service.ping)
    except Unavailable:
        # This route needs no token, so it does not say where the database is.
        raise Unavailable("the database does not answer.") from None
    return Health(status="ok", version=__version__)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request, service: Service) -> Response:
    """Prometheus' text format."""
    try:
        stored = await _probe(request, lambda: list(_stored_work(service)))
    except Unavailable:
        stored = []
    database = CollectorRegistry()
    database.register(_Read([GaugeMetricFamily("warptune_database_up", "1 while the database answers", bool(stored))]))
    database.register(_Read(stored))
    text = generate_latest(request.app.state.metrics) + generate_latest(database)
    return Response(text, media_type="text/plain; version=0.0.4")


def metrics_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


async def _probe(request: Request, work: Callable[[], _Reply]) -> _Reply:
    return await run_probe(work, min(_LONGEST_PROBE_S, request.app.state.request_timeout / 2))


class _Read(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _stored_work(operations: Operations) -> Iterator[Metric]:
    """Read at each scrape, so that the figures survive a restart and agree between replicas."""
    counts, devices = operations.counts(), operations.devices(wait=False)
    workers, busy = {each.name: each.workers for each in devices}, {each.name: each.busy for each in devices}
    yield GaugeMetricFamily("warptune_scheduler_up", "1 while a process schedules", operations.is_scheduled())
    yield GaugeMetricFamily("warptune_queued_problems", "Problems that wait for a worker", counts.queued_problems)
    for kind, name, description, label, values in (
        (GaugeMetricFamily, "warptune_jobs", "Stored jobs", "state", counts.jobs),
        (CounterMetricFamily, "warptune_trials", "Trials ever stored", "status", counts.trials),
        (CounterMetricFamily, "warptune_results", "Results ever stored", "source", counts.results),
        (GaugeMetricFamily, "warptune_workers", "Attached workers", "device", workers),
        (GaugeMetricFamily, "warptune_busy_workers", "Workers on a job", "device", busy),
    ):
        family = kind(name, description, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        yield family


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
