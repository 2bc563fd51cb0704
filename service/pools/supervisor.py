"""What both pools share: a supervisor for each GPU restarts its worker, with exponential back-off."""

import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from warptune.service.pools.base import PoolStatus, Slot

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 60.0


class SupervisedWorker(Protocol):
    def slot(self, held_up: Callable[[str | None], None]) -> Slot:
        """Waits until it is ready. It tells `held_up` why that may take long, and None once it no longer will."""

    @property
    def has_died(self) -> bool: ...

    def close(self) -> None:
        """From any thread, and more than once. It ends a wait for the slot."""


@dataclass
class _Gpu:
    title: str
    start: Callable[[], SupervisedWorker]
    wanted: bool = True
    starting: bool = True
    generation: int = 0
    fault: str | None = None
    worker: SupervisedWorker | None = None
    slot: Slot | None = None


class SupervisedPool:
    """A thread for each GPU starts its worker, and another whenever that one is lost or fails to start."""

    def __init__(self, on_change: Callable[[], None], generation: Callable[[], int] = lambda: 0) -> None:
        self._on_change, self._generation = on_change, generation
        self._changed = threading.Condition()
        self._closed = False
        self._gpus: dict[Hashable, _Gpu] = {}
        self._supervisors: list[threading.Thread] = []

    def status(self) -> PoolStatus:
        with self._changed:
            gpus = self._gpus.values()
            for gpu in gpus:
                if gpu.slot and gpu.worker and gpu.worker.has_died:
                    log.warning("the worker for %s has died; starting another", gpu.title)
                    self.replace(gpu.slot)
                elif gpu.fault and gpu.generation != self._generation():
                    self._changed.notify_all()
            return PoolStatus(
                slots=[gpu.slot for gpu in gpus if gpu.slot],
                starting=any(gpu.starting for gpu in gpus),
                fault=next((gpu.fault for gpu in gpus if gpu.fault), None),
            )

    def replace(self, slot: Slot) -> None:
        with self._changed:
            for gpu in self._gpus.values():
                if gpu.slot is slot:
                    gpu.slot, gpu.starting = None, True
            self._changed.notify_all()
        self._on_change()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            keys = list(self._gpus)
        for key in keys:
            self._remove_gpu(key)
        for supervisor in self._supervisors:
            supervisor.join()

    def _add_gpu(self, key: Hashable, title: str, start: Callable[[], SupervisedWorker]) -> None:
        """Does nothing if it is there already."""
        with self._changed:
            if key not in self._gpus and not self._closed:
                gpu = self._gpus[key] = _Gpu(title, start)
                supervisor = threading.Thread(target=self._supervise, args=(gpu,), name=title, daemon=True)
                self._supervisors = [*(other for other in self._supervisors if other.is_alive()), supervisor]
                supervisor.start()

    def _remove_gpu(self, key: Hashable) -> None:
        with self._changed:
            if (gpu := self._gpus.pop(key, None)) is None:
                return
            gpu.wanted = False
            # A ready worker's supervisor closes it. Any other supervisor is blocked until its worker is closed.
            not_ready = None if gpu.slot else gpu.worker
            self._changed.notify_all()
        if not_ready:
            not_ready.close()

    def _supervise(self, gpu: _Gpu) -> None:
        pause = _FIRST_RETRY_S
        while gpu.wanted:
            try:
                self._run_one_worker(gpu)
                pause = _FIRST_RETRY_S
            except Exception as error:
                with self._changed:
                    if not gpu.wanted:
                        return
                    self._report(gpu, str(error))
                    log.warning("%s; trying again in %g s", gpu.fault, pause)
                    # An edit to the kernels may be the remedy.
                    self._changed.wait_for(lambda: not gpu.wanted or gpu.generation != self._generation(), pause)
                pause = min(2 * pause, _LONGEST_RETRY_S)

    def _report(self, gpu: _Gpu, obstacle: str | None) -> None:
        with self._changed:
            gpu.starting = obstacle is None
            gpu.fault = None if obstacle is None else f"the worker for {gpu.title} cannot start: {obstacle}"
            self._on_change()

    def _run_one_worker(self, gpu: _Gpu) -> None:
        """From its start until it is replaced, or no longer wanted."""
        with self._changed:
            if not gpu.wanted:
                return
            gpu.generation = self._generation()
            worker = gpu.worker = gpu.start()
        try:
            slot = replace(worker.slot(partial(self._report, gpu)), generation=gpu.generation)
            with self._changed:
                gpu.slot, gpu.starting, gpu.fault = slot, False, None
                self._on_change()
                self._changed.wait_for(lambda: not gpu.wanted or gpu.slot is None)
        finally:
            with self._changed:
                gpu.slot = gpu.worker = None
            worker.close()
