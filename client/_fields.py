"""A problem's fields as the command line, the dashboard and the docs show them, from a kernel's JSON schema."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from warptune._format import MISSING, format_value
from warptune.records import Scalar


class ProblemField(NamedTuple):
    name: str
    description: str
    required: bool
    default: str  # Empty where it has none, or one that follows other fields.
    choices: list[str]
    types: list[str]  # JSON's, without null.

    @property
    def is_number(self) -> bool:
        return set(self.types) <= {"integer", "number"}

    @property
    def values_shown(self) -> str:
        return ", ".join(self.choices) or " or ".join(self.types)

    @property
    def default_shown(self) -> str:
        return "required" if self.required else self.default or MISSING


def problem_fields(schema: Mapping[str, Any]) -> list[ProblemField]:
    fields = []
    for name, declared in schema.get("properties", {}).items():
        every_form = [_resolved(schema, form) for form in declared.get("anyOf", [declared])]
        forms = [form for form in every_form if form.get("type") != "null"]
        listed, default = [*map(_choices, forms)], declared.get("default")
        choices = [format_value(value) for values in listed for value in values] if all(listed) else []
        if choices and default is not None and len(forms) < len(every_form):
            choices.append(format_value(None))
        types = [str(form.get("type", "string")) for form in forms]
        shown = "" if default is None else format_value(default)
        required = name in schema.get("required", ())
        fields.append(ProblemField(name, declared.get("description", ""), required, shown, choices, types))
    return fields


def _resolved(schema: Mapping[str, Any], form: Mapping[str, Any]) -> Mapping[str, Any]:
    """An `Enum` is described apart from the fields that use it."""
    resolved: Mapping[str, Any] = schema.get("$defs", {}).get(form.get("$ref", "").rpartition("/")[2], form)
    return resolved


def _choices(form: Mapping[str, Any]) -> list[Scalar]:
    if "const" in form:
        return [form["const"]]
    return [False, True] if form.get("type") == "boolean" else list(form.get("enum", ()))
