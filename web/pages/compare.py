"""Two devices, Triton versions, dates or jobs, side by side."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time
from itertools import combinations

from fastapi import APIRouter, Request, Response

from warptune.db.jobs import read_state
from warptune.db.reports.compare import LEAST_NOISE, Side, Verdict, compare
from warptune.db.reports.results import ResultStats, result_stats
from warptune.errors import InvalidInput, unknown_name
from warptune.records import INTERPRETER, DeviceInfo, device_key
from warptune.web.backend import Backend, Service
from warptune.web.badges import Labels
from warptune.web.paging import PageNumber, Paging
from warptune.web.render import page as render

_SUGGESTIONS = 6

router = APIRouter(include_in_schema=False)


@router.get("/compare")
def comparison(
    request: Request, service: Service, kernel: str = "", show: Verdict | None = None, page: PageNumber = 1
) -> Response:
    """Each side is `a.device`, `a.triton`, `a.date` and `a.job`, or the same with `b`."""
    given, database, paging = request.query_params, service.database, Paging(page)
    devices, known = service.devices(wait=False), result_stats(database)
    errors: dict[str, str] = {}
    found = None
    if asked := any(name.startswith(("a.", "b.")) for name in given):
        a, b = (_side(service, letter, given, devices, errors) for letter in "ab")
        kernel_filter = service.result_filter(kernel or None, None, {}, False).kernel
        found = None if errors else compare(database, a, b, kernel_filter, show, paging.rows)
    return render(
        request,
        "compare.html",
        422 if errors else 200,
        labels=Labels(service),
        kernels=known.kernels,
        devices=[device.name for device in devices],
        tritons=sorted(known.tritons),
        errors=errors,
        comparison=found,
        suggestions=[] if asked else _suggestions(known, devices)[:_SUGGESTIONS],
        show=show,
        paging=paging,
        least_noise=LEAST_NOISE,
    )


def _side(
    service: Backend, letter: str, given: Mapping[str, str], devices: Sequence[DeviceInfo], errors: dict[str, str]
) -> Side:
    device, triton, day, job = (
        given.get(f"{letter}.{name}", "").strip() for name in ("device", "triton", "date", "job")
    )
    until = job_id = None
    if device and device_key(device) not in (device_key(known.name) for known in devices):
        errors[f"{letter}.device"] = unknown_name("device", device, (known.name for known in devices))
    if not device and not job:
        errors[f"{letter}.device"] = "Choose a device, or give a job."
    try:
        until = datetime.combine(date.fromisoformat(day), time.max, UTC) if day else None
    except ValueError:
        errors[f"{letter}.date"] = "Write a date as 2026-03-31."
    try:
        if job:
            read_state(service.database, job_id := int(job.removeprefix("#")))
    except ValueError as error:
        errors[f"{letter}.job"] = str(error) if isinstance(error, InvalidInput) else "Give a job's number."
    return Side(device or None, triton or None, until, job_id)


def _suggestions(known: ResultStats, devices: Sequence[DeviceInfo]) -> list[tuple[str, str]]:
    """Pairs of GPUs that have results for one kernel."""
    kernels = {
        device.name: {kernel for kernel, key in known.measured if key == device_key(device.name)}
        for device in devices
        if device.name != INTERPRETER
    }
    return [(a, b) for a, b in combinations(kernels, 2) if kernels[a] & kernels[b]]
