"""Answers a lookup from the database: it hands the stored winners to the ranking."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, get_args

from warptune.db.core.database import Database
from warptune.db.results import devices_with_results, result_by_id, winners_of
from warptune.db.wrong_configs import wrong_for_sizes
from warptune.errors import InvalidInput
from warptune.records import Answer, Device, Problem, Result, Scalar, WrongConfig
from warptune.service.operations.catalog import Catalog, is_opaque, keyed, keyed_opaque
from warptune.service.operations.validation import check_name, check_storable

if TYPE_CHECKING:
    from warptune.kernels.lookup.index import FamilyIndex
    from warptune.kernels.lookup.query import AnyQuery, Query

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
    query = query_for(catalog, name, _unwrapped(fields), find_device, triton, fingerprints)
    answer = best_stored(database, catalog, query)
    if answer.match == "default":
        answer.devices_with_results = devices_with_results(database, name)
    return answer


def query_for(
    catalog: Catalog,
    name: str,
    fields: Problem,
    find_device: Callable[[], Device],
    triton: str | None = None,
    fingerprints: list[str] | None = None,
) -> "AnyQuery":
    """The device is found last, as that may wait for workers."""
    catalog.load()
    from warptune.kernels.core.problems import parse_problem
    from warptune.kernels.lookup.query import OpaqueQuery, Query

    if is_opaque(name):
        check_name(name, "kernel", 200)
        return OpaqueQuery(name, fields, find_device(), triton, fingerprints)
    kernel = catalog.get(name)
    return Query(kernel, parse_problem(kernel, fields), find_device(), triton, fingerprints)


def best_stored(database: Database, catalog: Catalog, query: "AnyQuery") -> Answer:
    from warptune.kernels.lookup.rank import best

    damaged: frozenset[int] = frozenset()
    while True:
        try:
            return best(query, [DatabaseStore(database, catalog, damaged)])
        except _Unreadable as passed_over:
            damaged |= {passed_over.args[0]}


class _Unreadable(Exception):
    """With the id of a result that the index offered, and whose record is damaged."""


class DatabaseStore(NamedTuple):
    """A problem's own winners are one indexed read, so a command that finds some builds no index."""

    database: Database
    catalog: Catalog
    damaged: frozenset[int] = frozenset()

    def same_problem(self, query: "AnyQuery") -> list[Result]:
        from warptune.kernels.lookup.query import Query

        name, device = query.kernel_name, query.device.name
        if not isinstance(query, Query):
            return winners_of(self.database, keyed_opaque(name, query.fields), device)
        # The true key takes a validation for each optional field. Unless a default is computed, this is the same.
        schema = query.kernel.Problem.model_fields
        likely = {field: value for field, value in query.fields.items() if value != schema[field].default}
        winners = winners_of(self.database, keyed_opaque(name, likely), device)
        if not any(result.problem == query.fields for result in winners):
            winners = winners_of(self.database, keyed(query.kernel, query.problem), device)
        # One with a field that the schema has lost was measured on something else.
        return [result for result in winners if result.problem.keys() <= query.fields.keys()]

    def family(self, query: "Query") -> "FamilyIndex":
        index = self.catalog.indexes.current(self.database, query)
        return index.without(self.damaged) if self.damaged else index

    def result(self, result_id: int) -> Result:
        if (result := result_by_id(self.database, result_id)) is None:
            raise _Unreadable(result_id)
        return result

    def wrong_configs(self, query: "Query", sizes: Mapping[str, int]) -> list[WrongConfig]:
        return wrong_for_sizes(self.database, query.kernel_name, sizes)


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
