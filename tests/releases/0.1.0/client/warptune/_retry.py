"""Sending a request until the service answers it."""

import random
import time

import httpx

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 2.0
# What the service says while its database is away, and a proxy while the service is.
_PASSING_FAULTS = (502, 503, 504)


class Sender:
    """Every request of the API may be repeated: a submission by its `Idempotency-Key`, and the others by nature."""

    def __init__(self, http: httpx.Client, retry_seconds: float) -> None:
        self._http = http
        self._retry_seconds = retry_seconds
        self._has_connected = False

    def send(self, request: httpx.Request) -> httpx.Response:
        """Tries for `retry_seconds` from the first failure, and then gives or raises the last one."""
        deadline, pause = None, _FIRST_PAUSE_S
        while True:
            outcome = self._try(request)
            if isinstance(outcome, httpx.Response) and outcome.status_code not in _PASSING_FAULTS:
                return outcome
            deadline = deadline or time.monotonic() + self._retry_seconds
            if (left := deadline - time.monotonic()) <= 0:
                if isinstance(outcome, httpx.Response):
                    return outcome
                raise outcome
            # The jitter keeps a fleet's clients from returning together. It leaves the program's own seed alone.
            time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    def _try(self, request: httpx.Request) -> httpx.Response | httpx.TransportError:
        outcome: httpx.Response | httpx.TransportError
        try:
            outcome = self._http.send(request)
        except httpx.TransportError as error:
            # Where nothing has ever listened, a wrong URL is likelier than a restart.
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._has_connected:
                raise
            outcome = error
        self._has_connected = True
        return outcome
