"""Numbered pages, for lists that can be sorted."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

PageNumber = Annotated[int, Field(ge=1, le=10**7)]


@dataclass(frozen=True)
class Paging:
    number: int
    size: int = 50

    @property
    def rows(self) -> slice:
        return slice((self.number - 1) * self.size, self.number * self.size)

    @property
    def rows_and_one(self) -> slice:
        """For a list that is not counted: the extra row tells that another page follows."""
        return slice(self.rows.start, self.rows.stop + 1)
