"""Renders the Jinja templates, with their filters and the pages' security headers."""

import math
import re
from datetime import UTC, datetime
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse
from markupsafe import Markup, escape

from warptune import __version__
from warptune._format import (
    MISSING,
    count,
    format_fields,
    format_number,
    format_ratio,
    format_time,
    format_value,
    format_values,
)
from warptune.records import INTERPRETER
from warptune.web.job_form import typed_fields

_HEADERS = {
    # No inline script, no other host, and no frame around us through which to steer a click.
    # Plotly writes inline styles, and draws a heat map as a data: image.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # With `no-cache`, Back would show a page again after Sign out.
    "Cache-Control": "no-store",
}


def page(request: Request, template: str, status: int = 200, **context: object) -> HTMLResponse:
    access = getattr(request.state, "access", None)
    rights = {"access": access, "may_write": access in ("open", "write")}
    return HTMLResponse(
        _templates.get_template(template).render(request=request, **rights, **context), status, _HEADERS
    )


def error_page(request: Request, status: int, title: str, detail: str) -> HTMLResponse:
    return page(request, "error.html", status, title=title, detail=detail)


def link(path: str, /, **parameters: object) -> str:
    """Leaves out the parameters that are None or empty."""
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"{path}?{query}" if query else path


def _link_here(request: Request, /, **changes: object) -> str:
    return link(request.scope["path"], **{**request.query_params, **changes})


def _prose(text: str) -> Markup:
    """A description, with what lies between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{format_number(seconds)} s"
    return f"{format_number(seconds / 60)} min" if seconds < 7200 else f"{format_number(seconds / 3600)} h"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("warptune.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(INTERPRETER=INTERPRETER, MISSING=MISSING, VERSION=__version__, link=link, here=_link_here)
_templates.filters.update(
    counted=count,
    duration=_duration,
    fields=format_fields,
    grouped="{:,}".format,
    log2=math.log2,
    number=format_number,
    percent="{:.1%}".format,
    prose=_prose,
    ratio=format_ratio,
    time=format_time,
    typed=typed_fields,
    utc=_in_utc,
    value=format_value,
    values=format_values,
)
