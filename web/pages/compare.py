"""Two devices, Triton versions, dates or jobs, side by side."""

from collections.abc import Sequence
from itertools import combinations

from fastapi import APIRouter, Request, Response

from warptune.db.reports.compare import LEAST_NOISE, Side, compare, parse_side
from warptune.db.reports.results import ResultStats, result_stats, version_order
from warptune.errors import InvalidInput
from warptune.records import INTERPRETER, DeviceInfo, Verdict, device_key
from warptune.web.backend import Service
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
    sides: list[Side] = []
    if asked := any(name.startswith(("a.", "b.")) for name in given):
        for prefix in ("a.", "b."):
            own = {name.removeprefix(prefix): value for name, value in given.items() if name.startswith(prefix)}
            try:
                sides.append(parse_side(database, own))
            except InvalidInput as error:
                errors[f"{prefix}{error.field}"] = str(error)
    kernel_filter = service.result_filter(kernel or None, None, {}, False).kernel
    found = compare(database, sides[0], sides[1], kernel_filter) if len(sides) == 2 else None
    return render(
        request,
        "compare.html",
        422 if errors else 200,
        labels=Labels(service),
        kernels=known.kernels,
        devices=[device.name for device in devices],
        tritons=sorted(known.tritons, key=version_order),
        errors=errors,
        comparison=found,
        pairs=found.pairs(show, paging.rows) if found else [],
        suggestions=[] if asked else _suggestions(known, devices)[:_SUGGESTIONS],
        show=show,
        paging=paging,
        least_noise=LEAST_NOISE,
    )


def _suggestions(known: ResultStats, devices: Sequence[DeviceInfo]) -> list[tuple[str, str]]:
    """Pairs of GPUs that have results for one kernel."""
    kernels = {
        device.name: {kernel for kernel, key in known.measured if key == device_key(device.name)}
        for device in devices
        if device.name != INTERPRETER
    }
    return [(a, b) for a, b in combinations(kernels, 2) if kernels[a] & kernels[b]]
