"""Checks of input that several operations share, and how an error names the field at fault."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from warptune.errors import InvalidInput

LONGEST_ECHO = 80


@contextmanager
def within(place: str, *, has_fields: bool = True, problem_index: int | None = None) -> Iterator[None]:
    """Names the part of the request, such as `problems[3].m`, in an error raised about that part alone."""
    try:
        yield
    except InvalidInput as error:
        field = f"{place}.{error.field}" if error.field and has_fields else place
        raise InvalidInput(f"{field}: {error}", field, reason=error.reason, problem_index=problem_index) from None


@contextmanager
def validating() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        # Beyond three steps, Pydantic's path only names the members of a union.
        field = field_path(fault["loc"][:3])
        raise InvalidInput(f"{field}: {fault['msg'][0].lower()}{fault['msg'][1:]}", field) from None


def check_storable(value: object, field: str, largest_bytes: int) -> None:
    """For values that no kernel vouches for. What passes is given back exactly as it came."""
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{field} holds text that is not valid Unicode", field) from None
    except ValueError:
        raise InvalidInput(f"{field} holds a number that is too large, or not a number", field) from None
    if size > largest_bytes:
        raise InvalidInput(f"{field} takes {size:,} bytes as JSON, and the limit is {largest_bytes:,}", field)


def check_name(text: str, field: str, longest: int) -> None:
    if not (text.replace("_", " ").strip() and text.isprintable() and len(text) <= longest):
        raise InvalidInput(f"{field} must be printable text of 1 to {longest} characters", field)


def field_path(steps: Iterable[str | int]) -> str:
    """`problems[0].m` for `("problems", 0, "m")`."""
    parts = (f"[{step}]" if isinstance(step, int) else f".{step[:LONGEST_ECHO]}" for step in steps)
    return "".join(parts).removeprefix(".")
