"""Who may ask for what, and the checks that keep foreign web pages out."""

import ipaddress
from functools import lru_cache

from fastapi import Request, Response
from starlette.requests import cookie_parser
from starlette.types import ASGIApp, Receive, Scope, Send

from warptune.records import CODE_TOKEN_HEADER
from warptune.service.api.body import RECORDINGS_PATH
from warptune.service.api.credentials import COOKIE, Access, Credentials
from warptune.service.api.errors import Refusal, error_response, wants_page
from warptune.service.api.login import CHALLENGE, LOGIN_PATHS, ask_to_sign_in
from warptune.service.operations.recordings import ACCEPTS_NO_CODE

HEALTH_PATH = "/healthz"
# The login page needs its styles. They are the package's own files.
_PUBLIC_FOLDER = "/static/"
_READING_METHODS = ("GET", "HEAD")
_Headers = dict[bytes, bytes]


def is_loopback(host: str) -> bool:
    """By the name alone: what DNS says of a name is up to whoever owns it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class AccessControl:
    """Middleware, so that no route can forget it. `host` is the name that the operator serves under.

    It sets `request.state.access` to an `Access`, or to None for someone who has yet to sign in.
    Every lookup passes here, so it reads the headers as they came.
    """

    def __init__(self, app: ASGIApp, credentials: Credentials, host: str) -> None:
        self._app = app
        self._credentials = credentials
        self._host = host.lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            access = scope.setdefault("state", {})["access"] = self._access_of(headers)
            try:
                self._admit(scope["method"], scope["path"], headers, access)
            except Refusal as refusal:
                response = await _refuse(Request(scope, receive), refusal)
                return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    def _access_of(self, headers: _Headers) -> Access | None:
        if not self._credentials.wanted:
            return "open"
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer":
            return self._credentials.access_of_token(token.strip())
        cookies = cookie_parser(headers.get(b"cookie", b"").decode("latin-1"))
        return self._credentials.access_of_cookie(cookies.get(COOKIE, ""))

    def _admit(self, method: str, path: str, headers: _Headers, access: Access | None) -> None:
        if path == HEALTH_PATH:
            return
        writes = method not in _READING_METHODS
        if _is_from_another_origin(headers) and (writes or headers.get(b"sec-fetch-dest") != b"document"):
            raise Refusal(403, "a web page of another origin may link to this service, and nothing more.", "Origin")
        if access == "open":
            # A foreign page can point its own name at 127.0.0.1, and the browser then takes us for its origin.
            if name := _foreign_name(headers.get(b"host", b""), self._host):
                remedy = "Use localhost, or start the service with WARPTUNE_TOKEN set"
                raise Refusal(403, f"a service without a token does not answer as {name[:80]!r}. {remedy}.", "Host")
        elif path in LOGIN_PATHS or path.startswith(_PUBLIC_FOLDER):
            return
        elif access is None:
            cause = "the token is not one of this service's" if b"authorization" in headers else "a token is needed"
            remedy = "Set WARPTUNE_TOKEN, send `Authorization: Bearer TOKEN`, or sign in at /login"
            raise Refusal(401, f"{cause}. {remedy}.", "Authorization")
        elif writes and access == "read":
            raise Refusal(403, "this token may only read. Use the service's WARPTUNE_TOKEN.", "Authorization")
        if path.startswith(RECORDINGS_PATH):
            self._admit_code(headers.get(CODE_TOKEN_HEADER.lower().encode(), b"").strip())

    def _admit_code(self, token: bytes) -> None:
        if not self._credentials.accepts_code:
            raise Refusal(403, f"{ACCEPTS_NO_CODE}.", CODE_TOKEN_HEADER)
        if not self._credentials.is_code_token(token):
            cause = "the code token is not this service's" if token else "a recording holds code, which needs a token"
            remedy = f"Set WARPTUNE_CODE_TOKEN to the service's, or send it as `{CODE_TOKEN_HEADER}`"
            raise Refusal(403, f"{cause}. {remedy}.", CODE_TOKEN_HEADER)


def _is_from_another_origin(headers: _Headers) -> bool:
    """Browsers set these headers, and a page cannot. Other clients send neither."""
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    # Over plain HTTP to another machine, a browser sends only this one.
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"").lower()


@lru_cache(maxsize=16)
def _foreign_name(header: bytes, own_name: str) -> str | None:
    host = header.decode("latin-1").lower()
    name = (host[1:].partition("]") if host.startswith("[") else host.partition(":"))[0]
    return None if name == own_name or is_loopback(name) else name


async def _refuse(request: Request, refusal: Refusal) -> Response:
    if refusal.status != 401:
        return error_response(request, refusal.status, str(refusal), refusal.field)
    if wants_page(request):
        return await ask_to_sign_in(request)
    response = error_response(request, 401, str(refusal), refusal.field)
    response.headers.update(CHALLENGE)
    return response
