"""The form for a new job: its request from what was typed, and each error beside its field."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import ValidationError

from warptune._arguments import TwoReadings, combine, parse_assignments, parse_one_problem, two_readings
from warptune._fields import ProblemField, problem_fields
from warptune._format import format_value
from warptune.errors import InvalidInput, WarptuneError, unknown_name
from warptune.records import Job, JobRequest, KernelInfo, Problem, Scalar

if TYPE_CHECKING:
    from warptune.kernels.core.kernel import Kernel

PREFIX = "problem."
_OPTIONS = ("mode", "device", "trials", "seconds", "trial_timeout_s", "seed", "sampler")
# Where an error can be shown, beside the problem's own fields. Any other goes above the form, under "".
_PLACES = (*_OPTIONS, "suite", "problem", "only", "configs")


class JobForm:
    """`values` are as typed. With `earlier`, that job's problems are taken as a suite's are."""

    def __init__(self, info: KernelInfo, values: Mapping[str, str], earlier: Job | None = None) -> None:
        self.info, self.fields, self.earlier = info, problem_fields(info.problem_schema), earlier
        self.values = {name: value.strip() for name, value in values.items()}
        self.errors: dict[str, str] = {}  # By the field's name in the form.
        self.involved: dict[str, str] = {}  # Further fields that an error is about, each with that error's place.
        self.questions: dict[str, TwoReadings] = {}  # By the field's name in the form.

    def request(self, kernel: "Kernel") -> JobRequest | None:
        """None if there are errors."""
        fields: dict[str, object] = {name: self.values[name] for name in _OPTIONS if self.values.get(name)}
        with self._blaming("only"):
            fields["only"] = parse_assignments(split_words(self.values.get("only", "")))
        with self._blaming("configs"):
            lines = filter(str.strip, self.values.get("configs", "").splitlines())
            fields["configs"] = [parse_one_problem(split_words(line)) for line in lines]
        problems = self.problems(kernel)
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
        self._blame(place if known else "", error.reason if isinstance(error, InvalidInput) else str(error))

    def problems(self, kernel: "Kernel") -> list[Problem]:
        """Each problem of the suite and of the earlier job, with each combination of the values typed."""
        bases = list(self.earlier.problems) if self.earlier else []
        if suite := self.values.get("suite"):
            if suite not in self.info.suites:
                self.errors["suite"] = unknown_name("suite", suite, self.info.suites)
            bases += self.info.suites.get(suite, [])
        choices: dict[str, list[Scalar]] = {}
        for field in self.fields:
            with self._blaming(PREFIX + field.name):
                if typed := self.values.get(PREFIX + field.name):
                    choices[field.name] = self._values(kernel, field, typed)
                elif field.required and not (suite or bases):
                    raise InvalidInput("Give a value, or choose a suite." if self.info.suites else "Give a value.")
        with self._blaming("problem"):
            return [problem for _, problem in combine(bases or [{}], choices)]
        self.involved |= {PREFIX + name: "problem" for name, values in choices.items() if len(values) > 1}
        return [{}]

    def _values(self, kernel: "Kernel", field: ProblemField, typed: str) -> list[Scalar]:
        from warptune.kernels.core.problems import parse_field

        if not field.is_number:
            return [parse_field(kernel, field.name, typed)]
        unsure = [found for word in typed.split() if (found := two_readings(field.name, word.rstrip(",")))]
        # `1,128,` is a list here as on the command line, but `14,336, 28,672` is not settled by its commas.
        if unsure and not (typed.endswith(",") and len(typed.split()) == 1):
            self.questions[PREFIX + field.name] = _whole_readings(field.name, typed)
            raise InvalidInput(f"Is {','.join(unsure[0].several)} one number or {len(unsure[0].several)}?")
        words = list(dict.fromkeys(typed.replace(",", " ").split())) or [typed]
        combine([{}], {field.name: [*words]})  # Refuses too many before each is parsed.
        return [parse_field(kernel, field.name, word) for word in words]

    @contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            self._blame(place, str(error))

    def _blame(self, place: str, message: str) -> None:
        """A rule about several fields blames none, but its message names them or their values."""
        self.errors[place] = message
        if place not in ("problem", "only"):
            return
        named = [PREFIX + field.name for field in self.fields if place == "problem" and _names(message, field.name)]
        chosen = [PREFIX + field.name for field in self.fields if field.choices] + ["mode", "device"]
        valued = [name for name in chosen if self.values.get(name) and _names(message, self.values[name])]
        self.involved |= dict.fromkeys([*named, *valued], place)


def values_of(job: Job) -> dict[str, str]:
    """What the form holds to run this job again."""
    options = {name: format_value(value) for name in _OPTIONS if (value := getattr(job, name))}
    only = shlex.join(f"{name}={','.join(map(format_value, values))}" for name, values in job.only.items())
    configs = "\n".join(map(typed_fields, job.configs))
    return {"kernel": job.kernel, "job": str(job.id), **options, "only": only, "configs": configs}


def typed_fields(fields: Mapping[str, Scalar]) -> str:
    """A problem or a config as the forms take it."""
    return shlex.join(f"{name}={format_value(value)}" for name, value in fields.items())


def split_words(text: str) -> list[str]:
    """As a shell would, but `m=1, 16, n = 4` is two words, as is `m=1,n=4`."""
    try:
        pieces = shlex.split(re.sub(r"(?<=\d),(?=[^\W\d]\w*=)", ", ", text))
    except ValueError:
        raise InvalidInput("A quotation mark is not closed.") from None
    words: list[str] = []
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=False):
        is_value = "=" not in piece and not following.startswith("=")
        if words and (piece.startswith("=") or (is_value and words[-1].endswith((",", "=")))):
            words[-1] += piece
        else:
            words.append(piece)
    return words


def _whole_readings(name: str, typed: str) -> TwoReadings:
    """Of all that was typed in a field."""
    words = [word.rstrip(",") for word in typed.split()]
    joined = [found.one if (found := two_readings(name, word)) else word for word in words]
    return TwoReadings(", ".join(joined), typed.replace(",", " ").split())


def _names(message: str, word: str) -> bool:
    return re.search(rf"(?<![\w'-]){re.escape(word)}(?![\w-])", message) is not None
