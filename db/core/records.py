"""Reading the records that are stored as JSON, which a disk or another program may have damaged."""

import logging
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import ValidationError
from sqlalchemy import ColumnElement, Table, Text, type_coerce

from warptune.errors import WarptuneError
from warptune.records import Record

_Record = TypeVar("_Record", bound=Record)
_log = logging.getLogger(__name__)


class DamagedRecord(WarptuneError):
    """Trying again would not help, so it is not `Unavailable`."""

    def __init__(self, what: str, error: ValueError, remedy: str = "Restore a backup") -> None:
        reason = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        super().__init__(f"{what} in the database is damaged ({reason[:200]}). {remedy}.")


def record_text(table: Table) -> ColumnElement[Any]:
    """The table's `record`, unparsed, so that a damaged one does not fail the whole query."""
    return type_coerce(table.c.record, Text).label("record")


def parse(model: type[_Record], text: str, key: object) -> _Record:
    """`key` is that of its row."""
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        remedy = {"Result": "Tune or import it again", "Device": "Attach it, or import one of its results"}
        what = f"the {model.__name__} record {key!r}"
        raise DamagedRecord(what, error, remedy.get(model.__name__, "Restore a backup")) from None


def parse_or_skip(model: type[_Record], text: str, key: object) -> _Record | None:
    try:
        return parse(model, text, key)
    except DamagedRecord as damage:
        _warn_once(str(damage))
        return None


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    _log.warning("passed over: %s", message)
