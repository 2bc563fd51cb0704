"""What lookups with this process's Triton and kernels make of stored results."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from warptune.db.core.database import Database
from warptune.db.results import known_devices, stored_beside, winners_of_all
from warptune.db.wrong_configs import wrong_for_sizes
from warptune.errors import InvalidInput
from warptune.records import Result, ResultStatus, WrongConfig, device_key
from warptune.service.operations.catalog import Catalog, is_opaque, keyed, keyed_opaque
from warptune.service.operations.lookup import best_stored, query_for

if TYPE_CHECKING:
    from warptune.db.problems import KeyedProblem
    from warptune.kernels.lookup.query import AnyQuery


def statuses(
    database: Database, catalog: Catalog, results: Sequence[Result], *, by_estimate: bool = True
) -> list[ResultStatus | None]:
    """One for each result. None for that of a kernel which is not loaded, since only its code can tell.

    Without `by_estimate`, which costs a lookup, an `overruled` result counts as `stale`.
    """
    loaded = {kernel.name for kernel in catalog.load()}
    from warptune.kernels.lookup.query import Query
    from warptune.kernels.lookup.rank import status_of

    devices = known_devices(database)
    found: list[ResultStatus | None] = [None] * len(results)
    asked: dict[int, tuple[AnyQuery, KeyedProblem]] = {}
    for number, result in enumerate(results):
        if result.kernel not in loaded and not is_opaque(result.kernel):
            continue
        device, origin = devices[device_key(result.device)], result.provenance
        # An `autotune` result has no code here to be stale against.
        version = (origin.triton, [origin.fingerprint]) if is_opaque(result.kernel) else (None, None)
        try:
            query = query_for(catalog, result.kernel, result.problem, lambda: device, *version)  # noqa: B023
        except InvalidInput:
            found[number] = "illegal"
            continue
        problem = keyed(query.kernel, query.problem) if isinstance(query, Query) else None
        asked[number] = query, problem or keyed_opaque(result.kernel, result.problem)

    rivals = winners_of_all(database, [(problem, query.device.name) for query, problem in asked.values()])
    look_up = partial(best_stored, database, catalog) if by_estimate else None
    for (number, (query, problem)), winners in zip(asked.items(), rivals, strict=True):
        wrong = wrong_for_sizes(database, problem.kernel, problem.sizes)
        found[number] = status_of(query, results[number], winners, wrong, look_up)
    return found


def as_winners(database: Database, catalog: Catalog, winners: Sequence[Result]) -> list[Result]:
    """Without those that no lookup may give, and with the mark on those that only another version's would."""
    judged = statuses(database, catalog, winners, by_estimate=False)
    kept = []
    for result, status in zip(winners, judged, strict=True):
        status = status or _unloaded_status(database, result)
        if status not in ("wrong", "illegal"):
            kept.append(result.model_copy(update={"superseded": True}) if status == "superseded" else result)
    return kept


def _unloaded_status(database: Database, result: Result) -> ResultStatus:
    """With no code at hand, the version that was measured or found wrong last counts as today's."""
    winners, wrong = stored_beside(database, result)
    origin = result.provenance

    def is_against(found: WrongConfig) -> bool:
        is_current = found.fingerprint == origin.fingerprint or found.found_at > origin.measured_at
        return is_current and found.target == origin.device.target and result.config.items() <= found.config.items()

    if any(map(is_against, wrong)):
        return "wrong"
    return "superseded" if any(each.provenance.measured_at > origin.measured_at for each in winners) else "served"
