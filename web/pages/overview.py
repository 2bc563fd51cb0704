"""The home page: devices, the queue, recent jobs and speedups."""

from contextlib import suppress

from fastapi import APIRouter, BackgroundTasks, Request, Response

from warptune.db.core.paging import Window
from warptune.db.devices import read_inventory
from warptune.db.reports.jobs import job_summaries, queue
from warptune.db.reports.results import result_stats
from warptune.errors import WarptuneError
from warptune.web.backend import Backend, Service
from warptune.web.badges import Labels
from warptune.web.render import page
from warptune.web.speedups import overruled_results, speedup_summaries

_QUEUED_JOBS = 20
_RECENT_JOBS = 6
_SPEEDUP_ROWS = 24

router = APIRouter(include_in_schema=False)


@router.get("/")
def overview(request: Request, service: Service, afterwards: BackgroundTasks) -> Response:
    afterwards.add_task(_warm_up, service)
    labels, database = Labels(service), service.database
    active, active_total = queue(database, _QUEUED_JOBS)
    service.with_waiting([each.job for each in active])
    speeds, speeds_total = speedup_summaries(database, labels, _SPEEDUP_ROWS)
    return page(
        request,
        "overview.html",
        labels=labels,
        devices=service.devices(wait=False),
        scheduler=read_inventory(database).scheduler,
        active=active,
        active_total=active_total,
        recent=job_summaries(database, ("succeeded", "failed", "cancelled"), Window(_RECENT_JOBS))[0],
        speedups=speeds,
        speedups_total=speeds_total,
        overruled=overruled_results(database, labels),
    )


def _warm_up(service: Backend) -> None:
    """Fills the caches that other pages need. Only a service whose dashboard is opened pays for that."""
    result_stats(service.database)
    for kernel in service.catalog.load():
        with suppress(WarptuneError):  # Its own page shows the error.
            service.kernel(kernel.name)
