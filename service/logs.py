"""The service's log on standard error: one line for each event, as text or as JSON.

Give what a reader may filter by as fields: `log.info("job queued", extra={"job": 7})`.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from warptune.service.settings import Settings

_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_BARE_VALUE = re.compile(r"[\w./:-]+", re.ASCII)


@contextmanager
def logging_as_set(settings: Settings) -> Iterator[None]:
    """The level is warptune's own. Libraries keep to warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines() if settings.log_format == "json" else TextLines())
    handler.setLevel(settings.log_level.upper())
    root, ours = logging.getLogger(), logging.getLogger("warptune")
    previous_level = ours.level
    root.addHandler(handler)
    ours.setLevel(handler.level)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        ours.setLevel(previous_level)
        root.removeHandler(handler)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": _time_of(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields_of(record),
        }
        if record.exc_info:
            event["exception"] = self.formatException(record.exc_info)
        return json.dumps(event, default=str)


class TextLines(logging.Formatter):
    """Only an event starts at the margin, so that no user's text can pass for one."""

    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={_quoted(value)}" for name, value in _fields_of(record).items())
        lines = [" ".join((_time_of(record), record.levelname, record.getMessage().strip(), *fields))]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n    ".join(map(_printable, lines))


def _time_of(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _fields_of(record: logging.LogRecord) -> dict[str, object]:
    # Ray adds a private field to every record.
    given = {name: value for name, value in vars(record).items() if value is not None and not name.startswith("_")}
    return {name: value for name, value in given.items() if name not in _NOT_FIELDS}


def _quoted(value: object) -> str:
    return str(value) if _BARE_VALUE.fullmatch(str(value)) else json.dumps(value, ensure_ascii=False, default=str)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
