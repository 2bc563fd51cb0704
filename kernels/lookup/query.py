"""What a lookup asks: a problem on a device, and the versions of the caller's code."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

import triton
from pydantic import BaseModel

from warptune.errors import InvalidInput
from warptune.kernels.core.estimates import has_estimate
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.implementations import ImplementedKernel
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import family_key, parse_problem, problem_fields, sizes
from warptune.kernels.core.space import Space
from warptune.records import Config, Device, Problem

_MOST_CONFIGS = 8192
_MOST_SPACES = 8
_STARTS = 4


class Version(NamedTuple):
    """Of the code that measured a result."""

    triton: str
    fingerprint: str


class Query:
    """A lookup for a loaded kernel. The caller's Triton version and fingerprints default to this process's."""

    def __init__(
        self,
        kernel: Kernel,
        problem: BaseModel,
        device: Device,
        triton_version: str | None = None,
        fingerprints: Collection[str] | None = None,
    ) -> None:
        self.kernel, self.kernel_name, self.problem, self.device = kernel, kernel.name, problem, device
        self.fields, self.sizes = problem_fields(problem), sizes(problem)
        self._triton, self._fingerprints = triton_version or str(triton.__version__), fingerprints
        self._members = _members_of(kernel, problem, device)

    @cached_property
    def family(self) -> str:
        return family_key(self.problem)

    @cached_property
    def space(self) -> Space:
        return Space(self.kernel, self.problem, self.device)

    @cached_property
    def has_default(self) -> bool:
        if has_estimate(self.kernel) and isinstance(self.kernel, ImplementedKernel):
            return True  # Working it out would take half of a lookup's time.
        with kernel_code(self.kernel, "default"):
            return self.kernel.default(self.problem, self.device) is not None

    def default(self) -> Config:
        return self.space.default()

    def unmeasured(self, is_calibrated: bool) -> list[Config]:
        """The default and the first few starts, for the estimate. Whichever it picks still has to pass `legal`."""
        with kernel_code(self.kernel, "starts"):
            if isinstance(self.kernel, ImplementedKernel):  # Only a calibration can change their order.
                return self.kernel.leading_starts(self.problem, self.device, _STARTS if is_calibrated else 1)
            starts = list(islice(self.kernel.starts(self.problem, self.device), _STARTS))
        return [self.default(), *filter(None, (self.legal(json.dumps(each)) for each in starts))]

    def legal(self, stored: str) -> Config | None:
        """A stored config's JSON in today's form, or None if it is illegal here. It is shared: do not change it."""
        if (config := self._members[stored]) is None:
            return None
        with kernel_code(self.kernel, "rejects"):
            return None if self.kernel.rejects(self.problem, config, self.device) else config

    def is_fresh(self, version: Version, config: Config) -> bool:
        return version.triton == self._triton and self.runs(version.fingerprint, config)

    def runs(self, digest: str, config: Config) -> bool:
        """Whether the caller's code for this config has this fingerprint."""
        return digest in (self._fingerprints or [fingerprint(self.kernel, self.problem, config)])

    def allows(self, other_sizes: Mapping[str, int], stored: str) -> bool:
        """Whether the kernel still allows the family's problem of these sizes, and this config for it."""
        device = self.device.model_dump_json()
        return _is_allowed(self.kernel, self.family, tuple(other_sizes.items()), stored, device)

    def current_fingerprint(self, stored: str, stored_problem: str) -> str | None:
        """Of a stored config. A space may depend on the sizes, so the config's own problem is tried too."""
        problem, config = self.problem, self._members[stored]
        if config is None:
            with suppress(InvalidInput):
                problem = parse_problem(self.kernel, json.loads(stored_problem))
                config = _members_of(self.kernel, problem, self.device)[stored]
        return None if config is None else fingerprint(self.kernel, problem, config)


@dataclass
class OpaqueQuery:
    """A lookup for a `triton:` kernel, whose code is not at hand. What the caller does not state counts as fresh."""

    kernel_name: str
    fields: Problem
    device: Device
    triton_version: str | None = None
    fingerprints: Collection[str] | None = None

    @property
    def sizes(self) -> dict[str, int]:
        return {}

    def default(self) -> Config:
        return {}

    def legal(self, stored: str) -> Config:
        return dict(json.loads(stored))

    def is_fresh(self, version: Version, config: Config) -> bool:
        return self.triton_version in (None, version.triton) and self.runs(version.fingerprint, config)

    def runs(self, digest: str, config: Config) -> bool:
        return not self.fingerprints or digest in self.fingerprints


AnyQuery = Query | OpaqueQuery


class _Members(dict[str, Config | None]):
    """Stored configs' JSON as points of one space. None for those outside it."""

    def __init__(self, declared: object, space: Space) -> None:
        self.declared, self._space = declared, space

    def __missing__(self, stored: str) -> Config | None:
        if len(self) >= _MOST_CONFIGS:
            self.clear()
        config = self._space.upgraded(json.loads(stored))
        found = self[stored] = config if self._space.searches(config) else None
        return found


def _members_of(kernel: Kernel, problem: BaseModel, device: Device) -> _Members:
    """Checking a space takes far longer than declaring it, and most kernels declare the same for every problem."""
    recent = _recent_spaces(kernel, device.name)
    with kernel_code(kernel, "space"):
        declared = kernel.space(problem, device)
        for members in recent:
            if members.declared == declared:
                return members
    members = _Members(declared, Space(kernel, problem, device))
    recent[:] = [members, *recent][:_MOST_SPACES]
    return members


@lru_cache(maxsize=_MOST_CONFIGS)
def _is_allowed(kernel: Kernel, family: str, sizes: tuple[tuple[str, int], ...], stored: str, device: str) -> bool:
    try:
        problem = parse_problem(kernel, json.loads(family) | dict(sizes))
    except InvalidInput:
        return False
    return Query(kernel, problem, Device.model_validate_json(device)).legal(stored) is not None


@lru_cache(maxsize=256)
def _recent_spaces(kernel: Kernel, device: str) -> list[_Members]:
    return []
