"""Takes in results and wrong configs from elsewhere, and says whether lookups now give those results."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from warptune.db.core.columns import now
from warptune.db.core.database import Database
from warptune.db.finished_jobs import add_tuning
from warptune.db.problems import KeyedProblem
from warptune.db.results import known_devices, publish_results, winners_of_all, yields_to_holder
from warptune.db.wrong_configs import import_wrong_configs, wrong_for_sizes
from warptune.errors import InvalidInput
from warptune.records import (
    INTERPRETER,
    Device,
    NoResult,
    Problem,
    Published,
    Refused,
    Result,
    Source,
    Tuning,
    WrongConfig,
    device_key,
)
from warptune.service.operations.catalog import Catalog, is_opaque, keyed, keyed_opaque
from warptune.service.operations.devices import check_description
from warptune.service.operations.lookup import LARGEST_PROBLEM_BYTES, query_for
from warptune.service.operations.validation import check_name, check_storable, validating, within

_LARGEST_RESULT_BYTES = 2**18
_LONGEST_TIME_US = 86_400e6
_CLOCK_TOLERANCE = timedelta(hours=1)


def publish(database: Database, catalog: Catalog, given: Result, source: Source) -> Published:
    [outcome] = publish_all(database, catalog, [given], source)
    if isinstance(outcome, InvalidInput):
        raise outcome
    return outcome


def publish_all(
    database: Database, catalog: Catalog, given: Sequence[Result], source: Source
) -> list[Published | InvalidInput]:
    """What became of each, or why it was refused. Those that pass are stored in one transaction."""
    precedence, devices = catalog.precedence(), known_devices(database)
    outcomes: dict[int, Published | InvalidInput] = {}
    passed: dict[int, tuple[KeyedProblem, Result]] = {}
    for number, each in enumerate(given):
        try:
            passed[number] = _checked(catalog, devices, each, source)
        except InvalidInput as error:
            outcomes[number] = error
    if passed:
        stored = publish_results(database, list(passed.values()), precedence)
        winners = winners_of_all(database, [(problem, result.device) for problem, result in passed.values()])
        for number, (result, is_new), rivals in zip(passed, stored, winners, strict=True):
            wrong = wrong_for_sizes(database, result.kernel, passed[number][0].sizes)
            serving, note = _serving_status(catalog, devices[device_key(result.device)], result, rivals, wrong)
            if not serving and result.eligible and yields_to_holder(result):
                note = "the first result that autotune published stands: only an import replaces it"
            outcomes[number] = Published(result=result, stored=is_new, serving=serving, note=note)
    return [outcomes[number] for number in range(len(given))]


def publish_tuning(database: Database, catalog: Catalog, tuning: Tuning) -> int:
    """The id of its job."""
    if tuning.result and not tuning.failure:
        with within("result"):
            _check_autotuned(tuning.result.kernel)
            problem, result = _checked(catalog, known_devices(database), tuning.result, "published")
        if not any(trial.config == result.config and trial.status == "ok" for trial in tuning.trials):
            raise InvalidInput("trials must hold one of the result's config that is ok", "trials")
        tuning = tuning.model_copy(update={"result": result})
    elif tuning.failure and not tuning.result:
        with within("failure"):
            problem = _checked_failure(known_devices(database), tuning.failure)
    else:
        raise InvalidInput("a tuning has either a result or a failure", "result")
    for place, trial in enumerate(tuning.trials):
        check_storable(trial.model_dump(), field := f"trials[{place}]", _LARGEST_RESULT_BYTES)
        if (trial.status == "ok") != (trial.time_us is not None) or (trial.time_us or 0) > _LONGEST_TIME_US:
            raise InvalidInput(f"{field} must have a time_us of less than a day if it is ok, and else none", field)
    return add_tuning(database, problem, tuning, catalog.precedence())


def _check_autotuned(kernel: str) -> None:
    if not is_opaque(kernel):
        raise InvalidInput("only the `triton:` kernels of autotune are published with their trials", "kernel")


def _checked_failure(devices: dict[str, Device], failure: NoResult) -> KeyedProblem:
    _check_autotuned(failure.kernel)
    _check_subject(failure.kernel, failure.problem)
    check_storable(failure.reason, "reason", _LARGEST_RESULT_BYTES)
    failure.ended_at = _checked_date(failure.ended_at, "ended_at")
    check_name(failure.device.name, "device.name", 200)
    _check_device(devices, failure.device, "device")
    return keyed_opaque(failure.kernel, failure.problem)


def add_wrong_configs(
    database: Database, catalog: Catalog, given: Sequence[WrongConfig]
) -> list[WrongConfig | Refused]:
    """Each as it was taken, or why it was refused."""
    outcomes: list[WrongConfig | Refused] = []
    passed = []
    for each in given:
        try:
            passed.append(_checked_finding(catalog, each))
            outcomes.append(passed[-1][1])
        except InvalidInput as error:
            outcomes.append(Refused(detail=str(error), field=error.field))
    if passed:
        import_wrong_configs(database, passed)
    return outcomes


def _checked_finding(catalog: Catalog, found: WrongConfig) -> tuple[KeyedProblem, WrongConfig]:
    from warptune.kernels.core.problems import parse_problem

    for name in ("kernel", "device", "target", "fingerprint"):
        check_name(getattr(found, name), name, 200)
    check_storable(found.model_dump(exclude={"found_at"}), "the wrong config", _LARGEST_RESULT_BYTES)
    kernel = catalog.get(found.kernel)
    with within("problem"):
        problem = keyed(kernel, parse_problem(kernel, found.problem))
    return problem, found.model_copy(update={"problem": problem.fields})


def _serving_status(
    catalog: Catalog, device: Device, result: Result, winners: list[Result], wrong: list[WrongConfig]
) -> tuple[bool, str | None]:
    """Whether lookups give this result, and why not. `winners` are those of its problem and device."""
    from warptune.kernels.lookup.rank import best_of, status_of
    from warptune.kernels.lookup.withheld import NothingLeft

    if not result.eligible:
        return False, "it is not eligible, so lookups pass it over"
    origin = result.provenance
    if wrong:
        query = query_for(catalog, result.kernel, result.problem, lambda: device)
        if status_of(query, result, winners, wrong) == "wrong":
            return False, "its config was found wrong for this problem, so lookups withhold it"
    if winners == [result] and origin.device == device:  # It has no rival, and its legality has just been checked.
        return True, None

    def served(triton: str | None, fingerprints: list[str] | None) -> Result | None:
        query = query_for(catalog, result.kernel, result.problem, lambda: device, triton, fingerprints)
        try:
            return best_of(query, winners, wrong).result
        except NothingLeft:
            return None

    rival = served(origin.triton, [origin.fingerprint])
    if result not in winners and (rival is None or _version(rival) != _version(result)):
        return False, "a result whose config is no longer legal holds its place: tune the problem again"
    if rival is None:
        return False, f"its config is not legal on {result.device} as this service knows it"
    if rival != result:
        who = "this service measured" if rival.source == "tuned" else "was measured no earlier"
        if (rival.provenance.verified, origin.verified) == ("reference", "consensus"):
            who = "was checked against a reference"
        return False, f"a result that {who} stands"
    if not is_opaque(result.kernel) and served(None, None) != result:
        return False, f"it answers only callers with Triton {origin.triton} and its fingerprint"
    if result.source != "tuned" and any(winner.source == "tuned" for winner in winners):
        return True, "it answers ahead of a result that this service measured, which is stale or no longer legal"
    return True, None


def _version(result: Result) -> tuple[str, str]:
    return result.provenance.triton, result.provenance.fingerprint


def _checked(
    catalog: Catalog, devices: dict[str, Device], given: Result, source: Source
) -> tuple[KeyedProblem, Result]:
    """Adds its device to `devices`."""
    with validating():
        result = Result.model_validate(given.model_dump(warnings=False))
    _check_record(result)
    device = result.provenance.device
    if device_key(result.device) != device_key(device.name):
        raise InvalidInput(f"device is {result.device[:200]!r}, but the provenance names {device.name!r}", "device")
    _check_device(devices, device, "provenance.device")
    problem = _checked_problem(catalog, result)
    devices.setdefault(device_key(result.device), result.provenance.device)
    eligible = result.eligible and result.source != "bench"
    if source == "imported" and result.source == "shipped":  # Otherwise it would outrank every later release's.
        source = "shipped"
    own = {"problem": problem.fields, "source": source, "eligible": eligible, "superseded": False}
    return problem, result.model_copy(update=own)


def _check_subject(kernel: str, problem: Problem) -> None:
    check_name(kernel, "kernel", 200)
    if "/" in kernel:
        raise InvalidInput("kernel must not contain '/', as its name goes into a URL's path", "kernel")
    check_storable(problem, "problem", LARGEST_PROBLEM_BYTES)


def _check_record(result: Result) -> None:
    origin = result.provenance
    _check_subject(result.kernel, result.problem)
    check_name(origin.device.name, "provenance.device.name", 200)
    check_name(origin.triton, "provenance.triton", 128)
    check_name(origin.fingerprint, "provenance.fingerprint", 128)
    check_storable(result.model_dump(exclude={"provenance": {"measured_at"}}), "the result", _LARGEST_RESULT_BYTES)
    if result.time_us > _LONGEST_TIME_US:
        raise InvalidInput("time_us must be less than a day", "time_us")
    origin.measured_at = _checked_date(origin.measured_at, "provenance.measured_at")


def _checked_date(measured_at: datetime, field: str) -> datetime:
    if measured_at.year < 2000:
        raise InvalidInput(f"{field} must lie in the year 2000 or later", field)
    # The newest stands, so this one would keep out all that are measured before its time comes.
    if measured_at > (present := now()) + _CLOCK_TOLERANCE:
        raise InvalidInput(
            f"{field} is {measured_at.isoformat(timespec='seconds')}, over an hour in the future: here it is "
            f"{present.isoformat(timespec='seconds')}. Check the clocks of both machines.",
            field,
        )
    return measured_at.astimezone(UTC)


def _check_device(devices: dict[str, Device], device: Device, field: str) -> None:
    check_description(device, field)
    if device_key(device.name) == INTERPRETER:
        device.name = INTERPRETER
    known = devices.get(device_key(device.name))
    if known and known.target != device.target:
        raise InvalidInput(
            f"{known.name} has the target {known.target}, not {device.target}. If that is wrong, correct it with "
            "`warptune devices NAME --set target=TARGET`",
            f"{field}.target",
        )


def _checked_problem(catalog: Catalog, result: Result) -> KeyedProblem:
    if is_opaque(result.kernel):
        return keyed_opaque(result.kernel, result.problem)
    from warptune.kernels.core.problems import parse_problem
    from warptune.kernels.core.space import Space

    kernel = catalog.get(result.kernel)
    with within("problem"):
        problem = parse_problem(kernel, result.problem)
    space = Space(kernel, problem, result.provenance.device)
    if reason := space.rejects(space.upgraded(result.config)):
        raise InvalidInput(f"config is not legal for this problem on {result.device}: {reason}", "config")
    return keyed(kernel, problem)
