"""The list of kernels, and one kernel."""

import math
from functools import lru_cache

from fastapi import APIRouter, Request, Response
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from warptune._fields import problem_fields
from warptune.db.reports.results import result_stats
from warptune.errors import NotFound, unknown_name
from warptune.records import Implementation
from warptune.web.backend import Service
from warptune.web.badges import Labels
from warptune.web.render import page
from warptune.web.speedups import overruled_results, speedup_summaries

_SPEEDUP_ROWS = 50

router = APIRouter(include_in_schema=False)


@router.get("/kernels")
def kernels(request: Request, service: Service) -> Response:
    labels = Labels(service)
    others = [name for name in result_stats(service.database).kernels if not labels.is_loaded(name)]
    return page(request, "kernels.html", kernels=service.kernels(), others=others)


@router.get("/kernels/{name}")
def kernel(request: Request, service: Service, name: str, target: str = "", source: str = "") -> Response:
    info = service.kernel(name)
    by_name: dict[str, list[Implementation]] = {}
    for each in info.spaces:
        by_name.setdefault(each.name, []).append(each)
    targets = list(dict.fromkeys(each.target for each in info.spaces))
    for what, chosen, known in (("target", target, targets), ("source", source, list(info.source))):
        if chosen and chosen not in known:
            raise NotFound(unknown_name(what, chosen, known), what)
    target = target or next(
        (each.target for each in info.spaces if each.run_on_hardware), targets[0] if targets else ""
    )
    own_module = type(service.catalog.load().get(name)).__module__
    source = source or (own_module if own_module in info.source else next(iter(info.source), ""))
    labels = Labels(service)
    speeds, speeds_total = speedup_summaries(service.database, labels, _SPEEDUP_ROWS, name)
    return page(
        request,
        "kernel.html",
        kernel=info,
        fields=problem_fields(info.problem_schema),
        implementations=by_name,
        targets=targets,
        target=target,
        spaces=[(each, math.prod(map(len, each.space.values()))) for each in info.spaces if each.target == target],
        source=source,
        highlighted=_highlighted(info.source.get(source, "")),
        speedups=speeds,
        speedups_total=speeds_total,
        overruled=overruled_results(service.database, labels, name),
    )


@lru_cache(maxsize=64)
def _highlighted(code: str) -> str:
    """HTML, with the code's own characters escaped."""
    return str(highlight(code, PythonLexer(), HtmlFormatter(nowrap=True)))
