"""Results, which are kept for ever: storing them, promoting winners, filtering, and reading a problem's winners."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, exists, false, func, or_, select

from warptune.db.core.columns import as_json, digest
from warptune.db.core.database import Database, upsert
from warptune.db.core.paging import Window
from warptune.db.core.records import DamagedRecord, parse, parse_or_skip, record_text
from warptune.db.core.tables import devices, problem_fields, problems, result_metrics, results, tallies, winners
from warptune.db.devices import remember_device
from warptune.db.problems import KeyedProblem, store_problems, value_digest
from warptune.db.result_metrics import add_metrics
from warptune.db.wrong_configs import wrong_for_problems
from warptune.records import Device, Page, Result, Scalar, WrongConfig, device_key

# A sort key, greater wins. The rule lives beside the kernels, which import torch.
Precedence = Callable[[Result], Any]

_WINNERS_OF = """SELECT result_id, record FROM winners JOIN results ON results.id = result_id
WHERE winners.problem_id = (SELECT id FROM problems WHERE digest = ?) AND winners.device = ?"""
_RESULTS_LOCK = int.from_bytes(b"results")
_WINNER_KEY = ("problem_id", "device", "triton", "fingerprint")


class NewResult(NamedTuple):
    problem_id: int
    device: str  # Its key.
    result: Result
    task_id: int | None = None

    @property
    def winner_key(self) -> tuple[int, str, str, str]:
        """There is one winner for each."""
        return self.problem_id, self.device, self.result.provenance.triton, self.result.provenance.fingerprint

    @property
    def identity(self) -> str:
        moment = self.result.provenance.measured_at.astimezone(UTC).isoformat()
        return digest(*self.winner_key, self.result.config, self.result.time_us, moment)


def publish_results(
    database: Database, given: Sequence[tuple[KeyedProblem, Result]], precedence: Precedence
) -> list[tuple[Result, bool]]:
    """Each result as stored, and whether it is new. All are stored, or none."""
    with database.write() as connection:
        devices = {device_key(result.device): result.provenance.device for _, result in reversed(given)}
        names = {key: remember_device(connection, device) for key, device in sorted(devices.items())}
        problem_ids = store_problems(connection, [problem for problem, _ in given])
        batch = []
        for problem_id, (_, result) in zip(problem_ids, given, strict=True):
            key = device_key(result.device)
            batch.append(NewResult(problem_id, key, result.model_copy(update={"device": names[key]})))
        identities = [arrival.identity for arrival in batch]
        _lock_results(connection)
        known = _stored_already(connection, dict(zip(identities, batch, strict=True)))
        replies, new = [], []
        for identity, arrival in zip(identities, batch, strict=True):
            if is_new := identity not in known:
                known[identity] = arrival.result
                new.append(arrival)
            replies.append((known[identity], is_new))
        if new:
            add_results(connection, new, precedence)
        return replies


def _stored_already(connection: Connection, arrivals: dict[str, NewResult]) -> dict[str, Result]:
    """By identity. A damaged record is mended from the same measurement."""
    same = select(*results.c["id", "digest", "source", "eligible"], record_text(results))
    found = {}
    for row in connection.execute(same.where(results.c.digest.in_(arrivals))).all():
        if (result := parse_or_skip(Result, row.record, row.id)) is None:
            result = arrivals[row.digest].result.model_copy(update={"source": row.source, "eligible": row.eligible})
            connection.execute(results.update().where(results.c.id == row.id).values(record=result.model_dump()))
        found[row.digest] = result
    return found


def add_results(connection: Connection, batch: Sequence[NewResult], precedence: Precedence) -> None:
    _lock_results(connection)
    problem_ids = {arrival.problem_id for arrival in batch}
    query = select(problems.c.id, problems.c.family).where(problems.c.id.in_(problem_ids))
    family_of = {row.id: row.family for row in connection.execute(query)}
    rows = [
        {
            "task_id": arrival.task_id,
            "problem_id": arrival.problem_id,
            "device": arrival.device,
            "family": family_of[arrival.problem_id],
            **arrival.result.model_dump(include={"kernel", "source", "eligible", "time_us"}),
            "measured_at": arrival.result.provenance.measured_at,
            "digest": arrival.identity,
            "record": arrival.result.model_dump(),
        }
        for arrival in batch
    ]
    connection.execute(results.insert(), rows)
    # Under the lock, the newest are these.
    result_ids = sorted(connection.scalars(select(results.c.id).order_by(results.c.id.desc()).limit(len(rows))))
    add_metrics(connection, [(id_, new.problem_id, new.result) for id_, new in zip(result_ids, batch, strict=True)])

    held = select(*(winners.c[name] for name in _WINNER_KEY), results.c.id, record_text(results))
    held = held.join_from(winners, results).where(winners.c.problem_id.in_(problem_ids))
    # A result from before its device's target was corrected holds no place, and nor does a damaged one.
    targets = {arrival.device: arrival.result.provenance.device.target for arrival in batch}
    wrong = wrong_for_problems(connection, problem_ids)

    def standing(problem_id: int, result: Result) -> tuple[bool, Any]:
        """One that was found wrong neither takes a place nor holds one."""
        return not any(_disproves(found, result) for found in wrong[problem_id]), precedence(result)

    incumbents = {
        tuple(key): standing(key[0], holder)
        for *key, result_id, record in connection.execute(held)
        if (holder := parse_or_skip(Result, record, result_id))
        and holder.provenance.device.target == targets.get(key[1])
    }
    promoted = {}
    for arrival, row, result_id in zip(batch, rows, result_ids, strict=True):
        result, key = arrival.result, arrival.winner_key
        # A problem's tasks run one after another, so the last is the newest, whatever its worker's clock says.
        is_just_tuned = arrival.task_id is not None and result.source not in ("shipped", "published")
        own = standing(arrival.problem_id, result)
        displaces = key in incumbents and not yields_to_holder(result) and own > incumbents[key]
        if result.eligible and (is_just_tuned or key not in incumbents or displaces):
            incumbents[key] = own
            promoted[key] = {
                **dict(zip(_WINNER_KEY, key, strict=True)),
                **{name: row[name] for name in ("family", "source", "measured_at", "eligible")},
                "result_id": result_id,
                "problem": result.problem,
                "config": result.config,
                "calibration": as_json(result.calibration) if result.calibration else None,
            }
    if promoted:
        insert = upsert(connection, winners)
        changed = "result_id", "problem", "config", "source", "measured_at", "calibration"
        changes = {name: insert.excluded[name] for name in changed}
        connection.execute(
            insert.on_conflict_do_update(index_elements=_WINNER_KEY, set_=changes), list(promoted.values())
        )
    add_to_tallies(connection, "results", Counter(arrival.result.source for arrival in batch))


def _disproves(found: WrongConfig, result: Result) -> bool:
    origin = result.provenance
    ours = result.config, origin.triton, origin.fingerprint, device_key(result.device)
    return (found.config, found.triton, found.fingerprint, device_key(found.device)) == ours


def yields_to_holder(result: Result) -> bool:
    """`autotune` publishes after a miss, so an incumbent is a process that missed with it, and runs its config."""
    return result.source == "published" and result.provenance.fingerprint.startswith("autotune-")


def add_to_tallies(connection: Connection, subject: str, counts: Counter[Any]) -> None:
    """Call it last in a transaction: all writers share these rows."""
    first = upsert(connection, tallies)
    more = {"total": tallies.c.total + first.excluded.total}
    rows = [{"subject": subject, "label": label, "total": total} for label, total in sorted(counts.items())]
    connection.execute(first.on_conflict_do_update(index_elements=["subject", "label"], set_=more), rows)


def _lock_results(connection: Connection) -> None:
    """Results commit in the order of their ids, so a reader that follows the ids misses none.

    SQLite has one writer at a time anyway. Lock jobs, devices and problems before this, never after.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_RESULTS_LOCK)))


