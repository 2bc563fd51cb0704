"""One task on one worker: hands on each trial as it arrives, and then stores how the task ended."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from warptune.db.core.database import Database
from warptune.db.scheduling import outcomes
from warptune.db.scheduling.queue import Claim
from warptune.errors import Unavailable, WarptuneError
from warptune.records import Result
from warptune.service.operations.catalog import Catalog
from warptune.service.pools.base import Pool, Slot
from warptune.service.scheduler.task import build_task
from warptune.service.scheduler.trial_writer import Outbox, TrialWriter
from warptune.tuner.task import TaskFailed, WorkerLost

log = logging.getLogger(__name__)

MOST_LOST_WORKERS = 3
_RETRY_S = 0.5
_Value = TypeVar("_Value")


class _Abandoned(Exception):
    pass


class Shared(NamedTuple):
    """What all runs of a scheduler use."""

    database: Database
    catalog: Catalog
    writer: TrialWriter
    on_done: Callable[[], None]


class Run:
    """Starts at once, in a thread of its own."""

    def __init__(self, shared: Shared, pool: Pool, slot: Slot, claim: Claim) -> None:
        self.claim = claim
        self.done = False
        self.stalled: str | None = None  # The database's fault, while it is waited out.
        self._database, self._catalog, self._writer, self._on_done = shared
        self._pool, self._slot = pool, slot
        self._earlier_losses = claim.lost_workers  # Since the task's last new trial.
        self._log = logging.LoggerAdapter(log, {"job": claim.job_id, "task": claim.task_id})
        self._abandoned = threading.Event()
        self._thread = threading.Thread(target=self._main, name=f"job-{claim.job_id}", daemon=True)
        self._thread.start()

    def abandon(self) -> None:
        """Stops the worker, and blames nothing on the task. A worker may miss it while starting, so repeat it."""
        self._abandoned.set()
        self._slot.runner.cancel()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _main(self) -> None:
        try:
            try:
                self._follow()
            except _Abandoned:
                raise
            except Exception as error:
                self._record_fault(error)
        except _Abandoned:
            pass
        except Exception:
            self._log.exception("the end of a task of job %d could not be stored", self.claim.job_id)
        finally:
            self.done = True
            self._on_done()

    def _follow(self) -> None:
        # This comes after the claim, so no job is run by a worker that is older than the edits before it.
        self._catalog.refresh()
        if self._slot.generation != self._catalog.generation:
            self._pool.replace(self._slot)
            return  # The scheduler queues the task again.
        task = self._patiently(build_task, self._catalog, self._slot.device)
        if self._abandoned.is_set():
            return
        result, outbox = None, Outbox(self.claim, self.abandon, self._abandoned)
        try:
            for item in self._slot.runner.run(task):
                if isinstance(item, Result):
                    result = item
                else:
                    self._writer.add(outbox, item)
                    self._earlier_losses = 0
        finally:
            self._writer.flush(outbox)
        if result is None:
            raise TaskFailed("the worker ended the task with no result")
        if outbox.dropped:  # The task will resume, and measure them again.
            return
        self._patiently(outcomes.record_result, result, self._catalog.precedence())
        self._log_end("succeeded")

    def _record_fault(self, error: Exception) -> None:
        if isinstance(error, WorkerLost):
            self._pool.replace(self._slot)
        if self._abandoned.is_set():
            return
        reason = str(error)
        if isinstance(error, WorkerLost):
            self._log.warning("a worker was lost during job %d: %s", self.claim.job_id, error)
            if (losses := self._earlier_losses + 1) < MOST_LOST_WORKERS:
                self._patiently(outcomes.record_lost_worker, losses)
                return
            reason = f"its worker was lost {MOST_LOST_WORKERS} times, the last time because {error}"
        elif not isinstance(error, WarptuneError):
            self._log.error("a task of job %d failed unexpectedly", self.claim.job_id, exc_info=error)
            reason = f"{type(error).__name__}: {error}"
        self._patiently(outcomes.record_failure, reason)
        self._log_end("failed", reason)

    def _log_end(self, state: str, error: str | None = None) -> None:
        log.info("problem ended", extra={**(self._log.extra or {}), "state": state, "error": error})

    def _patiently(self, step: Callable[..., _Value], *arguments: object) -> _Value:
        """Waits out a fault of the database, so that nothing measured is dropped."""
        try:
            while True:
                try:
                    return step(self._database, self.claim, *arguments)
                except Unavailable as error:
                    if not self.stalled:
                        self._log.error("job %d waits for the database: %s", self.claim.job_id, error)
                    self.stalled = str(error)
                    if self._abandoned.wait(_RETRY_S):
                        raise _Abandoned from error
        finally:
            self.stalled = None
