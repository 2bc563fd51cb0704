"""The form for a new job: its fields from a kernel's schema, and its request from what was typed."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import ValidationError

from warptune._arguments import combine, parse_assignments, parse_one_problem
from warptune._fields import ProblemField, problem_fields
from warptune.errors import InvalidInput, WarptuneError, unknown_name
from warptune.records import JobRequest, KernelInfo, Problem, Scalar

if TYPE_CHECKING:
    from warptune.kernels.core.kernel import Kernel

PREFIX = "problem."
_OPTIONS = ("mode", "device", "trials", "seconds", "trial_timeout_s", "seed", "sampler")
# Where an error can be shown, beside the problem's own fields. Any other goes above the form, under "".
_PLACES = (*_OPTIONS, "suite", "problem", "only", "configs")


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
        raise InvalidInput("A quotation mark is not closed.") from None
