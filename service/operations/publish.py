"""Takes in a result that was measured elsewhere."""

from datetime import UTC

from warptune.db.database import Database
from warptune.db.presence import read_presence
from warptune.db.problems import KeyedProblem
from warptune.db.recording import publish_results
from warptune.errors import InvalidInput
from warptune.records import INTERPRETER, Published, Result, Source, device_key
from warptune.service.operations.catalog import Catalog, is_opaque, keyed, keyed_opaque
from warptune.service.operations.checks import check_name, check_storable, validating, within
from warptune.service.operations.devices import device_for_lookup
from warptune.service.operations.lookup import LARGEST_PROBLEM_BYTES, look_up

_LARGEST_RESULT_BYTES = 2**18
_LONGEST_TIME_US = 86_400e6


def publish(database: Database, catalog: Catalog, given: Result, source: Source) -> Published:
    standing = catalog.standing()
    with validating():
        result = Result.model_validate(given.model_dump(warnings=False))
    _check_record(result)
    _check_device(database, result)
    problem = _checked_problem(catalog, result)
    eligible = result.eligible and result.source != "bench"
    result = result.model_copy(update={"problem": problem.fields, "source": source, "eligible": eligible})
    [(stored, new)] = publish_results(database, [(problem, result)], standing)
    if not stored.eligible:
        return Published(result=stored, stored=new, serving=False, note="it is not eligible, so lookups pass it over")

    def served(triton: str | None, fingerprints: list[str] | None) -> Result | None:
        device = device_for_lookup(database, None, stored.device)
        return look_up(database, catalog, stored.kernel, stored.problem, lambda: device, triton, fingerprints).result

    origin = stored.provenance
    rival = served(origin.triton, [origin.fingerprint])
    serving = rival == stored and (is_opaque(stored.kernel) or served(None, None) == stored)
    return Published(result=stored, stored=new, serving=serving, note=None if serving else _why_not(stored, rival))


def _why_not(result: Result, rival: Result | None) -> str:
    if rival == result:
        return f"it answers only callers with Triton {result.provenance.triton} and its fingerprint"
    if rival is None or rival.problem != result.problem:
        return f"its config is not legal on {result.device} as this service knows it"
    if rival.source == "tuned":
        return "a result that this service measured stands"
    return "a result that was measured no earlier stands"


def _check_record(result: Result) -> None:
    origin = result.provenance
    check_name(result.kernel, "kernel", 200)
    check_name(origin.device.name, "provenance.device.name", 200)
    check_name(origin.triton, "provenance.triton", 128)
    check_name(origin.fingerprint, "provenance.fingerprint", 128)
    check_storable(result.problem, "problem", LARGEST_PROBLEM_BYTES)
    check_storable(result.model_dump(exclude={"provenance": {"measured_at"}}), "the result", _LARGEST_RESULT_BYTES)
    if result.time_us > _LONGEST_TIME_US:
        raise InvalidInput("time_us must be less than a day", "time_us")
    if not 2000 <= origin.measured_at.year < 9999:
        raise InvalidInput("provenance.measured_at must lie between the years 2000 and 9998", "provenance.measured_at")
    origin.measured_at = origin.measured_at.astimezone(UTC)


def _check_device(database: Database, result: Result) -> None:
    from warptune.kernels.targets import INTERPRETER_DEVICE, target_of

    device = result.provenance.device
    if device_key(result.device) != device_key(device.name):
        raise InvalidInput(f"device is {result.device[:200]!r}, but the provenance names {device.name!r}", "device")
    with within("provenance.device"):
        target_of(device)
    interpreted = device.target == INTERPRETER_DEVICE.target
    if interpreted != (device_key(device.name) == INTERPRETER):
        raise InvalidInput(
            f"{device.name!r} cannot have the target {device.target!r}: the interpreter's results go under "
            f"{INTERPRETER}, and no others do",
            "provenance.device.target",
        )
    if interpreted:
        device.name = INTERPRETER
    known = read_presence(database).find(device.name)
    if known and known.target != device.target:
        raise InvalidInput(
            f"{known.name} has the target {known.target}, not {device.target}", "provenance.device.target"
        )


def _checked_problem(catalog: Catalog, result: Result) -> KeyedProblem:
    if is_opaque(result.kernel):
        return keyed_opaque(result.kernel, result.problem)
    from warptune.kernels.problems import parse_problem
    from warptune.kernels.space import Space

    kernel = catalog.get(result.kernel)
    with within("problem"):
        problem = parse_problem(kernel, result.problem)
    space = Space(kernel, problem, result.provenance.device)
    if reason := space.rejects(space.upgraded(result.config)):
        raise InvalidInput(f"config is not legal for this problem on {result.device}: {reason}", "config")
    return keyed(kernel, problem)
