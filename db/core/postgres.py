"""Connections to PostgreSQL that notice a server which is dead, or frozen. Importing this needs psycopg."""

from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import URL, Engine, create_engine, event, exc

from warptune.db.core.deadline import check_deadline, time_left
from warptune.errors import InvalidInput

_Reply = TypeVar("_Reply")
_CANCEL_S = 1.0
# Keep-alives let both ends notice a dead peer within half a minute, which frees the scheduler's lock.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "application_name": "warptune",
    "client_encoding": "utf8",
}


class _Connection(psycopg.Connection[Any]):
    """A frozen server enforces no `statement_timeout`, and its kernel still answers keep-alives."""

    def wait(self, gen: PQGen[_Reply], *arguments: Any, **options: Any) -> _Reply:
        return super().wait(self._until_deadline(gen), *arguments, **options)

    def _until_deadline(self, exchange: PQGen[_Reply]) -> PQGen[_Reply]:
        try:
            state = next(exchange)
            # While the server is silent, psycopg wakes this ten times a second with nothing ready.
            while (ready := (yield state)) or time_left() > 0:
                state = exchange.send(ready)
        except StopIteration as end:
            reply: _Reply = end.value
            return reply
        # Otherwise each statement that waits for a lock would keep one of the server's connections.
        if psycopg.capabilities.has_cancel_safe():
            with suppress(psycopg.Error):
                self.cancel_safe(timeout=_CANCEL_S)
        self.pgconn.finish()
        raise psycopg.OperationalError("it did not answer in time")


def postgres_engine(url: URL, **pool: Any) -> Engine:
    options = {name: value for name, value in _DEFAULTS.items() if name not in url.query}
    try:
        engine = create_engine(url, connect_args=options, pool_pre_ping=True, **pool)
    except exc.ArgumentError as error:
        raise InvalidInput(f"the database's URL cannot be read: {error}", "db") from None

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: Any, _record: Any, arguments: Any, options: dict[str, Any]) -> _Connection:
        check_deadline()
        return _Connection.connect(*arguments, **options)

    return engine
