"""A job as server-sent events. They are read from the database, so any replica can serve or resume a stream."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from warptune.db.core.deadline import Deadline
from warptune.errors import Unavailable
from warptune.records import Job, Trial
from warptune.service.operations import Operations

END = "end"
_POLL_S = 0.1
_JOB_POLL_S = 1.0
_KEEP_ALIVE_S = 15.0


class EventStream(StreamingResponse):
    media_type = "text/event-stream"


def _event_schema(name: str, record: type[BaseModel]) -> dict[str, object]:
    content = {
        "contentMediaType": "application/json",
        "contentSchema": {"$ref": f"#/components/schemas/{record.__name__}"},
    }
    fields = {"event": {"const": name}, "data": {"type": "string", **content}, "id": {"type": "string"}}
    return {"type": "object", "required": ["event", "data"], "properties": fields}


EVENT_SCHEMA = {"oneOf": [_event_schema("job", Job), _event_schema("trial", Trial), _event_schema(END, Job)]}


async def job_events(
    operations: Operations, job_id: int, cursor: str | None, stopping: threading.Event, timeout: float
) -> AsyncIterator[str]:
    """Ends without an `end` event if the service stops or loses its database: the client then reconnects."""
    follower = _Follower(operations, job_id, cursor)
    sent_at = time.monotonic()
    while not (follower.ended or stopping.is_set()):
        try:
            with Deadline(timeout):
                events = await run_in_threadpool(follower.poll)
        except Unavailable:
            return
        if events or time.monotonic() - sent_at > _KEEP_ALIVE_S:
            sent_at = time.monotonic()
            yield "".join(events) or ": waiting\n\n"
        else:
            await asyncio.sleep(_POLL_S)


class _Follower:
    def __init__(self, operations: Operations, job_id: int, cursor: str | None) -> None:
        self.ended = False
        self._operations = operations
        self._job_id = job_id
        self._cursor = cursor
        self._job: Job | None = None
        self._job_read_at = 0.0

    def poll(self) -> list[str]:
        """The events since the last call."""
        # The job is read first: once it has ended, no trial is added.
        previous, job = self._job, self._current_job()
        events = [_event("job", job)] if job != previous and not job.finished else []
        trials = self._operations.trials_after(self._job_id, self._cursor)
        for cursor, trial in trials:
            events.append(_event("trial", trial, cursor))
            self._cursor = cursor
        if job.finished and not trials:
            events.append(_event(END, job, END))
            self.ended = True
        return events

    def _current_job(self) -> Job:
        """A job may have thousands of problems, so it is read whole only now and then."""
        is_due = time.monotonic() - self._job_read_at > _JOB_POLL_S
        if self._job is None or is_due or self._operations.job_state(self._job_id) != self._job.state:
            self._job, self._job_read_at = self._operations.job(self._job_id), time.monotonic()
        return self._job


def _event(name: str, record: BaseModel, event_id: str | None = None) -> str:
    id_line = f"id: {event_id}\n" if event_id else ""
    return f"event: {name}\n{id_line}data: {record.model_dump_json()}\n\n"
