"""Answers a lookup from the stored winners."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, get_args

from warptune.db.core.database import Database
from warptune.db.results import Standing, devices_with_results, result_by_id, winners_of
from warptune.errors import InvalidInput
from warptune.records import Answer, Device, Match, Problem, Result, Scalar
from warptune.service.operations.catalog import Catalog, is_opaque, keyed, keyed_opaque
from warptune.service.operations.checks import check_name, check_storable

if TYPE_CHECKING:
    from warptune.kernels.lookup.query import Question

LARGEST_PROBLEM_BYTES = 2**14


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
    fields = unwrapped(fields)
    if is_opaque(name):
        check_name(name, "kernel", 200)
        standing, device = catalog.standing(), find_device()
        answer = Answer(kernel=name, problem=fields, device=device.name, config={}, match="default")
        if stored := winners_of(database, keyed_opaque(name, fields), device.name):
            answer.result, answer.match = choose_opaque(stored, standing, triton, fingerprints)
            answer.config = answer.result.config
    else:
        kernel = catalog.get(name)
        from warptune.kernels.lookup.query import Question
        from warptune.kernels.lookup.rank import Caller

        answer = best_stored(database, catalog, Question(kernel, fields, find_device, Caller(triton, fingerprints)))
    if answer.match == "default":
        answer.devices_with_results = devices_with_results(database, name)
    return answer


def choose_opaque(
    winners: list[Result], standing: Standing, triton: str | None, fingerprints: list[str] | None
) -> tuple[Result, Match]:
    """Among the winners of one problem. What the caller does not state counts as fresh."""

    def is_fresh(result: Result) -> bool:
        origin = result.provenance
        return triton in (None, origin.triton) and (not fingerprints or origin.fingerprint in fingerprints)

    best = max(winners, key=lambda result: (is_fresh(result), standing(result)))
    return best, "exact" if is_fresh(best) else "stale"


def best_stored(database: Database, catalog: Catalog, question: "Question") -> Answer:
    """What `choose` would say of all winners. The problem's own come first, so that a command need load no shelf."""
    from warptune.kernels.lookup.rank import choose

    kernel, problem, device = question.kernel, question.problem, question.device
    if own := winners_of(database, keyed(kernel, problem), device.name):
        answer = choose(kernel, problem, device, own, *question.caller)
        if answer.result:
            return answer
    catalog.shelves.follow(database)
    pick = catalog.shelves.place_of(question).current(database, question).pick(question)
    return choose(kernel, problem, device, [result_by_id(database, pick.result_id)] if pick else [], *question.caller)


def unwrapped(fields: Mapping[str, Scalar]) -> Problem:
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
