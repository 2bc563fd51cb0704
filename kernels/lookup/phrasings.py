"""Parses a lookup's problem. Most differ from an earlier one only in their sizes, and those take a short cut."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from pydantic import BaseModel

from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import family_key, parse_with_fields, sizes
from warptune.kernels.core.scalars import index_of
from warptune.records import Problem, Scalar

# The problem, its fields, its sizes and its family's key.
Parsed = tuple[BaseModel, Problem, dict[str, int], str]

_MOST_PHRASINGS = 4096
_MOST_DIGITS = 15


class _Phrasing(NamedTuple):
    """What came of a request with these options."""

    options: Problem  # Those that were given, in the types that Pydantic takes.
    values: dict[str, Any]
    fields: Problem
    sizes: dict[str, int]
    family: str
    # The values with no option given. A default may follow a size, and the family's key leaves out the defaults.
    defaults: dict[str, Any] | None


class Phrasings:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._validate = kernel, kernel.Problem.__pydantic_validator__.validate_python
        self._required = [name for name, field in kernel.Problem.model_fields.items() if field.is_required()]
        self._size_names: set[str] = set()
        self._known: dict[tuple[object, ...], _Phrasing] = {}

    def parse(self, given: Mapping[str, Scalar]) -> Parsed:
        """The kernel's validators always run. The short cut is taken if they change the sizes alone, as given."""
        key, numbers = self._split(given)
        if (known := self._known.get(key)) is not None:
            problem, fields = self.validated({**given, **known.options}), known.fields | numbers
            is_alike = problem is not None and vars(problem) == known.values | numbers
            if problem is not None and is_alike and self._has_defaults(known.defaults, fields, numbers):
                return problem, fields, known.sizes | numbers, known.family
        problem, fields = parse_with_fields(self._kernel, given)
        ranging, family = sizes(problem), family_key(problem)
        self._learn(given, _Phrasing({}, dict(vars(problem)), dict(fields), dict(ranging), family, None))
        return problem, fields, ranging, family

    def validated(self, fields: Mapping[str, object]) -> BaseModel | None:
        try:
            problem: BaseModel = self._validate(fields, by_name=True)
        except Exception:  # A validator may raise anything.
            return None
        return problem

    def _split(self, given: Mapping[str, Scalar]) -> tuple[tuple[object, ...], dict[str, int]]:
        key: list[object] = []
        numbers = {}
        for name, value in given.items():
            key.append(name)
            if name in self._size_names and len(text := str(value)) <= _MOST_DIGITS and text.isdecimal():
                numbers[name] = int(text)
            else:
                key.append(repr(value))
        return tuple(key), numbers

    def _has_defaults(self, defaults: dict[str, Any] | None, fields: Problem, numbers: dict[str, int]) -> bool:
        if defaults is None:
            return True
        plain = self.validated({name: fields[name] for name in self._required})
        return plain is not None and vars(plain) == defaults | {n: numbers[n] for n in self._required if n in numbers}

    def _learn(self, given: Mapping[str, Scalar], found: _Phrasing) -> None:
        self._size_names.update(found.sizes)
        key, numbers = self._split(given)
        if not numbers.items() <= found.sizes.items():
            return
        if len(given) > len(self._required):
            if (plain := self.validated({name: found.fields[name] for name in self._required})) is None:
                return
            found = found._replace(defaults=vars(plain))
        for name in given.keys() - numbers.keys():
            if index_of(given[name], [found.fields[name]]) is not None:
                found.options[name] = found.fields[name]
        if len(self._known) >= _MOST_PHRASINGS:
            self._known.clear()
        self._known[key] = found


phrasings_of = cache(Phrasings)
