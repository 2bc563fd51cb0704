"""Templates to responses."""

from datetime import UTC, datetime
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from warptune import __version__
from warptune._format import MISSING, count, format_fields, format_number, format_ratio, format_time, format_value
from warptune.records import INTERPRETER

_HEADERS = {
    # No inline script or style, no other host, and no frame around us through which to steer a click.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page(request: Request, template: str, status: int = 200, **context: object) -> HTMLResponse:
    html = _templates.get_template(template).render(request=request, **context)
    return HTMLResponse(html, status, _HEADERS)


def error_page(request: Request, status: int, title: str, detail: str) -> HTMLResponse:
    return page(request, "error.html", status, title=title, detail=detail)


def _query_with(request: Request, **changes: str | None) -> str:
    """A link to this page with some parameters changed. None removes one."""
    return "?" + urlencode({name: value for name, value in {**request.query_params, **changes}.items() if value})


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("warptune.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(INTERPRETER=INTERPRETER, MISSING=MISSING, VERSION=__version__, query_with=_query_with)
_templates.filters.update(
    counted=count,
    fields=format_fields,
    number=format_number,
    ratio=format_ratio,
    time=format_time,
    utc=_in_utc,
    value=format_value,
)
