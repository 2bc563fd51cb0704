"""Parsing a kernel's problems, and the keys that they are stored under."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.kernel import EXACT_MARK, Exact, Kernel
from warptune.kernels.core.scalars import index_of, spelled
from warptune.records import Problem, Scalar

_LARGEST_INTEGER = 2**53  # the largest that every JSON reader holds exactly
_LONGEST_TEXT = 200


def parse_problem(kernel: Kernel, fields: Mapping[str, object]) -> BaseModel:
    """The kernel's own problem object. Values may be text, as a query or a command line gives them."""
    return parse_with_fields(kernel, fields)[0]


def parse_with_fields(kernel: Kernel, fields: Mapping[str, object]) -> tuple[BaseModel, Problem]:
    """`parse_problem`, and the `problem_fields` of what it gives. Every lookup comes through here."""
    typed = {name: _typed(name, _field(kernel, name), value) for name, value in fields.items()}
    with kernel_code(kernel, "Problem"):
        try:
            problem = _validated(kernel.Problem, typed)
        except ValidationError as error:
            raise _explained(kernel, error) from None
    dumped = problem_fields(problem)
    for name, value in dumped.items():
        _check_storable(name, getattr(problem, name) if value is None else value)
    return problem, dumped


def parse_field(kernel: Kernel, name: str, text: object) -> Scalar:
    """One field's value, as `problem_fields` would give it."""
    field = _field(kernel, name)
    adapter: TypeAdapter[Any] = TypeAdapter(field.rebuild_annotation())
    try:
        value: Scalar = adapter.dump_python(adapter.validate_python(_typed(name, field, text)), mode="json")
    except ValidationError as error:
        raise _explained(kernel, error, name) from None
    _check_storable(name, value)
    return value


def problem_fields(problem: BaseModel) -> Problem:
    """Every field, with the defaults filled in."""
    dumped: Problem = problem.__pydantic_serializer__.to_python(problem, mode="json", by_alias=False)
    known = _fields_of(type(problem))
    return dumped if dumped.keys() == known.keys() else {name: dumped[name] for name in dumped if name in known}


def problem_key(problem: BaseModel) -> str:
    """Defaults are left out, so that a field added later leaves the keys of stored problems as they are."""
    return _as_key(essential_fields(problem))


def family_key(problem: BaseModel) -> str:
    """The same for problems that differ only in their sizes."""
    ranging = sizes(problem)
    return _as_key({name: value for name, value in essential_fields(problem).items() if name not in ranging})


def essential_fields(problem: BaseModel) -> Problem:
    """The fields without which it would be another problem. A default may be an alias, or follow another field."""
    return dict(_essential(type(problem), json.dumps(problem_fields(problem))))


def sizes(problem: BaseModel) -> dict[str, int]:
    values = {name: getattr(problem, name) for name in size_fields(type(problem))}
    return {name: value for name, value in values.items() if type(value) is int}


def distance(ours: Mapping[str, int], theirs: Mapping[str, int]) -> float:
    """How many doublings lie between two sets of sizes."""
    return math.hypot(*(doublings(ours.get(name, 0)) - doublings(theirs.get(name, 0)) for name in {*ours, *theirs}))


def doublings(size: int) -> float:
    return math.log2(size) if size > 0 else -1 - math.log2(1 - size)


def suites(kernel: Kernel) -> dict[str, list[Problem]]:
    declared: Any = kernel.suites
    with kernel_code(kernel, "suites"):
        named = declared() if callable(declared) else declared
        return {name: list(map(dict, listed)) for name, listed in named.items()}


def suite(kernel: Kernel, name: str) -> list[Problem]:
    known = suites(kernel)
    if name not in known:
        raise InvalidInput(unknown_name(f"{kernel.name} suite", name, known), "suite")
    return known[name]


def _validated(schema: type[BaseModel], fields: Mapping[str, object]) -> BaseModel:
    """Pydantic takes a default as written. Validating it too makes leaving a field out the same as giving it."""
    known = _fields_of(schema)
    problem = schema.model_validate(fields, by_name=True)
    if len(fields) == len(known):
        return problem
    values = vars(problem)
    return schema.model_validate({name: values[name] for name in known}, by_name=True)


