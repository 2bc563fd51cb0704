"""Signing in to the dashboard, and out."""

import re
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from warptune.service.api.credentials import COOKIE, LOGIN_S, Credentials
from warptune.service.api.errors import Refusal
from warptune.web.render import page

LOGIN_PATHS = ("/login", "/logout")
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="warptune"'}
# A browser takes `//name` and `/\name` for another host, and drops tabs and line ends before it looks.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")

router = APIRouter(include_in_schema=False)


def login_page(request: Request, status: int, next_url: str, error: str | None = None) -> Response:
    response = page(request, "login.html", status, next_url=next_url, error=error)
    if status == 401:
        response.headers.update(CHALLENGE)
    return response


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
