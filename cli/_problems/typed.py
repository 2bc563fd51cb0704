"""Typed values, where `14,336` may be one number or two."""

import sys
from collections.abc import Iterable

from warptune._arguments import TwoReadings, parse_sweep, two_readings
from warptune.cli._output import tell
from warptune.errors import InvalidInput
from warptune.records import Scalar


def read_sweep(words: Iterable[str] | None) -> dict[str, list[Scalar]]:
    settled = []
    for word in words or ():
        name, equals, text = word.partition("=")
        settled.append(name + equals + settle(name, text))
    return parse_sweep(settled)


def settle(name: str, text: str) -> str:
    """The text with one reading. A terminal is asked. In a script it is a list, unless that is unlikely."""
    if (readings := two_readings(name, text)) is None:
        return text
    question = f"{name}={text} may be one number or {len(readings.several)}"
    remedy = f"Write {name}={readings.one} for one, or end the list with a comma: {name}={text},"
    if sys.stdin.isatty() and sys.stderr.isatty():
        return readings.one if _asks_for_one(question, readings, remedy) else text
    if readings.one_is_likelier:
        raise InvalidInput(f"{question}. {remedy}", name)
    return text


def _asks_for_one(question: str, readings: TwoReadings, remedy: str) -> bool:
    tell(f"{question}:\n  1  {readings.one}\n  2  {' and '.join(readings.several)}")
    print("Which is meant? [1/2] ", end="", file=sys.stderr, flush=True)
    if (answer := sys.stdin.readline().strip()) not in ("1", "2"):
        raise InvalidInput(f"nothing was queued. {remedy}")
    return answer == "1"
