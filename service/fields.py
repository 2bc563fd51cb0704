"""How an error names the part of a request that is at fault."""

from collections.abc import Iterable

LONGEST_ECHO = 80


def field_path(steps: Iterable[str | int]) -> str:
    """`problems[0].m` for `("problems", 0, "m")`."""
    parts = (f"[{step}]" if isinstance(step, int) else f".{step[:LONGEST_ECHO]}" for step in steps)
    return "".join(parts).removeprefix(".")
