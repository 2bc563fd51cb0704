"""A kernel's configs for one problem on one device, and the one check of their legality."""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.scalars import index_of, spelled
from warptune.records import Config, Device, Scalar

Part = dict[str, list[Scalar]]
UNNAMED_IMPLEMENTATION = "default"
_REPAIR_ATTEMPTS = 20_000


def config_key(config: Mapping[str, Scalar]) -> str:
    return json.dumps(config, sort_keys=True, separators=(",", ":"))


def implementation_of(config: Mapping[str, Scalar]) -> str:
    return str(config.get("implementation", UNNAMED_IMPLEMENTATION))


def configs_of(part: Part) -> Iterator[Config]:
    return (dict(zip(part, values, strict=True)) for values in itertools.product(*part.values()))


def combinations(part: Part) -> int:
    return math.prod(map(len, part.values()))


class Space:
    """The union of `parts`, each the product of its parameters' values. `only` narrows the search, never legality."""

    def __init__(
        self, kernel: Kernel, problem: BaseModel, device: Device, only: Mapping[str, Sequence[Scalar]] | None = None
    ) -> None:
        self.kernel, self.problem, self.device = kernel, problem, device
        with kernel_code(kernel, "space"):
            self._whole = _checked_parts(kernel.space(problem, device))
        self.only = {name: self._known(name, values, "only") for name, values in (only or {}).items()}
        self.parts = _narrowed(self._whole, self.only)
        if not self.parts:
            raise InvalidInput(f"no implementation of {kernel.name} has all of: {', '.join(self.only)}", "only")

    def upgraded(self, config: Mapping[str, Scalar]) -> Config:
        """A stored config in today's form: with the parameters added since, in the space's order and types."""
        for part in self._whole:
            given = {name: value for name, value in self.kernel.added_parameters.items() if name in part} | dict(config)
            if (found := _inside(part, given)) is not None:
                return found
        return dict(config)

    def rejects(self, config: Mapping[str, Scalar]) -> str | None:
        """Why this config cannot be used here. A value outside the space is illegal: nothing vouches for it."""
        config = self.upgraded(config)
        if any(_inside(part, config) is not None for part in self._whole):
            return self.rejects_member(config)
        try:
            for name, value in config.items():
                self._known(name, [value], "config")
        except InvalidInput as error:
            return str(error)
        closest = min(self._whole, key=lambda part: (not _holds(part, config), len(part.keys() ^ config.keys())))
        if missing := [name for name in closest if name not in config]:
            return f"the config lacks {', '.join(missing)}"
        return f"no implementation of {self.kernel.name} takes these values together"

    def rejects_member(self, config: Config) -> str | None:
        """`rejects`, for a config that was drawn from the parts."""
        with kernel_code(self.kernel, "rejects"):
            reason = self.kernel.rejects(self.problem, config, self.device)
        return str(reason) if reason else None

    def skips(self, config: Config) -> bool:
        with kernel_code(self.kernel, "skips"):
            return self.kernel.skips(self.problem, config, self.device)

    def searches(self, config: Config) -> bool:
        """Whether `only` lets this config in."""
        return any(_inside(part, config) is not None for part in self.parts)

    def default(self) -> Config:
        """The kernel's default, or else the legal config inside `only` that is most like it."""
        return self._legal_near(self.parts)

    def complete(self, partial: Mapping[str, Scalar]) -> Config:
        """A legal config with these values, and otherwise as like the default as can be."""
        given = {name: self._known(name, [value], "config") for name, value in partial.items()}
        parts = _narrowed(self._whole, given)
        if not parts:
            raise InvalidInput(f"no implementation of {self.kernel.name} takes {config_key(partial)}", "config")
        return self._legal_near(parts, field="config")

    @cached_property
    def _declared_default(self) -> Config:
        with kernel_code(self.kernel, "default"):
            return dict(self.kernel.default(self.problem, self.device) or {})

    @cached_property
    def starts(self) -> list[Config]:
        with kernel_code(self.kernel, "starts"):
            return [self.upgraded(config) for config in self.kernel.starts(self.problem, self.device)]

    def _legal_near(self, parts: list[Part], field: str | None = None) -> Config:
        default, first_reason = self._declared_default, None
        for part in sorted(parts, key=lambda part: _unlikeness(part, default)):
            others = self.starts if not _holds(part, default) else []
            wanted = min([default, *others], key=lambda config: _unlikeness(part, config))
            start = {name: values[index_of(wanted.get(name, values[0]), values) or 0] for name, values in part.items()}
            for config in _outward_from(start, part, in_order=not wanted):
                if (reason := self.rejects_member(config)) is None:
                    return config
                first_reason = first_reason or reason
        what = "this config is not" if field else f"no config of {self.kernel.name} is"
        raise InvalidInput(f"{what} legal for this problem on {self.device.name}: {first_reason}", field)

    def _known(self, name: str, values: Sequence[Scalar], field: str) -> list[Scalar]:
        choices = _unique([value for part in self._whole for value in part.get(name, [])])
        if not choices:
            raise InvalidInput(unknown_name("parameter", name, {name for part in self._whole for name in part}), field)
        places = [index_of(value, choices) for value in values]
        if not places or None in places:
            given = repr(spelled(values[places.index(None)])[:80]) if places else "an empty list"
            raise InvalidInput(f"{name} cannot be {given}. Its values: {', '.join(map(spelled, choices))}.", field)
        return _unique([choices[place] for place in places if place is not None])


