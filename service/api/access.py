"""Who may ask for what: tokens, and the checks that keep foreign web pages out."""

import base64
import ipaddress
import secrets

from fastapi import Request, Response
from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from warptune.service.api.errors import Refusal, error_response
from warptune.service.settings import Settings

OPEN_PATHS = ("/healthz",)
_READING_METHODS = ("GET", "HEAD")


def is_loopback(host: str) -> bool:
    """By the name alone: what DNS says of a name is up to whoever owns it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class AccessControl:
    """Middleware, so that no route can forget it. `host` is the name that the operator serves under."""

    def __init__(self, app: ASGIApp, settings: Settings, host: str) -> None:
        self._app = app
        self._settings = settings
        self._host = host.lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            try:
                self._admit(Headers(scope=scope), writes=scope["method"] not in _READING_METHODS)
            except Refusal as refusal:
                return await _refuse(Request(scope), refusal)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _admit(self, headers: Headers, writes: bool) -> None:
        if writes and _is_from_another_site(headers):
            raise Refusal(403, "a web page of another origin may not change anything here.", "Origin")
        if self._settings.wants_token:
            self._check_token(_token_in(headers), writes)
        else:
            self._check_host(headers.get("host", self._host))

    def _check_token(self, given: bytes, writes: bool) -> None:
        if _matches(given, self._settings.token):
            return
        if not _matches(given, self._settings.read_token):
            cause = "the token is not one of this service's" if given else "this service wants a token"
            remedy = "Set WARPTUNE_TOKEN, send `Authorization: Bearer TOKEN`, or give it to a browser as the password"
            raise Refusal(401, f"{cause}. {remedy}.", "Authorization")
        if writes:
            raise Refusal(403, "this token may only read. Use the service's WARPTUNE_TOKEN.", "Authorization")

    def _check_host(self, header: str) -> None:
        # A foreign page can point its own name at 127.0.0.1, and the browser then takes us for that page's origin.
        name = (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()
        if name != self._host and not is_loopback(name):
            remedy = "Use localhost, or start the service with WARPTUNE_TOKEN set"
            raise Refusal(403, f"a service without a token does not answer as {name[:80]!r}. {remedy}.", "Host")


def _is_from_another_site(headers: Headers) -> bool:
    """Browsers set these headers, and a page cannot. Other clients send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()


def _token_in(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    given = credentials.strip().encode("latin-1")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return b""
    return given if scheme.lower() == "bearer" else b""


def _matches(given: bytes, token: SecretStr | None) -> bool:
    return token is not None and secrets.compare_digest(given, token.get_secret_value().encode())


def _refuse(request: Request, refusal: Refusal) -> Response:
    response = error_response(request, refusal.status, str(refusal), refusal.field)
    if refusal.status == 401:
        # Basic makes a browser ask for the token.
        for scheme in ("Bearer", "Basic"):
            response.headers.append("WWW-Authenticate", f'{scheme} realm="warptune"')
    return response
