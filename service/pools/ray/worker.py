"""The scheduler's handle on one actor."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warptune.records import Node, Result, Trial
from warptune.service.pools.base import Slot
from warptune.service.pools.ray.actor import WarptuneWorker
from warptune.service.pools.ray.bundle import Bundle
from warptune.service.pools.ray.installed_code import differences
from warptune.tuner.task import Task, TaskFailed, WorkerInfo, WorkerLost

_PLACEMENT_S = 10.0
# Threads for the watch on the worker, for a task, and for cancels.
_ACTOR: Any = ray.remote(num_gpus=1, num_cpus=0, max_concurrency=4)(WarptuneWorker)  # type: ignore[call-overload]


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    gpus: int


@dataclass(frozen=True)
class Software:
    """The service's."""

    bundle: Bundle
    triton: str
    code: dict[str, str]


class RayWorker:
    """Asks for its actor and returns at once. The actor belongs to this process, so Ray ends it when this one ends."""

    def __init__(self, machine: Machine, software: Software) -> None:
        self._machine, self._software = machine, software
        self._actor = _ACTOR.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(machine.id, soft=False)
        ).remote()
        self._closed: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._tasks = 0

    def slot(self, held_up: Callable[[str | None], None]) -> Slot:
        with self._losses():
            placed = self._actor.placed.remote().future()
            if not wait([placed, self._closed], _PLACEMENT_S, FIRST_COMPLETED).done:
                held_up("Ray has not given it a GPU yet; another Ray job may hold it")
                self._outcome(placed)
                held_up(None)
            self._outcome(placed)
            kind, content = self._outcome(self._actor.start.remote(self._software.bundle, self._machine.gpus).future())
        if kind == "lost":
            raise WorkerLost(content)
        self._ended = self._actor.outlive_worker.remote().future()
        info, ours = WorkerInfo.model_validate(content[0]), self._software
        unlike = [] if info.triton == ours.triton else [f"Triton {info.triton}, not {ours.triton}"]
        unlike += differences(content[1], ours.code)
        return Slot(info.device, self, Node(name=self._machine.name, workers=1, triton=info.triton, differences=unlike))

    @property
    def has_died(self) -> bool:
        return self._ended.done()

    def run(self, task: Task) -> Iterator[Trial | Result]:
        self._tasks += 1
        with self._losses():
            stream = self._actor.run.remote(self._tasks, task.model_dump())
            try:
                for reference in stream:
                    yield self._event(*ray.get(reference))
            except GeneratorExit:
                # The worker must have let go of this task before it gets the next.
                self.cancel()
                ray.wait([stream.completed()])
                raise

    def cancel(self) -> None:
        if not self._closed.done():
            self._actor.cancel.remote(self._tasks)

    def close(self) -> None:
        with suppress(InvalidStateError):  # It is closed already.
            self._closed.set_result(None)
            ray.kill(self._actor)

    def _event(self, kind: str, content: Any) -> Trial | Result:
        if kind == "trial":
            return Trial.model_validate(content)
        if kind == "result":
            result = Result.model_validate(content)
            result.provenance.node = self._machine.name
            return result
        raise (TaskFailed if kind == "failed" else WorkerLost)(f"on {self._machine.name}, {content}")

    def _outcome(self, call: Future[Any]) -> Any:
        wait([call, self._closed], return_when=FIRST_COMPLETED)
        if not call.done():
            raise WorkerLost("it was stopped")
        return call.result()

    @contextmanager
    def _losses(self) -> Iterator[None]:
        try:
            yield
        except RayError as error:
            # The cause ends Ray's message, after a traceback or a description of the actor.
            cause = str(error).strip().rpartition("\n")[2]
            raise WorkerLost(f"Ray lost its actor on {self._machine.name}: {cause}") from error
