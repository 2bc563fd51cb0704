"""Signing in to the dashboard, and out."""

import re
from contextlib import suppress
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.requests import ClientDisconnect

from warptune.service.api.credentials import COOKIE, LOGIN_S, Credentials
from warptune.service.api.errors import Refusal
from warptune.web.render import page

LOGIN_PATHS = ("/login", "/logout")
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="warptune"'}
# A browser takes `//name` and `/\name` for another host, and drops tabs and line ends before it looks.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")
_LARGEST_KEPT_FORM_BYTES = 32_000  # It travels in an address.

router = APIRouter(include_in_schema=False)


def login_page(request: Request, status: int, next_url: str, error: str | None = None) -> Response:
    response = page(request, "login.html", status, next_url=next_url, error=error)
    if status == 401:
        response.headers.update(CHALLENGE)
    return response


async def ask_to_sign_in(request: Request) -> Response:
    """Signing in leads back to the page. A form has a page at its action, which takes its values as a query."""
    path, query = (request.scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
    error = None
    if request.method not in ("GET", "HEAD"):
        error = "Your login has ended, so nothing was submitted or cancelled. Sign in, and you can send it again."
        query = await _unsent_form(request)
    return login_page(request, 401, f"{path}?{query}" if query else path, error)


async def _unsent_form(request: Request) -> str:
    """The sender is not known, so little of it is read."""
    body = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            if len(body := body + chunk) > _LARGEST_KEPT_FORM_BYTES:
                return ""
    return urlencode(parse_qsl(body.decode(errors="replace")))


@router.get("/login")
async def login_form(request: Request, next: str = "/") -> Response:
    if request.state.access == "open":
        return _redirect(next)
    return login_page(request, 200, next)


@router.post("/login")
async def login(request: Request) -> Response:
    try:
        form = dict(parse_qsl((await request.body()).decode(errors="replace"), max_num_fields=8))
    except ValueError:
        raise Refusal(400, "body: the form has the fields `token` and `next`.", "body") from None
    next_url = form.get("next", "/")
    response = _redirect(next_url)
    if request.state.access == "open":
        return response
    credentials: Credentials = request.app.state.credentials
    if (access := credentials.access_of_token(form.get("token", "").strip().encode())) is None:
        return login_page(request, 401, next_url, "That is not one of this service's tokens.")
    # Behind a TLS proxy, only the browser's word tells that it speaks HTTPS.
    secure = request.headers.get("origin", "").startswith("https://")
    response.set_cookie(COOKIE, credentials.new_cookie(access), LOGIN_S, secure=secure, httponly=True, samesite="lax")
    return response


@router.post("/logout")
async def logout() -> Response:
    response = _redirect("/login")
    response.delete_cookie(COOKIE, httponly=True)
    return response


def _redirect(url: str) -> Response:
    return RedirectResponse(url if _OWN_PATH.fullmatch(url) else "/", 303)
