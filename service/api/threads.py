"""Threads of their own for lookups and for probes, so that neither waits behind other requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from warptune.db.core.database import POOL_SIZE
from warptune.db.core.deadline import Deadline

_Reply = TypeVar("_Reply")
_LONGEST_QUEUED_S = 0.1
# One for each pooled connection. On FastAPI's 40 threads a lookup costs about a quarter more.
_lookup_threads = ThreadPoolExecutor(POOL_SIZE, "lookup")
_spare_threads = ThreadPoolExecutor(128, "spare-lookup")
_probe_threads = ThreadPoolExecutor(4, "probe")


async def run_lookup(work: Callable[[], _Reply]) -> _Reply:
    """A lookup may wait for workers to start, or build an index. One that is queued behind such moves on."""
    loop, context = asyncio.get_running_loop(), copy_context()
    queued = _lookup_threads.submit(context.run, work)
    timer = loop.call_later(_LONGEST_QUEUED_S, queued.cancel)  # It does nothing to one that has begun.
    try:
        return await asyncio.wrap_future(queued, loop=loop)
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
    finally:
        timer.cancel()
    return await loop.run_in_executor(_spare_threads, context.run, work)


async def run_probe(work: Callable[[], _Reply], seconds: float) -> _Reply:
    """Raises `Unavailable` after `seconds`, even if the thread is stuck."""
    with Deadline(seconds) as deadline:
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(_probe_threads.submit(copy_context().run, work))
        except TimeoutError:
            raise deadline.error() from None
