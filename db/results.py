"""Browsing results."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Table, exists, false, or_, select

from warptune.db.columns import digest
from warptune.db.database import Database
from warptune.db.paging import Window
from warptune.db.problems import value_digest
from warptune.db.tables import problem_fields, results, winners
from warptune.records import Page, Result, Scalar, device_key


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
    query = select(results.c.id, results.c.record).where(*matching(database, wanted, results))
    with database.read() as connection:
        found = connection.execute(window.narrow(query, results.c.id, newest_first=True)).all()
    rows, following = window.cut(found, lambda row: row.id)
    return Page[Result](items=[Result.model_validate(row.record) for row in rows], next=following)


def has_field(database: Database, name: str) -> bool:
    with database.read() as connection:
        return bool(connection.scalar(select(exists().where(problem_fields.c.name == digest(name)))))


def matching(database: Database, wanted: ResultFilter, rows: Table) -> list[ColumnElement[bool]]:
    """The filter's conditions on `results`, or on `figures`."""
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