@dataclass(frozen=True)
class FieldMatch:
    """One reading of a filter's value: `bf16` is `bfloat16` only to a kernel that says so."""

    value: Scalar
    kernel: str | None = None
    is_default: bool = False  # Problems stored before the field existed then match too.


@dataclass(frozen=True)
class ResultFilter:
    kernel: str | None
    device: str | None
    fields: dict[str, list[FieldMatch]]
    winners: bool


def list_results(database: Database, wanted: ResultFilter, window: Window) -> Page[Result]:
    query = select(results.c.id, record_text(results)).where(*matching(database, wanted, results))
    with database.read() as connection:
        found = connection.execute(window.narrow(query, results.c.id, newest_first=True)).all()
    rows, following = window.cut(found, lambda row: row.id)
    page = Page[Result](items=[], next=following)
    for row in rows:
        try:
            page.items.append(parse(Result, row.record, row.id))
        except DamagedRecord as damage:
            page.damaged.append(str(damage))
    return page


def has_field(database: Database, name: str) -> bool:
    with database.read() as connection:
        return bool(connection.scalar(select(exists().where(problem_fields.c.name == digest(name)))))


def matching(database: Database, wanted: ResultFilter, rows: Table) -> list[ColumnElement[bool]]:
    """The filter's conditions on `results`, or on `result_metrics`."""
    conditions = [_field_matches(rows, name, readings, database.is_sqlite) for name, readings in wanted.fields.items()]
    if wanted.kernel:
        conditions.append(rows.c.kernel == wanted.kernel)
    if wanted.device:
        conditions.append(rows.c.device == device_key(wanted.device))
    if wanted.winners:
        conditions.append(exists().where(winners.c.result_id == rows.c.id))
    return conditions


