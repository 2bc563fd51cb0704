"""Results, which are kept for ever, and the winners among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Any

from sqlalchemy import ColumnElement, Connection, exists, false, or_, select

from warptune.db.columns import digest
from warptune.db.counts import tally
from warptune.db.database import Database, upsert
from warptune.db.paging import Window
from warptune.db.presence import remember_device
from warptune.db.problems import KeyedProblem, store_problems, value_digest
from warptune.db.tables import problem_fields, problems, results, winners
from warptune.records import Page, Result, Scalar, device_key

# A sort key, greater wins. The rule lives beside the kernels, which import torch.
Standing = Callable[[Result], Any]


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


def publish_result(
    database: Database, problem: KeyedProblem, result: Result, standing: Standing
) -> tuple[Result, bool]:
    """The result as stored, and whether it is new."""
    with database.write() as connection:
        result = result.model_copy(update={"device": remember_device(connection, result.provenance.device)})
        device = device_key(result.device)
        [problem_id] = store_problems(connection, [problem])
        _lock_problem(connection, problem_id)
        same = select(results.c.record).where(results.c.digest == _identity(problem_id, device, result))
        if record := connection.scalar(same.limit(1)):
            return Result.model_validate(record), False
        add_result(connection, problem_id, device, result, standing)
        return result, True


def add_result(
    connection: Connection, problem_id: int, device: str, result: Result, standing: Standing, task_id: int | None = None
) -> None:
    place = {"problem_id": problem_id, "device": device}
    family = _lock_problem(connection, problem_id)
    row = {
        **place,
        **result.model_dump(include={"kernel", "source", "eligible", "time_us"}),
        "task_id": task_id,
        "family": family,
        "measured_at": result.provenance.measured_at,
        "digest": _identity(problem_id, device, result),
        "record": result.model_dump(),
    }
    result_id = connection.scalar(results.insert().values(row).returning(results.c.id))
    if result.eligible:
        key = {**place, "triton": result.provenance.triton, "fingerprint": result.provenance.fingerprint}
        held = select(results.c.record).join_from(winners, results)
        holder = connection.scalar(held.where(*(winners.c[name] == value for name, value in key.items())))
        if holder is None or standing(result) > standing(Result.model_validate(holder)):
            crown = upsert(connection, winners).values(**key, family=family, result_id=result_id, eligible=True)
            connection.execute(crown.on_conflict_do_update(index_elements=list(key), set_={"result_id": result_id}))
    tally(connection, "results", result.source)


def list_results(database: Database, wanted: ResultFilter, window: Window) -> Page[Result]:
    query = select(results.c.id, results.c.record)
    if wanted.kernel:
        query = query.where(results.c.kernel == wanted.kernel)
    if wanted.device:
        query = query.where(results.c.device == device_key(wanted.device))
    if wanted.winners:
        query = query.where(exists().where(winners.c.result_id == results.c.id))
    query = query.where(*(_field_matches(name, readings) for name, readings in wanted.fields.items()))
    with database.read() as connection:
        found = connection.execute(window.narrow(query, results.c.id, newest_first=True)).all()
    rows, following = window.cut(found, lambda row: row.id)
    return Page[Result](items=[Result.model_validate(row.record) for row in rows], next=following)


def has_field(database: Database, name: str) -> bool:
    with database.read() as connection:
        return bool(connection.scalar(select(exists().where(problem_fields.c.name == digest(name)))))


def _field_matches(name: str, readings: Sequence[FieldMatch]) -> ColumnElement[bool]:
    named = problem_fields.c.name == digest(name)
    options = []
    for reading in readings:
        equal = select(problem_fields.c.problem_id).where(named, problem_fields.c.value == value_digest(reading.value))
        option: ColumnElement[bool] = results.c.problem_id.in_(equal)
        if reading.is_default:
            option |= ~exists().where(named, problem_fields.c.problem_id == results.c.problem_id)
        options.append(option & (results.c.kernel == reading.kernel) if reading.kernel else option)
    return or_(false(), *options)


def _lock_problem(connection: Connection, problem_id: int) -> str:
    """Makes the writers of one problem's results take turns. Returns its family."""
    query = select(problems.c.family).where(problems.c.id == problem_id).with_for_update(key_share=True)
    return str(connection.execute(query).scalar_one())


def _identity(problem_id: int, device: str, result: Result) -> str:
    origin = result.provenance
    moment = origin.measured_at.astimezone(UTC).isoformat()
    return digest(problem_id, device, result.config, result.time_us, origin.triton, origin.fingerprint, moment)