@cache
def _fields_of(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    """Pydantic's own accessor is slow."""
    return schema.model_fields


@cache
def _defaults_of(schema: type[BaseModel]) -> dict[str, object]:
    """The last field first."""
    return {name: field.default for name, field in reversed(_fields_of(schema).items()) if not field.is_required()}


@lru_cache(maxsize=16_384)
def _essential(schema: type[BaseModel], fields_json: str) -> Problem:
    whole: Problem = json.loads(fields_json)
    optional = _defaults_of(schema)
    usual = {name for name, default in optional.items() if whole.get(name) == default}
    kept = whole
    # Those at their declared default can nearly always go together, which spares a validation for each.
    for names in usual, *({name} for name in optional):
        if not names.isdisjoint(kept):
            without = {name: value for name, value in kept.items() if name not in names}
            with suppress(Exception):  # a validator cannot do without it
                if problem_fields(_validated(schema, without)) == whole:
                    kept = without
    return kept


def _as_key(fields: Problem) -> str:
    return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def _field(kernel: Kernel, name: str) -> FieldInfo:
    known = _fields_of(kernel.Problem)
    if name not in known:
        raise InvalidInput(unknown_name(f"{kernel.name} field", name, known), name)
    return known[name]


def _parts(annotation: object) -> Iterator[object]:
    """An annotation and all that is nested in it."""
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _parts(argument)


@cache
def size_fields(schema: type[BaseModel]) -> tuple[str, ...]:
    def is_size(field: FieldInfo) -> bool:
        parts = [*_parts(field.annotation), *field.metadata]
        return int in parts and EXACT_MARK not in parts and Exact not in parts

    return tuple(name for name, field in schema.model_fields.items() if is_size(field))


def _typed(name: str, field: FieldInfo, value: object) -> object:
    """Mends the two things that Pydantic's lax mode gets wrong here: true is no size, and "2" is `Literal[2]`."""
    refuses_booleans, choices = _reading_of(field)
    if refuses_booleans and isinstance(value, bool):
        raise InvalidInput(f"{name} must be an integer, not {spelled(value)}", name)
    place = index_of(value, choices) if choices and isinstance(value, str) else None
    return value if place is None else choices[place]


@cache
def _reading_of(field: FieldInfo) -> tuple[bool, list[Scalar]]:
    parts = list(_parts(field.annotation))
    choices = [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]
    if type(None) in parts and str not in parts:
        choices.append(None)
    return int in parts and bool not in parts, choices


def _check_storable(name: str, value: object) -> None:
    if isinstance(value, int):
        if abs(value) > _LARGEST_INTEGER:
            raise InvalidInput(f"{name} is too large: the limit is {_LARGEST_INTEGER}", name)
    elif isinstance(value, str):
        if len(value) > _LONGEST_TEXT or not value.isprintable():
            raise InvalidInput(f"{name} must be printable text of at most {_LONGEST_TEXT} characters", name)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidInput(f"{name} must be a finite number", name)


def _explained(kernel: Kernel, error: ValidationError, field: str | None = None) -> InvalidInput:
    faults = error.errors()
    names = [field or (str(fault["loc"][0]) if fault["loc"] else None) for fault in faults]
    if missing := [str(name) for name, fault in zip(names, faults, strict=True) if fault["type"] == "missing"]:
        return InvalidInput(f"a problem of {kernel.name} needs {', '.join(missing)}", missing[0])
    name, message = names[0], faults[0]["msg"].removeprefix("Value error, ")
    if name is None:
        return InvalidInput(message)
    given = ascii(faults[0]["input"])[:80]
    return InvalidInput(f"{name} is {given}: {message[0].lower()}{message[1:]}", name)


def is_scalar_field(field: FieldInfo) -> bool:
    containers = (list, tuple, dict, set, frozenset, BaseModel)
    types = [get_origin(part) or part for part in _parts(field.annotation) if get_origin(part) is not Annotated]
    return not any(isinstance(part, type) and issubclass(part, containers) for part in types)
