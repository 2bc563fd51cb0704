"""Answers a lookup from the stored winners."""

import json
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, get_args

from pydantic import BaseModel

from warptune.db.database import Database
from warptune.db.winners import devices_with_results, family_sizes, winners_by_id, winners_of
from warptune.errors import InvalidInput
from warptune.records import Answer, Device, Problem, Result, Scalar
from warptune.service.operations.catalog import Catalog, is_opaque, keyed, keyed_opaque
from warptune.service.operations.checks import check_name, check_storable

if TYPE_CHECKING:
    from warptune.kernels.kernel import Kernel

LARGEST_PROBLEM_BYTES = 2**14
_BATCH = 32


def look_up(
    database: Database,
    catalog: Catalog,
    name: str,
    fields: Mapping[str, Scalar],
    find_device: Callable[[], Device],
    triton: str | None,
    fingerprints: list[str] | None,
) -> Answer:
    """The device is found last, as that may wait for workers."""
    fields = _unwrapped(fields)
    if is_opaque(name):
        check_name(name, "kernel", 200)
        standing = catalog.standing()
        device = find_device()

        def is_fresh(result: Result) -> bool:
            origin = result.provenance
            return triton in (None, origin.triton) and (not fingerprints or origin.fingerprint in fingerprints)

        answer = Answer(kernel=name, problem=fields, device=device.name, config={}, match="default")
        if stored := winners_of(database, keyed_opaque(name, fields), device.name):
            answer.result = max(stored, key=lambda result: (is_fresh(result), standing(result)))
            answer.config, answer.match = answer.result.config, "exact" if is_fresh(answer.result) else "stale"
    else:
        kernel = catalog.get(name)
        from warptune.kernels.problems import parse_problem

        problem = parse_problem(kernel, fields)
        answer = best_stored(database, kernel, problem, find_device(), triton, fingerprints)
    if answer.match == "default":
        answer.devices_with_results = devices_with_results(database, name)
    return answer


def best_stored(
    database: Database,
    kernel: "Kernel",
    problem: BaseModel,
    device: Device,
    triton: str | None = None,
    fingerprints: list[str] | None = None,
) -> Answer:
    """What `choose` would say of the whole family, from as few results as that takes."""
    from warptune.kernels.lookup import choose
    from warptune.kernels.problems import distance

    def among(results: list[Result]) -> Answer:
        return choose(kernel, problem, device, results, triton, fingerprints)

    def nearest_legal(sizes: dict[int, dict[str, int]]) -> list[Result]:
        by_distance = sorted((distance(keys.sizes, theirs), result_id) for result_id, theirs in sizes.items())
        start = 0
        while start < len(by_distance):
            # Results at one distance stay in one batch, as `choose` breaks their ties.
            farthest = by_distance[min(start + _BATCH, len(by_distance)) - 1][0]
            end = bisect_right(by_distance, (farthest, math.inf))
            if found := among(winners_by_id(database, [result_id for _, result_id in by_distance[start:end]])).result:
                return [found]
            start = end
        return []

    keys = keyed(kernel, problem)
    if (answer := among(winners_of(database, keys, device.name))).result:
        return answer
    # The results of one version are all fresh or all stale, so only its nearest legal one can win.
    return among([found for sizes in family_sizes(database, keys, device.name) for found in nearest_legal(sizes)])


def _unwrapped(fields: Mapping[str, Scalar]) -> Problem:
    if "_problem" not in fields:
        check_storable(dict(fields), "problem", LARGEST_PROBLEM_BYTES)
        return dict(fields)
    if len(fields) > 1:
        raise InvalidInput("_problem stands for all the fields: give no other beside it", "_problem")
    try:
        decoded = json.loads(str(fields["_problem"]))
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, dict) or not all(isinstance(value, get_args(Scalar)) for value in decoded.values()):
        raise InvalidInput("_problem must be a JSON object of numbers, strings, booleans and nulls", "_problem")
    check_storable(decoded, "_problem", LARGEST_PROBLEM_BYTES)
    return decoded
