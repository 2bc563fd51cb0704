"""The dashboard's comparison as a record, for the API and the command."""

import re

from warptune.db.core.database import Database
from warptune.db.core.paging import Window
from warptune.db.reports.compare import Side, compare, parse_side
from warptune.errors import InvalidInput, unknown_name
from warptune.records import Compared, Comparison
from warptune.service.operations.validation import check_name

_PARTS = ("job", "device", "triton", "date")


def comparison(database: Database, a: str, b: str, kernel: str | None, window: Window) -> Comparison:
    found = compare(database, _side(database, "a", a), _side(database, "b", b), kernel)
    start = window.beyond or 0
    end, counts = start + window.limit, found.counts
    return Comparison(
        counts=counts,
        mean_speedup=found.mean_change,
        across_tritons=found.across_tritons,
        items=[
            Compared(
                verdict=pair.verdict,
                change=pair.change,
                noise=pair.noise,
                a=pair.a.result if pair.a else None,
                b=pair.b.result if pair.b else None,
            )
            for pair in found.pairs(None, slice(start, end))
        ],
        next=str(end) if end < sum(counts.values()) else None,
    )


def _side(database: Database, field: str, text: str) -> Side:
    check_name(text, field, 1000)
    given: dict[str, str] = {}
    try:
        for part in re.split(r",(?=\s*\w+\s*=)", text):  # A device's name may hold a comma.
            name, _, value = (word.strip() for word in part.partition("="))
            if not value or name in given:
                raise InvalidInput("write job=7, or device=NAME[,triton=VERSION][,date=2026-03-31]")
            if name not in _PARTS:
                raise InvalidInput(unknown_name("part", name, _PARTS))
            given[name] = value
        return parse_side(database, given)
    except InvalidInput as error:
        raise type(error)(f"side {field.upper()}: {error}", field) from None
