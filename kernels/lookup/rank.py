"""The one rule that says which stored result answers for a problem."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import triton as installed_triton
from pydantic import BaseModel

from warptune.errors import InvalidInput
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import distance, family_key, parse_problem, problem_fields, sizes
from warptune.kernels.core.space import Space
from warptune.records import Answer, Config, Device, Match, Result, Source, device_key

_TRUST = {"tuned": 2, "published": 1, "imported": 1, "shipped": 0, "bench": -1}
# By (same problem, fresh): the place in the order of preference, and what the answer is called.
_MATCHES: dict[tuple[bool, bool], tuple[int, Match]] = {
    (True, True): (0, "exact"),
    (True, False): (1, "stale"),
    (False, True): (2, "nearest"),
    (False, False): (3, "stale"),
}
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


class Version(NamedTuple):
    triton: str
    fingerprint: str


class Rank(NamedTuple):
    """The least answers. No two winners have the same rank, so their order in storage does not matter."""

    place: int
    distance: float
    distrust: int
    age: int
    sizes: list[tuple[str, int]]
    version: Version
    match: Match


def standing(result: Result) -> tuple[int, int]:
    """Orders results for one problem; the greatest serves.

    Times from different runs cannot be compared, but a newer search raced the older winner, so the newest stands.
    """
    return standing_of(result.source, result.provenance.measured_at)


def standing_of(source: Source, measured_at: datetime) -> tuple[int, int]:
    return _TRUST[source], (measured_at - _EPOCH) // _MICROSECOND


def rank(ours: dict[str, int], theirs: dict[str, int], stands: tuple[int, int], version: Version, fresh: bool) -> Rank:
    """Of a legal result, by its sizes and ours. Within a family, the sizes tell the problems apart."""
    place, match = _MATCHES[ours == theirs, fresh]
    away = 0.0 if ours == theirs else distance(ours, theirs)
    return Rank(place, away, -stands[0], -stands[1], sorted(theirs.items()), version, match)


class Caller(NamedTuple):
    """Whose versions count as fresh. None means our own."""

    triton: str | None = None
    fingerprints: Collection[str] | None = None

    @property
    def triton_version(self) -> str:
        return self.triton or str(installed_triton.__version__)

    def has(self, version: Version, kernel: Kernel, problem: BaseModel, config: Config) -> bool:
        if version.triton != self.triton_version:
            return False
        return version.fingerprint in (self.fingerprints or [fingerprint(kernel, problem, config)])


def choose(
    kernel: Kernel,
    problem: BaseModel,
    device: Device,
    results: Iterable[Result],
    triton: str | None = None,
    fingerprints: Collection[str] | None = None,
) -> Answer:
    """The best legal config among `results`. `triton` and `fingerprints` are the caller's; None means our own."""
    space = Space(kernel, problem, device)
    family, own_sizes = family_key(problem), sizes(problem)
    ranked = []
    for result in results:
        if not result.eligible or result.kernel != kernel.name or device_key(result.device) != device_key(device.name):
            continue
        try:
            theirs = parse_problem(kernel, result.problem)
        except InvalidInput:
            continue  # stored under a schema that the kernel no longer has
        config = space.upgraded(result.config)
        if family_key(theirs) != family or space.rejects(config):
            continue
        version = Version(result.provenance.triton, result.provenance.fingerprint)
        fresh = Caller(triton, fingerprints).has(version, kernel, problem, config)
        ranked.append((rank(own_sizes, sizes(theirs), standing(result), version, fresh), config, result))

    fields = problem_fields(problem)
    if not ranked:
        return Answer(kernel=kernel.name, problem=fields, device=device.name, config=space.default(), match="default")
    best, config, result = min(ranked, key=lambda entry: entry[0])
    return Answer(
        kernel=kernel.name, problem=fields, device=device.name, config=config, match=best.match, result=result
    )
