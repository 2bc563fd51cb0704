"""How the command line and the dashboard write times, rates, problems and configs."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from warptune.records import Problem, Scalar

MISSING = "–"


def format_number(value: float | None) -> str:
    """Three significant digits or more, and never an exponent: `0.0123`, `12.3`, `1,234`."""
    if value is None:
        return MISSING
    rounded = float(f"{value:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(abs(rounded)))) if rounded and math.isfinite(rounded) else 0
    return f"{value:,.{min(decimals, 9)}f}"


def format_time(us: float | None) -> str:
    """Microseconds in the unit that suits them: `12.3 µs`, `1.23 ms`, `4.50 s`."""
    if us is None:
        return MISSING
    for unit, size in (("µs", 1.0), ("ms", 1e3)):
        if us / size < 999.5:
            return f"{format_number(us / size)} {unit}"
    return f"{format_number(us / 1e6)} s"


def format_ratio(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.2f}×"


def format_value(value: Scalar) -> str:
    """A value as it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value)


def format_values(values: Sequence[Scalar]) -> str:
    """A parameter's values. A long run of even steps is `8, 16, …, 256`."""
    numbers = sorted(value for value in values if type(value) is int)
    if len(numbers) < len(values):
        return ", ".join(map(format_value, values))
    if len(numbers) > 6 and len({high - low for low, high in pairwise(numbers)}) == 1:
        return f"{numbers[0]}, {numbers[1]}, …, {numbers[-1]}"
    return ", ".join(map(str, numbers))


def format_fields(fields: Mapping[str, Scalar]) -> str:
    """A problem or a config as it is typed on the command line: `m=1 n=2 bias=false`."""
    return " ".join(f"{name}={format_value(value)}" for name, value in fields.items())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shared_fields(problems: Sequence[Problem]) -> Problem:
    """What all these problems have in common. It is said once, so that each row shows what differs."""
    return {name: value for name, value in problems[0].items() if all(each.get(name) == value for each in problems)}
