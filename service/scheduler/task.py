"""What a worker is told: the job's options, the stored answer, and what earlier jobs saw."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from warptune.db.core.database import Database
from warptune.db.devices import read_inventory
from warptune.db.problems import KeyedProblem
from warptune.db.recorded_calls import read_call
from warptune.db.scheduling.history import Relative, TaskState, latest_trials, read_pasts, relatives
from warptune.db.scheduling.queue import Claim
from warptune.db.trials import trials_of_task
from warptune.errors import NotFound
from warptune.records import INTERPRETER, Device, device_key
from warptune.service.operations.catalog import Catalog, keyed, keyed_opaque
from warptune.service.operations.lookup import DatabaseStore, best_stored
from warptune.tuner.task import Observation, Precedent, Task, TaskFailed

MOST_PRECEDENTS = 16
_MOST_CANDIDATES = 4 * MOST_PRECEDENTS


def build_task(database: Database, claim: Claim, catalog: Catalog, device: Device) -> Task:
    if "calls" in claim.options:
        return _recorded_task(database, claim, catalog, device)
    try:
        kernel = catalog.get(claim.kernel)
    except NotFound as error:
        raise TaskFailed(
            f"the process that schedules this database has not loaded the kernel; start it with --kernels FILE. {error}"
        ) from None
    from warptune.kernels.core.estimates import has_estimate
    from warptune.kernels.core.problems import parse_problem
    from warptune.kernels.core.space import Space
    from warptune.kernels.lookup.calibration import calibrated
    from warptune.kernels.lookup.query import Query
    from warptune.kernels.lookup.withheld import NothingLeft, Withheld

    catalog.load().check_code(claim.kernel, [claim.problem], claim.options.get("code", {}))
    problem = parse_problem(kernel, claim.problem)
    keys = keyed(kernel, problem)
    query = Query(kernel, problem, device)
    try:
        answer = best_stored(database, catalog, query)
    except NothingLeft:  # The job still runs, so that its trials say what is wrong.
        answer = None
    weights = calibrated(kernel, catalog.indexes.current(database, query).evidence) if has_estimate(kernel) else {}
    space = Space(kernel, problem, device, claim.options["only"])
    return Task(
        kernel=kernel.name,
        problem=keys.fields,
        **{**claim.options, "configs": [space.complete(config) for config in claim.options["configs"]]},
        incumbent=answer.config if answer else None,
        incumbent_match=answer.match if answer else "default",
        withheld=Withheld(query, [DatabaseStore(database, catalog)]).certain(),
        weights=dict(weights),
        resumed=trials_of_task(database, claim.task_id),
        history=_history(database, claim, keys, device) if claim.options["mode"] == "tune" else [],
    )


def _recorded_task(database: Database, claim: Claim, catalog: Catalog, device: Device) -> Task:
    if not catalog.accepts_code:  # Another replica took the job, or this one was restarted since.
        raise TaskFailed("a recording holds code, and the process that schedules this database has no --accept-code")
    if (archive := read_call(database, claim.options["calls"], claim.problem_id)) is None:
        raise TaskFailed("its recorded call is no longer in the database. Send the recording again")
    catalog.load()
    return Task(
        kernel=claim.kernel,
        problem=claim.problem,
        **claim.options,
        recorded_call=archive,
        resumed=trials_of_task(database, claim.task_id),
        history=_history(database, claim, keyed_opaque(claim.kernel, claim.problem), device),
    )


def _history(database: Database, claim: Claim, problem: KeyedProblem, device: Device) -> list[Precedent]:
    from warptune.kernels.lookup.rank import precedence_of

    history: list[Precedent] = []
    candidates = islice(_by_relevance(database, claim, problem, device), _MOST_CANDIDATES)
    while batch := list(islice(candidates, MOST_PRECEDENTS - len(history))):
        pasts = read_pasts(database, {relative.problem_id for relative, _ in batch}, claim.task_id)
        for relative, name in batch:
            tasks, winners = pasts[relative.problem_id, device_key(name)]
            seen = _observations(database, tuple(sorted(tasks))) if tasks else []
            config = max(winners, key=lambda winner: precedence_of(*winner[1:]))[0] if winners else None
            if seen or winners:
                history.append(Precedent(problem=relative.fields, device=name, observations=seen, winner=config))
    return history


@lru_cache(maxsize=_MOST_CANDIDATES)
def _observations(database: Database, earlier: tuple[TaskState, ...]) -> list[Observation]:
    """The problems of a sweep have much the same precedents."""
    return [
        Observation(config=record["config"], status=record["status"], time_us=record["time_us"])
        for record in latest_trials(database, earlier)
    ]


def _by_relevance(
    database: Database, claim: Claim, problem: KeyedProblem, device: Device
) -> Iterator[tuple[Relative, str]]:
    """Problems with their device's name. Each step is read only if those before it left room."""
    from warptune.kernels.core.problems import distance

    def nearest_first(names: list[str], same_family: bool) -> list[tuple[Relative, str]]:
        found = [
            (relative, name)
            for name in names
            for relative in relatives(database, problem, device_key(name), same_family=same_family)
            if (relative.problem_id, device_key(name)) != (claim.problem_id, claim.device)
        ]
        return sorted(found, key=lambda pair: distance(_sizes(problem), _sizes(pair[0])))

    yield Relative(claim.problem_id, problem.fields, problem.sizes), device.name
    yield from nearest_first([device.name], same_family=True)
    yield from nearest_first([device.name], same_family=False)
    # The interpreter's times say nothing of a GPU, nor the reverse.
    if claim.device != INTERPRETER:
        known = read_inventory(database).devices
        others = [other for other in known if device_key(other.name) not in (claim.device, INTERPRETER)]
        others.sort(key=lambda other: other.target != device.target)
        names = [other.name for other in others[:MOST_PRECEDENTS]]
        yield from nearest_first(names, same_family=True)
        yield from nearest_first(names, same_family=False)


def _sizes(problem: KeyedProblem | Relative) -> dict[str, int]:
    """Those of an `autotune` key are its integers."""
    return problem.sizes or {name: value for name, value in problem.fields.items() if type(value) is int}