def _field_matches(rows: Table, name: str, readings: Sequence[FieldMatch], is_sqlite: bool) -> ColumnElement[bool]:
    """The kernel is tested first, so that a row meets only the readings that are meant for it."""
    named = select(problem_fields.c.problem_id).where(problem_fields.c.name == digest(name))
    of_another_kernel = rows.c.kernel.not_in([reading.kernel for reading in readings if reading.kernel])
    options = []
    for reading in readings:
        if isinstance(reading.value, list | dict):  # Text can be read as these, but no field holds one.
            continue
        stored, value = problem_fields.c.value, value_digest(reading.value)
        # Most problems have the default, so the others are the shorter list. Two ranges read only those.
        below, above = named.where(stored < value), named.where(stored > value)
        option: ColumnElement[bool]
        if not reading.is_default:
            option = rows.c.problem_id.in_(named.where(stored == value))
        elif is_sqlite:
            option = rows.c.problem_id.not_in(below.union_all(above))
        else:
            # As NOT EXISTS it would become an anti-join, which PostgreSQL expects to leave almost no rows.
            own = problem_fields.c.problem_id == rows.c.problem_id
            option = below.where(own).exists().is_(False) & above.where(own).exists().is_(False)
        options.append((rows.c.kernel == reading.kernel if reading.kernel else of_another_kernel) & option)
    return or_(false(), *options)


def winners_of(database: Database, problem: KeyedProblem, device: str) -> list[Result]:
    """One for each Triton version and fingerprint."""
    rows = database.fetch(_WINNERS_OF, problem.digest, device_key(device))
    return _readable(rows)


def _readable(rows: Iterable[Any]) -> list[Result]:
    """Of ids with their records' text."""
    return [result for result_id, text in rows if (result := parse_or_skip(Result, text, result_id))]


def winners_of_all(database: Database, wanted: Sequence[tuple[KeyedProblem, str]]) -> list[list[Result]]:
    """`winners_of` each problem and device, in one read."""
    query = select(problems.c.digest, winners.c.device, results.c.id, record_text(results))
    query = query.select_from(problems.join(winners).join(results, results.c.id == winners.c.result_id))
    found: dict[tuple[str, str], list[Result]] = defaultdict(list)
    with database.read() as connection:
        for row in connection.execute(query.where(problems.c.digest.in_({problem.digest for problem, _ in wanted}))):
            found[row.digest, row.device] += _readable([(row.id, row.record)])
    return [found[problem.digest, device_key(device)] for problem, device in wanted]


def stored_beside(database: Database, result: Result) -> tuple[list[Result], list[WrongConfig]]:
    """The winners and the wrong configs of a winner's problem. It needs no kernel to make the problem's key."""
    origin, device = result.provenance, device_key(result.device)
    own = select(result_metrics.c.problem_id).join(winners, winners.c.result_id == result_metrics.c.id)
    own = own.where(result_metrics.c.measured_at == origin.measured_at, result_metrics.c.kernel == result.kernel)
    own = own.where(winners.c.device == device, winners.c.problem == result.problem)
    with database.read() as connection:
        problem_ids = set(connection.scalars(own))
        rivals = select(results.c.id, record_text(results)).join_from(winners, results)
        records = connection.execute(rivals.where(winners.c.problem_id.in_(problem_ids), winners.c.device == device))
        found = _readable(records)
        return found, [each for listed in wrong_for_problems(connection, problem_ids).values() for each in listed]


def known_devices(database: Database) -> dict[str, Device]:
    """By key."""
    with database.read() as connection:
        rows = connection.execute(select(devices.c.key, record_text(devices)))
        return {key: device for key, text in rows if (device := parse_or_skip(Device, text, key))}


def result_by_id(database: Database, result_id: int) -> Result | None:
    """None if it is damaged."""
    [(record,)] = database.fetch("SELECT record FROM results WHERE id = ?", result_id)
    return parse_or_skip(Result, record, result_id)


def devices_with_results(database: Database, kernel: str) -> list[str]:
    has_one = exists().where(results.c.kernel == kernel, results.c.device == devices.c.key, results.c.eligible)
    with database.read() as connection:
        rows = connection.execute(select(devices.c.key, record_text(devices)).where(has_one))
        return sorted(device.name for key, text in rows if (device := parse_or_skip(Device, text, key)))
