"""Column types that behave alike on SQLite and PostgreSQL, whatever text they are given."""

import hashlib
import json
import re
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import BigInteger, DateTime, Dialect, Integer, Text, TypeDecorator

LARGEST_ID = 2**63 - 1
# Only a column declared INTEGER numbers itself in SQLite, where it has 64 bits anyway.
Id = BigInteger().with_variant(Integer(), "sqlite")

_SURROGATE = re.compile("[\ud800-\udfff]")
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=to_jsonable_python)
_SORTING_ENCODER = json.JSONEncoder(sort_keys=True)


def now() -> datetime:
    return datetime.now(UTC)


def digest(*parts: object) -> str:
    """A short stand-in for JSON values in an index, as PostgreSQL indexes no long text."""
    return hashlib.blake2b(_SORTING_ENCODER.encode(parts).encode(), digest_size=16).hexdigest()


def _encodable(value: Any) -> Any:
    """Spells out lone surrogates, which no reply could carry."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode() if _SURROGATE.search(value) else value
    if isinstance(value, dict):
        return {_encodable(name): _encodable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return value


def as_json(value: Any) -> str:
    """The text of a `Json` column. Its times are spelled as Pydantic does."""
    text = _ENCODER.encode(value)
    return _ENCODER.encode(_encodable(value)) if "\\ud" in text else text


class SafeText(TypeDecorator[str]):
    """Text with NUL spelled out, since PostgreSQL refuses it."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else str(_encodable(value)).replace("\0", "\\x00")


class Json(TypeDecorator[Any]):
    """A JSON object as ASCII text. PostgreSQL's jsonb would refuse NUL and reorder the fields."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return as_json(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        if not isinstance(record := json.loads(value), dict):
            raise json.JSONDecodeError("Expecting an object", value, 0)
        return record


class Moment(TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))
