"""What keeps a process's index of winners current. Results commit in the order of their ids, so an id is a cursor."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Connection, Text, select, type_coerce

from warptune.db.core.database import Database
from warptune.db.core.tables import results, winners

_MOST_CHANGES = 1000
_NEWEST = "SELECT id, digest FROM results ORDER BY id DESC LIMIT 1"
_RECORDS = f"SELECT -id, digest FROM ({_NEWEST}) AS newest UNION ALL SELECT id, record FROM results WHERE id"


class Mark(NamedTuple):
    """The newest result. Its digest tells it from one that got its id after a backup was restored."""

    id: int = 0
    digest: str = ""


class Changes(NamedTuple):
    newest: Mark
    rewound: bool  # The earlier mark is gone.
    places: set[tuple[str, str]] | None  # The families and devices with new winners; None for too many to list.


def changes_since(database: Database, mark: Mark) -> Changes:
    with database.read() as connection:
        if (newest := _newest(connection)) == mark:
            return Changes(mark, False, set())
        if mark.id and connection.scalar(select(results.c.digest).where(results.c.id == mark.id)) != mark.digest:
            return Changes(newest, True, None)
        new = select(winners.c.family, winners.c.device).where(winners.c.result_id > mark.id)
        rows = connection.execute(new.order_by(winners.c.result_id).limit(_MOST_CHANGES)).all()
    return Changes(newest, False, {(row.family, row.device) for row in rows} if len(rows) < _MOST_CHANGES else None)


@contextmanager
def winners_since(database: Database, family: str, device: str, after: int) -> Iterator[tuple[int, Iterator[Any]]]:
    """The newest result's id, and the winners after an earlier one, as a `Shelf` takes them."""
    columns = winners.c
    texts = (type_coerce(columns[name], Text) for name in ("triton", "fingerprint", "problem", "config", "source"))
    query = select(columns.result_id, columns.problem_id, *texts, columns.measured_at)
    query = query.where(columns.family == family, columns.device == device, columns.result_id > after)
    with database.read() as connection:
        yield _newest(connection).id, iter(connection.execute(query.execution_options(yield_per=2000)))


class RecordReader:
    """For one thread at a time. Every lookup passes here, so it goes past SQLAlchemy, which would cost it most."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Any = None

    @property
    def is_instant(self) -> bool:
        """Whether `read` waits for no network and no lock. SQLite's readers never wait for its writer."""
        return self._database.is_sqlite and self._connection is not None

    def read(self, result_ids: Collection[int]) -> tuple[Mark, dict[int, str]]:
        """The newest result, and these results as JSON."""
        listed = ",".join(map(str, result_ids))
        if self._database.is_sqlite:
            records = dict(self._rows(f"{_RECORDS} IN ({listed})"))
        else:  # One text, which the server plans once.
            records = dict(self._rows(f"{_RECORDS} = ANY(%s::bigint[])", [f"{{{listed}}}"]))
        first = min(records, default=0)
        return Mark(-first, records.pop(first, "")), records

    def _rows(self, query: str, values: Sequence[str] = ()) -> list[tuple[int, str]]:
        if self._connection is not None:
            try:
                return list(self._connection.execute(query, values).fetchall())
            except Exception:  # The server may have restarted. A second failure is reported.
                self._connection.close()
                self._connection = None
        self._connection = self._database.dedicated()
        with self._database.faults():
            return list(self._connection.execute(query, values).fetchall())


def _newest(connection: Connection) -> Mark:
    return Mark(*connection.exec_driver_sql(_NEWEST).first() or ())
