"""The interface between the scheduler and its workers."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Protocol

from warptune.records import Device, DeviceInfo, Node, Result, Trial, device_key
from warptune.tuner.task import Task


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
    node: Node | None = None  # Only in a Ray cluster. It counts this worker alone.
    generation: int = 0  # The catalog's, as the worker started.


@dataclass(frozen=True)
class PoolStatus:
    slots: list[Slot]
    starting: bool = False  # More slots are expected in a moment.
    fault: str | None = None  # Why a worker could not start.

    def attached(self, busy: Container[Slot]) -> list[DeviceInfo]:
        """Each device with the count of its workers, and their nodes."""
        devices: dict[str, DeviceInfo] = {}
        for slot in self.slots:
            if (key := device_key(slot.device.name)) not in devices:
                devices[key] = DeviceInfo(**slot.device.model_dump())
            devices[key].workers += 1
            devices[key].busy += slot in busy
            if slot.node:
                _count(slot.node, devices[key].nodes)
        return list(devices.values())


def _count(node: Node, nodes: list[Node]) -> None:
    for known in nodes:
        if (known.name, known.triton, known.differences) == (node.name, node.triton, node.differences):
            known.workers += 1
            return
    nodes.append(node.model_copy())


class Pool(Protocol):
    def status(self) -> PoolStatus:
        """Returns at once. It has no worker that is known to be dead, so that no task is blamed for an idle one."""

    def replace(self, slot: Slot) -> None:
        """Drops a lost or outdated worker at once, and starts another in the background."""

    def close(self) -> None:
        """Stops all workers, which ends their runs."""


# Makes a pool that starts in the background, and calls the given function whenever its status changes.
PoolFactory = Callable[[Callable[[], None]], Pool]
