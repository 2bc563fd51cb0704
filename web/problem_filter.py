"""A typed problem, as the command line takes it: `matmul m=1,16 n=4096`. `m=16, n=4096` will do too."""

from dataclasses import replace

from warptune._arguments import parse_assignments, two_readings
from warptune.db.results import FieldMatch, ResultFilter
from warptune.errors import InvalidInput
from warptune.records import Scalar
from warptune.web.backend import Backend
from warptune.web.job_form import split_words

_MOST_VALUES = 64


def typed_problem(text: str, kernel: str) -> tuple[str, list[str]]:
    """The kernel, which the text may name first, and the `name=value` words."""
    words = split_words(text)
    if words and "=" not in words[0]:
        named, *words = words
        if kernel and named != kernel:
            raise InvalidInput(f"{named[:80]!r} is not {kernel}, nor of the form name=value, as in m=16 dtype=bf16.")
        kernel = named
    return kernel, words


def typed_filter(service: Backend, kernel: str, device: str, text: str) -> ResultFilter:
    """A field matches any of its values. Text with a comma is tried whole too, so `14,336` also finds 14336."""
    kernel, words = typed_problem(text, kernel)
    choices: dict[str, list[Scalar]] = {}
    wholes: dict[str, str] = {}
    for word in words:
        name, _, whole = word.partition("=")
        if word.endswith("=") and word.count("=") == 1:  # Text may be empty.
            choices[name] = [""]
        elif "," in whole.strip(","):
            wholes[name] = whole
    choices |= parse_assignments(word for word in words if word[:-1] not in choices)
    for name, whole in wholes.items():
        readings = two_readings(name, whole.removesuffix(","))
        choices[name].append(readings.one if readings else whole)
    if sum(map(len, choices.values())) > _MOST_VALUES:
        raise InvalidInput(f"A filter takes at most {_MOST_VALUES} values.")

    wanted = service.result_filter(kernel or None, device or None, {}, False)
    fields: dict[str, list[FieldMatch]] = {}
    for name, values in choices.items():
        fields[name] = []
        for value in values:
            try:
                fields[name] += service.result_filter(kernel or None, None, {name: value}, False).fields[name]
            except InvalidInput:
                if name not in wholes or value is not values[-1]:
                    raise
    return replace(wanted, fields=fields)
