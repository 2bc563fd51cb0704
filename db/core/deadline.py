"""The time by which a request must be answered. Work for it waits no longer for the database, and stores nothing late.

It is a context variable, so it follows the request to its thread. The scheduler and the commands have none.
"""

import math
import time
from contextvars import ContextVar

from warptune.errors import Unavailable


class Deadline:
    """A context manager. It never lengthens one that is in force."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._at = time.monotonic() + min(seconds, time_left())

    def __enter__(self) -> "Deadline":
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    def lift(self) -> None:
        self._at = math.inf

    def expire(self) -> None:
        self._at = -math.inf

    def error(self) -> Unavailable:
        return Unavailable(
            f"no answer within {self.seconds:g} s: the database is locked or does not answer, or the service is "
            "overloaded. Try again."
        )


_current: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def time_left() -> float:
    """In seconds. Infinite without a deadline."""
    return deadline._at - time.monotonic() if (deadline := _current.get()) else math.inf


def check_deadline() -> None:
    if (deadline := _current.get()) and time_left() <= 0:
        raise deadline.error()
