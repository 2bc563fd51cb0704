"""Cursor pagination by id, which stays right while rows are added."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from sqlalchemy import Column, Select

from warptune.db.core.columns import LARGEST_ID
from warptune.errors import InvalidInput

LARGEST_PAGE = 1000
_Item = TypeVar("_Item")
_Query = TypeVar("_Query", bound=Select[Any])


@dataclass(frozen=True)
class Window:
    limit: int
    beyond: int | None = None

    @classmethod
    def of(cls, limit: int, cursor: str | None) -> Self:
        if not 1 <= limit <= LARGEST_PAGE:
            raise InvalidInput(f"limit must be from 1 to {LARGEST_PAGE}", "limit")
        if cursor and not (re.fullmatch(r"[0-9]{1,19}", cursor) and int(cursor) <= LARGEST_ID):
            raise InvalidInput("cursor must be the `next` of an earlier page", "cursor")
        return cls(limit, int(cursor) if cursor else None)

    def narrow(self, query: _Query, ids: Column[int], *, newest_first: bool) -> _Query:
        """Asks for one row more than the page holds, to learn whether another page follows."""
        if self.beyond is not None:
            query = query.where(ids < self.beyond if newest_first else ids > self.beyond)
        return query.order_by(ids.desc() if newest_first else ids).limit(self.limit + 1)

    def cut(self, rows: Sequence[_Item], id_of: Callable[[_Item], int]) -> tuple[Sequence[_Item], str | None]:
        """The page's rows, and the next page's cursor."""
        return rows[: self.limit], str(id_of(rows[self.limit - 1])) if len(rows) > self.limit else None
