"""Describes the `autotune` decorator's kernels. No service loads them, so their winners are all that is known."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from warptune._job_methods import all_pages
from warptune.db.core.database import Database
from warptune.db.core.paging import LARGEST_PAGE, Window
from warptune.db.problems import has_kernel, stored_kernels
from warptune.db.results import ResultFilter, list_results
from warptune.errors import NotFound, unknown_name
from warptune.records import Implementation, KernelInfo, Result, Scalar
from warptune.service.operations.catalog import is_opaque

_SUMMARY = "A kernel of `autotune`"
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def autotuned_kernels(database: Database) -> list[KernelInfo]:
    """Each with the fields of its newest winner."""
    newest = {
        name: list_results(database, ResultFilter(name, None, {}, True), Window(1)).items for name in _names(database)
    }
    return [KernelInfo(name=name, summary=_SUMMARY, problem_schema=_schema(found)) for name, found in newest.items()]


def autotuned_kernel(database: Database, name: str) -> KernelInfo:
    """Its suite `tuned` has the keys with a winner, and its spaces have the values that won on each target."""
    if not has_kernel(database, name):
        raise NotFound(unknown_name("kernel", name, _names(database)), "kernel")
    wanted = ResultFilter(name, None, {}, True)
    winners = list(all_pages(lambda cursor: list_results(database, wanted, Window.of(LARGEST_PAGE, cursor))))
    by_target = defaultdict(list)
    for result in winners:
        by_target[result.provenance.device.target].append(result.config)
    problems = {frozenset(result.problem.items()): result.problem for result in winners}
    return KernelInfo(
        name=name,
        summary=_SUMMARY,
        problem_schema=_schema(winners),
        suites={"tuned": list(problems.values())},
        spaces=[
            Implementation(name="winners", target=target, run_on_hardware=None, space=_values(configs))
            for target, configs in sorted(by_target.items())
        ],
    )


def _names(database: Database) -> list[str]:
    return sorted(filter(is_opaque, stored_kernels(database)))


def _schema(winners: list[Result]) -> dict[str, object]:
    properties = {
        name: {"anyOf": [{"type": kind} for kind in sorted({_JSON_TYPES[type(value)] for value in values})]}
        for name, values in _values(result.problem for result in winners).items()
    }
    required = [name for name in properties if all(name in result.problem for result in winners)]
    return {"type": "object", "properties": properties, "required": required}


def _values(records: Iterable[Mapping[str, Scalar]]) -> dict[str, list[Scalar]]:
    values: defaultdict[str, dict[Scalar, None]] = defaultdict(dict)
    for record in records:
        for name, value in record.items():
            values[name][value] = None
    return {name: list(distinct) for name, distinct in values.items()}
