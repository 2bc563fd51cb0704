"""One lookup, and what `choose` would work out for it. What many lookups share is worked out once."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache

from pydantic import BaseModel
from pydantic_core import from_json

from warptune.errors import InvalidInput
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import parse_problem, sizes
from warptune.kernels.core.space import Space
from warptune.kernels.lookup.phrasings import phrasings_of
from warptune.kernels.lookup.rank import Caller
from warptune.records import Config, Device, Scalar

_MOST_CONFIGS = 8192
_OURSELVES = Caller()


class Question:
    """The device is found once the problem has proved sound, as that may wait for workers."""

    def __init__(
        self,
        kernel: Kernel,
        given: Mapping[str, Scalar],
        find_device: Callable[[], Device],
        caller: Caller = _OURSELVES,
    ) -> None:
        self.kernel, self.caller = kernel, caller
        self._phrasings = phrasings_of(kernel)
        self.problem, self.fields, self.sizes, self.family = self._phrasings.parse(given)
        self.device = find_device()
        self._members = _spaces(kernel, self.device.name).members(self.problem, self.device)

    def member(self, stored: str) -> Config | None:
        """A stored config's JSON as a config of today's space, or None if it lies outside. Do not change it."""
        return self._members[stored]

    def legal(self, stored: str) -> Config | None:
        if (config := self._members[stored]) is None:
            return None
        with kernel_code(self.kernel, "rejects"):
            return None if self.kernel.rejects(self.problem, config, self.device) else config

    def code_of(self, stored: str, stored_problem: str) -> str | None:
        """Today's fingerprint of a stored config. A space may depend on the sizes, so its own problem is asked too."""
        question = self
        if self.member(stored) is None:
            with suppress(InvalidInput):
                question = Question(self.kernel, from_json(stored_problem), lambda: self.device)
        config = question.member(stored)
        return None if config is None else fingerprint(self.kernel, question.problem, config)

    def allows(self, other_sizes: Mapping[str, int]) -> bool:
        """Whether the kernel's schema still allows the family's problem of these sizes."""
        return self._phrasings.validated({**_decoded(self.family), **other_sizes}) is not None

    def sizes_reader(self) -> Callable[[str], dict[str, int] | None]:
        """Gives the sizes of a stored problem's JSON, or None if the schema has lost a field. It parses few of them."""
        size_names: dict[tuple[object, ...], list[str]] = {}

        def read(stored: str) -> dict[str, int] | None:
            fields = from_json(stored)
            if (names := size_names.get(shape := (*fields, *map(type, fields.values())))) is not None:
                return {name: fields[name] for name in names}
            if fields.keys() <= self.fields.keys():
                with suppress(InvalidInput):
                    found = sizes(parse_problem(self.kernel, fields))
                    if found.items() <= fields.items():  # Otherwise the schema has gained a size.
                        size_names[shape] = list(found)
                    return found
            return None

        return read


class _Members(dict[str, Config | None]):
    def __init__(self, declared: object, space: Space) -> None:
        self.declared, self._space = declared, space

    def __missing__(self, stored: str) -> Config | None:
        if len(self) >= _MOST_CONFIGS:
            self.clear()
        config = self._space.upgraded(json.loads(stored))
        found = self[stored] = config if self._space.searches(config) else None
        return found


class _Spaces:
    """Checking a space takes far longer than declaring it, and most kernels declare the same for every problem."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._recent: list[_Members] = []

    def members(self, problem: BaseModel, device: Device) -> _Members:
        with kernel_code(self._kernel, "space"):
            declared = self._kernel.space(problem, device)
            for members in self._recent:
                if members.declared == declared:
                    return members
        members = _Members(declared, Space(self._kernel, problem, device))
        self._recent = [members, *self._recent[:7]]
        return members


_decoded = lru_cache(1024)(json.loads)


@lru_cache(maxsize=256)
def _spaces(kernel: Kernel, device: str) -> _Spaces:
    return _Spaces(kernel)
