"""Threads of their own for lookups and for probes, so that neither waits behind other requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from warptune.db.core.database import POOL_SIZE
from warptune.db.core.deadline import Deadline

_Reply = TypeVar("_Reply")
_STUCK_S = 0.1
_probe_threads = ThreadPoolExecutor(4, "probe")


class LookupThreads:
    """A lookup may wait for workers to start, or build an index. While all do, the queue moves to spare threads."""

    def __init__(self) -> None:
        # One for each pooled connection. On FastAPI's 40 threads a lookup costs about a quarter more.
        self._usual = ThreadPoolExecutor(POOL_SIZE, "lookup")
        self._spare = ThreadPoolExecutor(128, "spare-lookup")
        self._open: set[Future[Any]] = set()
        self._finished = 0
        self._is_watched = False

    async def run(self, work: Callable[[], _Reply]) -> _Reply:
        loop, context = asyncio.get_running_loop(), copy_context()
        self._open.add(submitted := self._usual.submit(context.run, work))
        if not self._is_watched:
            self._watch(None)
        try:
            return await asyncio.wrap_future(submitted, loop=loop)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        finally:
            self._open.remove(submitted)
            self._finished += not submitted.cancelled()
        return await loop.run_in_executor(self._spare, context.run, work)

    def _watch(self, finished_before: int | None) -> None:
        if self._finished == finished_before:
            for submitted in self._open:
                submitted.cancel()  # It does nothing to one that has begun.
        self._is_watched = bool(self._open)
        if self._is_watched:
            asyncio.get_running_loop().call_later(_STUCK_S, self._watch, self._finished)


async def run_probe(work: Callable[[], _Reply], seconds: float) -> _Reply:
    """Raises `Unavailable` after `seconds`, even if the thread is stuck."""
    with Deadline(seconds) as deadline:
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(_probe_threads.submit(copy_context().run, work))
        except TimeoutError:
            raise deadline.error() from None
