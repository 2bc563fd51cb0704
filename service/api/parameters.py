"""What several routes take."""

from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request

from warptune.db.core.paging import LARGEST_PAGE, Window
from warptune.records import DeviceInfo, KernelInfo, Page
from warptune.service.operations import Operations

_Named = TypeVar("_Named", DeviceInfo, KernelInfo)


@dataclass
class _Paging:
    limit: int
    cursor: str | None

    def of(self, items: list[_Named]) -> Page[_Named]:
        """One page of a list that is short enough to be read whole."""
        start = Window.of(self.limit, self.cursor).beyond or 0
        end = start + self.limit
        return Page(items=items[start:end], next=str(end) if end < len(items) else None)


# Both are async only because FastAPI would hand a plain function to a thread.
async def _operations(request: Request) -> Operations:
    operations: Operations = request.app.state.operations
    return operations


async def _paging(
    limit: Annotated[int, Query(ge=1, le=LARGEST_PAGE)] = 100,
    cursor: Annotated[str | None, Query(description="The `next` of the previous page")] = None,
) -> _Paging:
    return _Paging(limit, cursor)


Service = Annotated[Operations, Depends(_operations)]
Paging = Annotated[_Paging, Depends(_paging)]
