"""A change feed of winners, for the nearest-neighbour index. Results commit in the order of their ids."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Text, select, type_coerce

from warptune.db.core.database import Database
from warptune.db.core.records import DamagedRecord
from warptune.db.core.tables import results, winners

_NEWEST = "SELECT id, digest FROM results ORDER BY id DESC LIMIT 1"


class Cursor(NamedTuple):
    """The newest result. Its digest tells it from one that got its id after a backup was restored."""

    id: int = 0
    digest: str = ""


class Changes(NamedTuple):
    cursor: Cursor
    from_start: bool  # The earlier cursor is gone, so these are all of the winners.
    winners: Iterator[Any]  # As `FamilyIndex` takes them.


def newest_cursor(database: Database) -> Cursor:
    return Cursor(*next(iter(database.fetch(_NEWEST)), ()))


@contextmanager
def winners_since(database: Database, family: str, device: str, cursor: Cursor) -> Iterator[Changes]:
    columns = winners.c
    texts = (type_coerce(columns[name], Text) for name in ("triton", "fingerprint", "problem", "config", "source"))
    query = select(columns.result_id, columns.problem_id, *texts, columns.measured_at, columns.calibration)
    with database.read() as connection:
        is_gone = connection.scalar(select(results.c.digest).where(results.c.id == cursor.id)) != cursor.digest
        after = 0 if is_gone else cursor.id
        query = query.where(columns.family == family, columns.device == device, columns.result_id > after)
        newest = Cursor(*connection.exec_driver_sql(_NEWEST).first() or ())
        try:
            yield Changes(newest, is_gone, iter(connection.execute(query.execution_options(yield_per=2000))))
        except ValueError as error:  # The index parses the columns.
            raise DamagedRecord("a winner's problem or config", error) from error
