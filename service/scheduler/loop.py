"""Hands queued problems to idle workers, while this process holds the database's scheduler lock."""

import logging
import threading
import time
from contextlib import suppress
from typing import Self

from warptune.db.core.database import Database
from warptune.db.devices import SchedulerStatus, announce
from warptune.db.jobs import fail_job
from warptune.db.scheduling.lock import scheduler_lock
from warptune.db.scheduling.queue import claim_in_turns, read_queue, requeue_abandoned
from warptune.errors import Unavailable
from warptune.records import DeviceInfo, device_key
from warptune.service.operations.catalog import Catalog
from warptune.service.pools.base import Pool, PoolFactory, PoolStatus, Slot
from warptune.service.scheduler.run import Run, Shared
from warptune.service.scheduler.trial_writer import TrialWriter

log = logging.getLogger(__name__)

# How soon another process's submit or cancel is noticed. This process's own are noticed at once.
_POLL_S = 0.2
_STOP_PATIENCE_S = 10.0


class Scheduler:
    """A context manager around one thread. Without the lock it keeps trying, and has no workers.

    Each round compares the database with the runs in hand and mends any difference. So a restart, a cancel from
    elsewhere and a write whose outcome was lost need no handling of their own.
    """

    def __init__(
        self, database: Database, catalog: Catalog, make_pool: PoolFactory, *, own_jobs_only: bool = False
    ) -> None:
        self.own_jobs_only = own_jobs_only
        self._lock = scheduler_lock(database)
        self._database, self._make_pool = database.guarded(self._lock.guard), make_pool
        self._shared = Shared(self._database, catalog, TrialWriter(self._database), self.wake)
        self._pool: Pool | None = None
        self._runs: dict[Slot, Run] = {}
        self._own_jobs: list[int] = []
        self._announced: tuple[SchedulerStatus, list[DeviceInfo]] | None = None
        self._fault: str | None = None
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._loop, name="scheduler", daemon=True)

    @property
    def leading(self) -> bool:
        """Whether this process holds the lock."""
        return self._pool is not None

    @property
    def stalled(self) -> str | None:
        """Why no job makes headway, such as a full disk."""
        return self._fault or self._fault_of_runs()

    def adopt(self, job_id: int) -> None:
        """Tells of a job that this process has just queued."""
        if self.own_jobs_only:
            self._own_jobs.append(job_id)
        self.wake()

    def runs(self, job_id: int) -> bool:
        return not self.own_jobs_only or job_id in self._own_jobs

    def wake(self) -> None:
        self._woken.set()

    def __enter__(self) -> Self:
        # The first try is made here, so that the workers start before the caller goes on to import torch.
        try:
            self._take_over()
            self._thread.start()
        except BaseException:
            self._step_down()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping = True
        self.wake()
        self._thread.join()

    def _loop(self) -> None:
        while not self._stopping:
            try:
                self._round()
                if self._fault:
                    log.warning("the scheduler works again")
                self._fault = None
            except Exception as error:
                expected = isinstance(error, Unavailable)
                fault = str(error) if expected else f"it failed with {error!r}"
                if fault != self._fault:
                    log.error("the scheduler will try again: %s", fault, exc_info=not expected)
                self._fault = fault
                time.sleep(_POLL_S)
            self._woken.wait(_POLL_S)
            self._woken.clear()
        self._step_down()

    def _fault_of_runs(self) -> str | None:
        faults = [self._shared.writer.stalled, *(run.stalled for run in list(self._runs.values()))]
        return next(filter(None, faults), None)

    def _round(self) -> None:
        if self._pool and not self._lock.is_ours():
            log.warning("the scheduler's lock was lost; stopping the workers until it is won again")
            self._step_down()
        if pool := self._pool or self._take_over():
            # Finished runs go first, so that none is missing from both the runs and the queue.
            self._runs = {slot: run for slot, run in self._runs.items() if not run.done}
            self._reconcile()
            for slot in pool.status().slots:
                if slot.generation != self._shared.catalog.generation and slot not in self._runs:
                    pool.replace(slot)
            status = pool.status()
            self._dispatch(pool, status)
            self._announce(status)

    def _take_over(self) -> Pool | None:
        if self._lock.acquire():
            try:
                # The last holder's workers must not pass for ours.
                self._announced = None
                self._announce(PoolStatus([], starting=True))
                self._pool = self._make_pool(self.wake)
            except BaseException:
                self._lock.release()
                raise
        return self._pool

    def _step_down(self) -> None:
        """Unfinished tasks stay in the database, with their trials, for the next scheduler."""
        runs, self._runs = list(self._runs.values()), {}
        pool, self._pool = self._pool, None
        try:
            for run in runs:
                run.abandon()
            if pool:
                pool.close()
                deadline = time.monotonic() + _STOP_PATIENCE_S
                for run in runs:
                    run.join(deadline - time.monotonic())
                with suppress(Unavailable):
                    if self._lock.is_ours():
                        self._reconcile()
                        self._announce(PoolStatus([], starting=True))
        finally:
            self._lock.release()

    def _reconcile(self) -> None:
        running = read_queue(self._database, waiting=False).running
        in_hand = {run.claim.task_id for run in self._runs.values()}
        for task_id, (job_id, _) in running.items():
            if task_id not in in_hand:
                requeue_abandoned(self._database, task_id, job_id)
        for run in self._runs.values():
            if run.claim.task_id not in running:
                run.abandon()

    def _dispatch(self, pool: Pool, status: PoolStatus) -> None:
        """Each idle worker takes one problem from the job whose turn it is."""
        idle = [slot for slot in status.slots if slot not in self._runs]
        waiting = self._waiting_jobs() if idle or self.own_jobs_only else {}
        for device in {device_key(slot.device.name) for slot in idle}:
            free = [slot for slot in idle if device_key(slot.device.name) == device]
            turns = [job_id for job_id, wanted in waiting.items() if wanted == device]
            while free and turns:
                # A cancelled task counts until its worker has let go of it.
                busy = [run.claim.problem_id for run in self._runs.values() if run.claim.device == device]
                first, turns = turns[: len(free)], turns[len(free) :]
                rounds = 1 if turns else len(free)
                claims = claim_in_turns(self._database, first, len(free), rounds=rounds, busy_problems=busy)
                for claimed in claims:
                    slot = free.pop(0)
                    self._runs[slot] = Run(self._shared, pool, slot, claimed)
                turns += dict.fromkeys(claimed.job_id for claimed in claims)
        if self.own_jobs_only and not status.starting:
            # A command has no other workers to wait for.
            attached = {device_key(slot.device.name): slot.device.name for slot in status.slots}
            reason = status.fault or f"this machine has only {', '.join(attached.values())}"
            for job_id, wanted in waiting.items():
                if wanted not in attached:
                    fail_job(self._database, job_id, f"no worker for the job's device: {reason}")

    def _waiting_jobs(self) -> dict[int, str]:
        waiting = read_queue(self._database).waiting
        return {job: device for job, device in waiting.items() if self.runs(job)}

    def _announce(self, pool: PoolStatus) -> None:
        attached = pool.attached(self._runs)
        own_jobs = list(self._own_jobs) if self.own_jobs_only else None
        stalled = self._fault_of_runs()
        news = SchedulerStatus(starting=pool.starting, own_jobs=own_jobs, fault=pool.fault, stalled=stalled), attached
        if news != self._announced:
            announce(self._database, *news)
            self._announced = news
