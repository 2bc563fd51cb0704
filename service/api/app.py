"""The application: routes, pages and middleware put together."""

import threading

from fastapi import FastAPI

from warptune import __version__
from warptune.service.api import catalog, jobs, login, monitoring, recordings, results
from warptune.service.api.access import AccessControl
from warptune.service.api.body import BodyLimit
from warptune.service.api.credentials import Credentials
from warptune.service.api.errors import handle_errors
from warptune.service.api.monitoring import RequestRecorder
from warptune.service.api.openapi import complete_openapi
from warptune.service.api.threads import LookupThreads
from warptune.service.api.time_limit import TimeLimit
from warptune.service.operations import Operations
from warptune.service.settings import Settings
from warptune.web.pages import add_pages


def create_app(operations: Operations, settings: Settings, host: str, stopping: threading.Event) -> FastAPI:
    """`host` is the name that it is served under. Event streams end once `stopping` is set."""
    app = FastAPI(
        title="warptune",
        summary="A benchmarking and autotuning service for Triton GPU kernels",
        version=__version__,
        # FastAPI's own pages of documentation load their scripts from a CDN, so the dashboard serves `/docs`.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.operations = operations
    app.state.request_timeout = settings.request_timeout
    app.state.lookup_threads = LookupThreads()
    app.state.stopping = stopping
    app.state.credentials = Credentials(settings)
    app.state.metrics = monitoring.metrics_registry()
    for routes in (results, jobs, recordings, catalog, monitoring, login):
        app.include_router(routes.router)
    add_pages(app, operations)
    handle_errors(app)
    # A request meets the last of these first.
    app.add_middleware(BodyLimit)
    app.add_middleware(TimeLimit, seconds=settings.request_timeout)
    app.add_middleware(AccessControl, credentials=app.state.credentials, host=host)
    app.add_middleware(RequestRecorder, registry=app.state.metrics)
    complete_openapi(app, settings.wants_token)
    return app
