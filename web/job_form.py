"""The form for a new job: its fields from a kernel's schema, and its request from what was typed."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from warptune._arguments import combine, parse_assignments, parse_one_problem
from warptune._format import format_value
from warptune.errors import InvalidInput, WarptuneError, unknown_name
from warptune.records import JobRequest, KernelInfo, Problem, Scalar

if TYPE_CHECKING:
    from warptune.kernels.core.kernel import Kernel

PREFIX = "problem."
_OPTIONS = ("mode", "device", "trials", "seconds", "trial_timeout_s", "seed", "sampler")
# Where an error can be shown, beside the problem's own fields. Any other goes above the form, under "".
_PLACES = (*_OPTIONS, "suite", "problem", "only", "configs")


class ProblemField(NamedTuple):
    name: str
    description: str
    required: bool
    default: str  # Empty where it has none, or one that follows other fields.
    choices: list[str]
    is_number: bool


def problem_fields(schema: Mapping[str, Any]) -> list[ProblemField]:
    fields = []
    for name, declared in schema.get("properties", {}).items():
        forms = [_resolved(schema, form) for form in declared.get("anyOf", [declared])]
        listed = [_choices(form) for form in forms if form.get("type") != "null"]
        default = declared.get("default")
        choices = [format_value(value) for values in listed for value in values] if all(listed) else []
        if choices and default is not None and len(listed) < len(forms):
            choices.append(format_value(None))
        is_number = all(form.get("type") in ("integer", "number", "null") for form in forms)
        shown = "" if default is None else format_value(default)
        required = name in schema.get("required", ())
        fields.append(ProblemField(name, declared.get("description", ""), required, shown, choices, is_number))
    return fields


class JobForm:
    """`values` are as typed. `errors` has a message for each field to mend, by the field's name in the form."""

    def __init__(self, info: KernelInfo, values: Mapping[str, str]) -> None:
        self.info, self.fields = info, problem_fields(info.problem_schema)
        self.values = {name: value.strip() for name, value in values.items()}
        self.errors: dict[str, str] = {}

    def request(self, kernel: "Kernel") -> JobRequest | None:
        """None if there are errors."""
        fields: dict[str, object] = {name: self.values[name] for name in _OPTIONS if self.values.get(name)}
        with self._blaming("only"):
            fields["only"] = parse_assignments(_words(self.values.get("only", "")))
        with self._blaming("configs"):
            lines = filter(str.strip, self.values.get("configs", "").splitlines())
            fields["configs"] = [parse_one_problem(_words(line)) for line in lines]
        problems = self._problems(kernel)
        try:
            request = JobRequest.model_validate({**fields, "kernel": kernel.name, "problems": problems}, strict=False)
        except ValidationError as error:
            for fault in error.errors():
                self.errors[str(fault["loc"][0])] = fault["msg"].replace("Input should", "Must")
            return None
        return None if self.errors else request

    def refuse(self, error: WarptuneError) -> None:
        """Files the service's refusal under the field that it blames."""
        blamed = getattr(error, "field", None) or ""
        # The user wrote no list, so its indexes would tell them nothing.
        place = re.sub(r"\[\d+\]", "", blamed).replace("problems", "problem", 1)
        known = place in _PLACES or place in (PREFIX + field.name for field in self.fields)
        self.errors[place if known else ""] = error.reason if isinstance(error, InvalidInput) else str(error)

    def _problems(self, kernel: "Kernel") -> list[Problem]:
        """Each of the suite's problems, with each combination of the values typed."""
        bases: list[Problem] = [{}]
        if suite := self.values.get("suite"):
            if suite not in self.info.suites:
                self.errors["suite"] = unknown_name("suite", suite, self.info.suites)
            bases = self.info.suites.get(suite) or bases
        choices: dict[str, list[Scalar]] = {}
        for field in self.fields:
            with self._blaming(PREFIX + field.name):
                if typed := self.values.get(PREFIX + field.name):
                    choices[field.name] = _values(kernel, field, typed)
                elif field.required and not suite:
                    raise InvalidInput("Give a value, or choose a suite." if self.info.suites else "Give a value.")
        with self._blaming("problem"):
            return [problem for _, problem in combine(bases, choices)]
        return bases

    @contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            self.errors[place] = str(error)


def _values(kernel: "Kernel", field: ProblemField, typed: str) -> list[Scalar]:
    from warptune.kernels.core.problems import parse_field

    if not field.is_number:
        return [parse_field(kernel, field.name, typed)]
    words = list(dict.fromkeys(typed.replace(",", " ").split())) or [typed]
    if any(re.fullmatch(r"0\d+", word) for word in words):
        raise InvalidInput("A comma separates values, so write 4096 and not 4,096.")
    combine([{}], {field.name: [*words]})  # Refuses too many before each is parsed.
    return [parse_field(kernel, field.name, word) for word in words]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise InvalidInput("A quotation badge is not closed.") from None


def _resolved(schema: Mapping[str, Any], form: Mapping[str, Any]) -> Mapping[str, Any]:
    """An `Enum` is described apart from the fields that use it."""
    resolved: Mapping[str, Any] = schema.get("$defs", {}).get(form.get("$ref", "").rpartition("/")[2], form)
    return resolved


def _choices(form: Mapping[str, Any]) -> list[Scalar]:
    if "const" in form:
        return [form["const"]]
    return [False, True] if form.get("type") == "boolean" else list(form.get("enum", ()))
