"""One read of the database serves all the lookups that are in flight."""

import asyncio

from warptune.db.core.database import Database
from warptune.db.feed import RecordReader
from warptune.service.operations.shelves import Shelves

_QUIET_TURNS = 4
_FULL_BATCH = 128


class RecordBatches:
    def __init__(self, database: Database, shelves: Shelves) -> None:
        self._database, self._shelves = database, shelves
        self._reader = RecordReader(database)
        self._waiting: list[tuple[int, asyncio.Future[str]]] = []
        self._task: asyncio.Task[None] | None = None

    def fetch(self, result_id: int = 0) -> asyncio.Future[str]:
        """The result as JSON, or no text. By then the shelves know of every result committed before this call."""
        future: asyncio.Future[str] = asyncio.Future()
        self._waiting.append((result_id, future))
        if self._task is None:
            self._task = asyncio.create_task(self._serve())
        return future

    async def _serve(self) -> None:
        try:
            while self._waiting:
                await self._gather()
                batch, self._waiting = self._waiting, []
                try:
                    records = await self._read({result_id for result_id, _ in batch if result_id})
                except Exception as error:
                    for _, future in batch:
                        if not future.done():
                            future.set_exception(error)
                else:
                    for result_id, future in batch:
                        if not future.done():
                            future.set_result(records.get(result_id, ""))
        finally:
            self._task = None

    async def _gather(self) -> None:
        """A trip to a server costs as much as several lookups, so those that the loop has ready join first."""
        quiet_turns = 0
        while not self._reader.is_instant and quiet_turns < _QUIET_TURNS and len(self._waiting) < _FULL_BATCH:
            before = len(self._waiting)
            await asyncio.sleep(0)
            quiet_turns = quiet_turns + 1 if len(self._waiting) == before else 0

    async def _read(self, result_ids: set[int]) -> dict[int, str]:
        if self._reader.is_instant:
            mark, records = self._reader.read(result_ids)
        else:
            mark, records = await asyncio.to_thread(self._reader.read, result_ids)
        if mark != self._shelves.mark:
            await asyncio.to_thread(self._shelves.follow, self._database)
        return records
