"""`/healthz`, and Prometheus metrics."""

from collections.abc import Iterator
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel

from warptune import __version__
from warptune.errors import Unavailable
from warptune.service.api.parameters import Service
from warptune.service.operations import Operations

router = APIRouter(tags=["monitoring"])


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
        try:
            stored = list(self._read())
        except Unavailable:
            stored = []
        yield GaugeMetricFamily("warptune_database_up", "1 while the database answers", bool(stored))
        yield from stored

    def _read(self) -> Iterator[Metric]:
        counts, devices = self._operations.counts(), self._operations.devices(wait=False)
        workers, busy = {each.name: each.workers for each in devices}, {each.name: each.busy for each in devices}
        yield GaugeMetricFamily("warptune_scheduler_up", "1 while a process schedules", self._operations.is_scheduled())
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
