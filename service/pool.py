"""The interface between the scheduler and its workers, and the pool of this machine's GPUs."""

import logging
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from warptune.records import Device, DeviceInfo, Result, Trial, device_key
from warptune.tuner.task import Task
from warptune.tuner.worker import Worker

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 60.0


class Runner(Protocol):
    def run(self, task: Task) -> Iterator[Trial | Result]:
        """Trials, then one result. Raises `TaskFailed` or `WorkerLost`, and just ends after `cancel`."""

    def cancel(self) -> None:
        """From any thread. Harmless when no task runs."""


@dataclass(frozen=True, eq=False)
class Slot:
    """A worker that is ready for tasks. Its replacement is another slot."""

    device: Device
    runner: Runner


@dataclass(frozen=True)
class PoolStatus:
    slots: list[Slot]
    starting: bool = False  # More slots are expected in a moment.
    fault: str | None = None  # Why a worker could not start.

    def attached(self, busy: Container[Slot]) -> list[DeviceInfo]:
        """Each device with the count of its workers."""
        devices: dict[str, DeviceInfo] = {}
        for slot in self.slots:
            if (key := device_key(slot.device.name)) not in devices:
                devices[key] = DeviceInfo(**slot.device.model_dump())
            devices[key].workers += 1
            devices[key].busy += slot in busy
        return list(devices.values())


class Pool(Protocol):
    def status(self) -> PoolStatus:
        """Returns at once. It has no worker that is known to be dead, so that no task is blamed for an idle one."""

    def replace(self, slot: Slot) -> None:
        """Drops a lost worker at once, and starts another in the background."""

    def close(self) -> None:
        """Stops all workers, which ends their runs."""


# Makes a pool that starts in the background, and calls the given function whenever its status changes.
PoolFactory = Callable[[Callable[[], None]], Pool]


@dataclass
class _Gpu:
    starting: bool = True
    fault: str | None = None
    worker: Worker | None = None
    slot: Slot | None = None


class LocalPool:
    """One worker for each visible GPU, or one for the interpreter. A thread for each keeps it going."""

    def __init__(self, kernels: Sequence[str], on_change: Callable[[], None]) -> None:
        self._kernels = tuple(kernels)
        self._on_change = on_change
        self._changed = threading.Condition()
        self._closed = False
        self._gpus: list[_Gpu] = []
        self._keepers: list[threading.Thread] = []
        with self._changed:
            self._add_gpus(1)

    def status(self) -> PoolStatus:
        with self._changed:
            for index, gpu in enumerate(self._gpus):
                if gpu.slot and gpu.worker and gpu.worker.has_died:
                    log.warning("the worker for GPU %d has died; starting another", index)
                    self.replace(gpu.slot)
            return PoolStatus(
                slots=[gpu.slot for gpu in self._gpus if gpu.slot],
                starting=any(gpu.starting for gpu in self._gpus),
                fault=next((gpu.fault for gpu in self._gpus if gpu.fault), None),
            )

    def replace(self, slot: Slot) -> None:
        with self._changed:
            for gpu in self._gpus:
                if gpu.slot is slot:
                    gpu.slot, gpu.starting = None, True
            self._changed.notify_all()
        self._on_change()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            # A ready worker's keeper closes it. The others are blocked until theirs is closed.
            not_ready = [gpu.worker for gpu in self._gpus if gpu.worker and not gpu.slot]
            self._changed.notify_all()
        for worker in not_ready:
            worker.close()
        for keeper in self._keepers:
            keeper.join()

    def _add_gpus(self, count: int) -> None:
        for index in range(len(self._gpus), count):
            self._gpus.append(_Gpu())
            self._keepers.append(threading.Thread(target=self._keep, args=(index,), name=f"gpu-{index}", daemon=True))
            self._keepers[-1].start()

    def _keep(self, index: int) -> None:
        gpu, pause = self._gpus[index], _FIRST_RETRY_S
        while not self._closed:
            try:
                self._run_one_worker(gpu, index)
                pause = _FIRST_RETRY_S
            except Exception as error:
                with self._changed:
                    if self._closed:
                        return
                    gpu.starting, gpu.fault = False, f"the worker for GPU {index} cannot start: {error}"
                    log.warning("%s; trying again in %g s", gpu.fault, pause)
                    self._on_change()
                    self._changed.wait_for(lambda: self._closed, pause)
                pause = min(2 * pause, _LONGEST_RETRY_S)

    def _run_one_worker(self, gpu: _Gpu, index: int) -> None:
        """From its start until it is replaced, or the pool closes."""
        with self._changed:
            if self._closed:
                return
            worker = gpu.worker = Worker(self._kernels, index)
        try:
            info = worker.ready()
            with self._changed:
                if not self._closed:
                    self._add_gpus(info.gpu_count)
                gpu.slot, gpu.starting, gpu.fault = Slot(info.device, worker), False, None
                self._on_change()
                self._changed.wait_for(lambda: self._closed or gpu.slot is None)
        finally:
            with self._changed:
                gpu.slot = gpu.worker = None
            worker.close()
