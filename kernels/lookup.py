"""The one rule that says which stored result answers for a problem."""

from collections.abc import Collection, Iterable
from datetime import datetime

import triton as installed_triton
from pydantic import BaseModel

from warptune.errors import InvalidInput
from warptune.kernels.fingerprint import fingerprint
from warptune.kernels.kernel import Kernel
from warptune.kernels.problems import distance, family_key, parse_problem, problem_fields, problem_key, sizes
from warptune.kernels.space import Space
from warptune.records import Answer, Device, Match, Result, device_key

_TRUST = {"tuned": 2, "published": 1, "imported": 1, "shipped": 0, "bench": -1}
# By (same problem, fresh): the place in the order of preference, and what the answer is called.
_MATCHES: dict[tuple[bool, bool], tuple[int, Match]] = {
    (True, True): (0, "exact"),
    (True, False): (1, "stale"),
    (False, True): (2, "nearest"),
    (False, False): (3, "stale"),
}


def standing(result: Result) -> tuple[int, datetime]:
    """Orders results for one problem; the greatest serves.

    Times from different runs cannot be compared, but a newer search raced the older winner, so the newest stands.
    """
    return _TRUST[result.source], result.provenance.measured_at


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
    family, key, own_sizes = family_key(problem), problem_key(problem), sizes(problem)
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
        current = fingerprints or [fingerprint(kernel, problem, config)]
        fresh = result.provenance.triton == (triton or installed_triton.__version__)
        place, match = _MATCHES[problem_key(theirs) == key, fresh and result.provenance.fingerprint in current]
        trust, measured_at = standing(result)
        order = (place, distance(own_sizes, sizes(theirs)), -trust, -measured_at.timestamp(), problem_key(theirs))
        ranked.append((order, match, config, result))

    fields = problem_fields(problem)
    if not ranked:
        return Answer(kernel=kernel.name, problem=fields, device=device.name, config=space.default(), match="default")
    _, match, config, result = min(ranked, key=lambda entry: entry[0])
    return Answer(kernel=kernel.name, problem=fields, device=device.name, config=config, match=match, result=result)
