"""The errors that warptune raises on purpose. Each message is written for the user."""

import difflib
from collections.abc import Iterable

_LONGEST_FIELD = 200


class WarptuneError(Exception):
    """The base of every error that warptune raises on purpose."""


class InvalidInput(WarptuneError, ValueError):
    """The request cannot be served as written. `field` names the part to change, where one is to blame.

    `reason` is the message without the parts of the request that it names, for a caller that names them its own way.
    `problem_index` is that of the job's problem which was being checked.
    """

    def __init__(
        self, message: str, field: str | None = None, *, reason: str | None = None, problem_index: int | None = None
    ) -> None:
        super().__init__(message)
        self.field = field and field[:_LONGEST_FIELD]  # An unknown field's name is the sender's own text.
        self.reason, self.problem_index = reason or message, problem_index


class NotFound(InvalidInput):
    """The request names a kernel, job or device that does not exist."""


class Unauthorized(WarptuneError):
    """The service wants a token, or another one."""


class Unavailable(WarptuneError):
    """The service or its database could not be reached, or failed."""


class QueueFull(Unavailable):
    """The job was not queued, as too much work waits already."""


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the closest one."""
    choices = sorted(known)
    shown = str(name)[:80]
    by_lower_case = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(shown.lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[closest[0]]!r}?" if closest else ""
    return f"unknown {what} {shown!r}.{hint} Known: {', '.join(choices) or 'none'}."
