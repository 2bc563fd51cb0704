"""Matching what a user typed against a list of JSON scalars."""

import json
from collections.abc import Iterable

from warptune.records import Scalar


def spelled(value: object) -> str:
    """A value as it is typed on a command line."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def index_of(value: object, choices: Iterable[Scalar]) -> int | None:
    """The place of the choice that `value` means. "true" means True and 4.0 means 4, but the same type wins."""
    listed = list(choices)
    for place, choice in enumerate(listed):
        if type(choice) is type(value) and choice == value:
            return place
    text = spelled(value).strip().lower()
    for place, choice in enumerate(listed):
        if choice == value or text in (spelled(choice).lower(), str(choice).lower()):
            return place
    return None
