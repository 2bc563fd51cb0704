"""What a token or a login cookie may do."""

import hashlib
import hmac
import time
from typing import Literal

from warptune.service.settings import Settings

# `open`: the service has no token, and everyone who can reach it may write.
Access = Literal["open", "read", "write"]

COOKIE = "warptune_login"
LOGIN_S = 14 * 86_400


class Credentials:
    """A cookie is its expiry, signed with the token. So every replica can check it, and a new token voids it."""

    def __init__(self, settings: Settings) -> None:
        self.wanted = settings.wants_token
        self._code_token = settings.code_token
        self.accepts_code = settings.code_token is not None
        self._tokens: dict[Access, bytes] = {}
        if settings.read_token:
            self._tokens["read"] = settings.read_token.get_secret_value().encode()
        if settings.token:
            self._tokens["write"] = settings.token.get_secret_value().encode()

    def access_of_token(self, given: bytes) -> Access | None:
        for access, token in self._tokens.items():
            if hmac.compare_digest(given, token):
                return access
        return None

    def is_code_token(self, given: bytes) -> bool:
        return self._code_token is not None and hmac.compare_digest(given, self._code_token.get_secret_value().encode())

    def access_of_cookie(self, cookie: str) -> Access | None:
        expiry = cookie.partition(".")[0][:20]
        for access in self._tokens:
            if hmac.compare_digest(cookie.encode(), self._signed(expiry, access).encode()):
                return access if time.time() < int(expiry) else None
        return None

    def new_cookie(self, access: Access) -> str:
        return self._signed(str(int(time.time()) + LOGIN_S), access)

    def _signed(self, expiry: str, access: Access) -> str:
        signature = hmac.new(self._tokens[access], f"{COOKIE} {expiry}".encode(), hashlib.sha256)
        return f"{expiry}.{signature.hexdigest()}"
