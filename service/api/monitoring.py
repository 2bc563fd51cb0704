"""`/healthz`, and Prometheus metrics."""

import time
from collections.abc import Iterator
from typing import Literal, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune import __version__
from warptune.errors import Unavailable
from warptune.records import Source, State, Status
from warptune.service.api.parameters import Service
from warptune.service.operations import Operations

router = APIRouter(tags=["monitoring"])
_METHODS = ("GET", "HEAD", "POST")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Health(BaseModel):
    status: Literal["ok"]
    version: str


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
def health(service: Service) -> Health:
    """503 while the database does not answer."""
    try:
        service.ping()
    except Unavailable:
        # This route needs no token, so it does not say where the database is.
        raise Unavailable("the database does not answer.") from None
    return Health(status="ok", version=__version__)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """Prometheus' text format."""
    return Response(generate_latest(request.app.state.metrics), media_type="text/plain; version=0.0.4")


def metrics_registry(operations: Operations) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StoredWork(operations))
    return registry


class _StoredWork(Collector):
    """Read at each scrape, so that the figures survive a restart and agree between replicas."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    def collect(self) -> Iterator[Metric]:
        counts = self._operations.counts()
        for what, label, words, stored in (
            ("jobs", "state", State, counts.jobs),
            ("trials", "status", Status, counts.trials),
            ("results", "source", Source, counts.results),
        ):
            values = {word: stored.get(word, 0) for word in get_args(words)}
            yield _gauge(f"warptune_{what}", f"Stored {what}", label, values)
        yield GaugeMetricFamily("warptune_queued_problems", "Problems that wait for a worker", counts.queued_problems)
        devices = self._operations.devices(wait=False)
        yield _gauge("warptune_workers", "Attached workers", "device", {each.name: each.workers for each in devices})
        yield _gauge("warptune_busy_workers", "Workers on a job", "device", {each.name: each.busy for each in devices})


def _gauge(name: str, description: str, label: str, values: dict[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


class RequestMetrics:
    """Middleware. It labels a request with its route's template, so that no client can add series."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "warptune_http_requests", "Requests answered", ["method", "route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "warptune_http_request_seconds", "Time to the first byte", ["route"], buckets=_SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        def record(status: int) -> None:
            route = getattr(scope.get("route"), "path", "other")
            self._requests.labels(scope["method"] if scope["method"] in _METHODS else "other", route, status).inc()
            self._seconds.labels(route).observe(time.perf_counter() - started)

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                record(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except Exception:
            record(500)
            raise
