"""From typed words to problems, configs and restrictions. Values stay text: the kernel parses them."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from warptune.errors import InvalidInput
from warptune.records import Config, Problem, Scalar

MOST_PROBLEMS = 10_000
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3}){1,5}")
_MODEL_SIZE_STEP = 128
_TILE = 64


class TwoReadings(NamedTuple):
    one: str
    several: list[str]

    @property
    def one_is_likelier(self) -> bool:
        """A model's sizes are multiples of 128 below a million. A sweep goes in powers of two, or in tiles."""
        parts = [*map(int, self.several)]
        is_sweep = all(part.bit_count() == 1 for part in parts) or all(part % _TILE == 0 for part in parts)
        return len(parts) == 2 and int(self.one) % _MODEL_SIZE_STEP == 0 and not is_sweep


def two_readings(name: str, text: str) -> TwoReadings | None:
    """For `14,336`, which may be one number. `4,096` is refused, as no list has such a member."""
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > 1 and all(map(str.isdecimal, parts)) and any(re.fullmatch(r"0\d+", part) for part in parts):
        raise InvalidInput(f"a comma separates the values of {name}, so write 4096 and not 4,096", name)
    return TwoReadings("".join(parts), parts) if _GROUPED_DIGITS.fullmatch(text) else None


def parse_assignments(words: Iterable[str] | None) -> dict[str, list[Scalar]]:
    """`m=1,16 n=4` as each name's distinct values. A list may end with a comma."""
    choices: dict[str, list[Scalar]] = {}
    for word in words or ():
        name, _, text = word.partition("=")
        name, values = name.strip(), [value.strip() for value in text.removesuffix(",").split(",")]
        if not name or not all(values):
            raise InvalidInput(f"{word[:80]!r} is not of the form name=value or name=value,value")
        if name in choices:
            raise InvalidInput(f"{name} is given twice; several values are written {name}=a,b", name)
        choices[name] = list(dict.fromkeys(values))
    return choices


def parse_sweep(words: Iterable[str] | None) -> dict[str, list[Scalar]]:
    """Like `parse_assignments`, for values that will be combined."""
    choices = parse_assignments(words)
    _check_size(1, choices)
    return choices


def parse_one_problem(words: Iterable[str] | None) -> Problem:
    choices = parse_assignments(words)
    for name, values in choices.items():
        if len(values) > 1:
            readings = two_readings(name, ",".join(map(str, values)))
            hint = f". For one number, write {name}={readings.one}" if readings else ""
            raise InvalidInput(f"{name} has {len(values)} values, but this verb takes one problem{hint}", name)
    return {name: values[0] for name, values in choices.items()}


def combine(bases: Sequence[Problem], choices: dict[str, list[Scalar]]) -> list[tuple[int, Problem]]:
    """Each base with each combination of the choices, without repeats, and with the index of its base."""
    first_with_rest: dict[str, int] = {}
    for index, base in enumerate(bases):
        rest = {name: value for name, value in base.items() if name not in choices}
        first_with_rest.setdefault(json.dumps(rest, sort_keys=True), index)
    _check_size(len(first_with_rest), choices)
    return [
        (index, bases[index] | dict(zip(choices, values, strict=True)))
        for index in first_with_rest.values()
        for values in itertools.product(*choices.values())
    ]


def _check_size(bases: int, choices: dict[str, list[Scalar]]) -> None:
    if (total := bases * math.prod(map(len, choices.values()))) > MOST_PROBLEMS:
        shown = f"{total:,}" if total < 10**18 else "more than 10^18"
        raise InvalidInput(f"that makes {shown} problems, and a job takes at most {MOST_PROBLEMS:,}")


def parse_config(text: str) -> Config:
    try:
        return flat_object(json.loads(text, object_pairs_hook=unique_names))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--config wants JSON such as '{{\"num_warps\": 4}}': {error}", "config") from None


def unique_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json`, which would keep only the last value of a repeated name."""
    if repeated := [name for name, times in Counter(name for name, _ in pairs).items() if times > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice")
    return dict(pairs)


def flat_object(value: object) -> dict[str, Scalar]:
    """`value`, if it has the shape of a problem or a config."""
    if not isinstance(value, dict):
        raise ValueError(f"expected an object, not {json.dumps(value)[:80]}")
    for name, item in value.items():
        if isinstance(item, list | dict) or (isinstance(item, float) and not math.isfinite(item)):
            raise ValueError(f"{name!r} must be one finite number, text, true, false or null")
    return value