def _unique(values: Sequence[Scalar]) -> list[Scalar]:
    return list({(type(value), value): value for value in values}.values())


def _checked_parts(declared: object) -> list[Part]:
    listed = [declared] if isinstance(declared, Mapping) else declared
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(part, Mapping) for part in listed):
        raise TypeError("it must return a dict of lists, or a list of such dicts")
    return [{str(name): _checked_values(name, values) for name, values in part.items()} for part in listed]


def _checked_values(name: str, declared: object) -> list[Scalar]:
    values: list[Any] = list(declared) if isinstance(declared, list | tuple | range) else [declared]
    finite = all(math.isfinite(value) for value in values if isinstance(value, float))
    if not values or not finite or not all(isinstance(value, Scalar) for value in values):
        raise TypeError(f"{name} needs a list of one or more JSON scalars, not {declared!r}")
    return _unique(values)


def _narrowed(parts: list[Part], only: Part) -> list[Part]:
    narrowed = [
        part | {name: [value for value in part.get(name, []) if value in kept] for name, kept in only.items()}
        for part in parts
    ]
    return [part for part in narrowed if all(part.values())]


def _holds(part: Part, config: Mapping[str, Scalar]) -> bool:
    return all(value in part.get(name, []) for name, value in config.items())


def _unlikeness(part: Part, config: Config) -> tuple[bool, int]:
    lacking = [name for name, value in config.items() if value not in part.get(name, [])]
    return "implementation" in lacking, len(lacking)


def _inside(part: Part, config: Mapping[str, Scalar]) -> Config | None:
    if part.keys() != config.keys() or not _holds(part, config):
        return None
    return {name: values[index_of(config[name], values) or 0] for name, values in part.items()}


def _outward_from(start: Config, part: Part, in_order: bool) -> Iterator[Config]:
    """`start`, then configs ever less like it. A small part is covered whole; a large one is sampled."""
    yield start
    free = [name for name, values in part.items() if len(values) > 1]
    if not in_order:
        for names in itertools.chain(itertools.combinations(free, 1), itertools.combinations(free, 2)):
            nearest_first = {name: _by_nearness(part[name], start[name]) for name in names}
            yield from (start | change for change in configs_of(nearest_first))
    yield from itertools.islice(configs_of(part), _REPAIR_ATTEMPTS)
    if combinations(part) > _REPAIR_ATTEMPTS:
        chance = random.Random(0)
        for _ in range(_REPAIR_ATTEMPTS):
            yield {name: chance.choice(values) for name, values in part.items()}


def _by_nearness(values: list[Scalar], to: Scalar) -> list[Scalar]:
    here = values.index(to)
    return [values[place] for place in sorted(range(len(values)), key=lambda place: abs(place - here))[1:]]
