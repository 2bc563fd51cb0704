"""A worker's pool of child processes: a builder for each core, and the one runner that owns the GPU."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from warptune.kernels.core.registry import Registry
from warptune.records import Device, Resources
from warptune.tuner.compile import Build, Builder
from warptune.tuner.measure.runner import Runner
from warptune.tuner.process.child import Cancelled, Child, Failure, first_ready
from warptune.tuner.task import Task, TaskFailed

_LOAD_S = 600.0
_GRACE_S = 3.0
# Triton never frees what it has compiled or loaded, so children are replaced after this many calls.
_BUILDER_LIFE = 500
_RUNNER_LIFE = 20_000


class ProcessPool:
    """`gpu` is None for the interpreter. A wait raises `Cancelled` once `interrupt` has something to read."""

    def __init__(
        self,
        registry: Registry,
        device: Device,
        gpu: int | None,
        builders: int,
        interrupt: "Connection[Any, Any] | None" = None,
    ) -> None:
        self.registry, self.device, self.gpu = registry, device, gpu
        self.builders = [Child(lambda: Builder(registry, device), "building") for _ in range(builders)]
        self.runner = Child(lambda: Runner(registry, device, gpu), "running")
        self._interrupt = interrupt
        self._loaded: Task | None = None
        self._housekeeping: str | None = None
        self._unwanted: set[Child] = set()

    @contextmanager
    def apart(self, make_builder: Callable[[], object], make_runner: Callable[[], object]) -> Iterator["ProcessPool"]:
        """A pool with the same cores and GPU for others' code. No process that ran it serves another task."""
        self.close()
        with closing(ProcessPool(self.registry, self.device, self.gpu, 0, self._interrupt)) as pool:
            pool.builders = [Child(make_builder, "building", (Build, Resources)) for _ in self.builders]
            pool.runner = Child(make_runner, "running", ())
            yield pool

    def warm_up(self) -> None:
        self._start_housekeeping("warm_up")

    def runner_ready(self, task: Task) -> bool:
        """Whether the runner is idle with this task's tensors. If it is idle without them, it starts making them."""
        if self.runner.busy:
            return False
        self.runner.notice_idle_death()
        if self._loaded is task and self.runner.alive:
            return True
        self._loaded = task
        self._start_housekeeping("load", task.kernel, task.problem, task.seed, task.has_final_round)
        return False

    def next_reply(self, until: float = math.inf) -> Child | None:
        """A child whose reply the caller must receive. None if `until` has passed, or if a child became free."""
        child = first_ready([self.runner, *self.builders], self._interrupt, until)
        if child is not None and child in self._unwanted:
            self._unwanted.remove(child)
            with suppress(Failure, TaskFailed):
                child.receive()
            return None
        if child is not self.runner or self._housekeeping is None:
            return child
        method, self._housekeeping = self._housekeeping, None
        try:
            self.runner.receive()
        except Failure as failure:
            if method == "load":
                raise TaskFailed(f"the inputs and the reference could not be made: {failure.detail}") from None
        return None

    def call(self, task: Task, allowed_s: float, method: str, *arguments: object) -> Any:
        """Runs one of the runner's methods to its end. No build may be under way, other than dropped ones."""
        while not self.runner_ready(task):
            self.next_reply()
        self.runner.send(allowed_s, method, *arguments)
        while self.next_reply() is None:
            pass
        return self.runner.receive()

    def drop_build(self, builder: Child) -> None:
        """It gets a moment to end. That fills the cache for the next problem, and is quicker than a new process."""
        builder.deadline = min(builder.deadline or math.inf, time.monotonic() + _GRACE_S)
        self._unwanted.add(builder)

    def idle_builder(self) -> Child | None:
        """Dropped builds may hold half of the builders, and no more."""
        idle = next((builder for builder in self.builders if not builder.busy), None)
        if idle is None and len(self._unwanted) > len(self.builders) // 2:
            (idle := self._unwanted.pop()).kill()
        return idle

    def settle(self) -> None:
        """Waits until the dropped builds have ended or been stopped, or until `interrupt` has something to read."""
        with suppress(Cancelled):
            while self._unwanted:
                self.next_reply()

    def abandon(self) -> None:
        """Stops the builds and the candidate that somebody waited for."""
        for builder in self.builders:
            if builder.calls > _BUILDER_LIFE or (builder.busy and builder not in self._unwanted):
                builder.kill()
                self._unwanted.discard(builder)
        if self.runner.busy and self._housekeeping in (None, "load"):
            self.runner.kill()
            self._housekeeping = None

    def release(self) -> None:
        """Ends a task, and gives its GPU memory back."""
        self.abandon()
        self._loaded = None
        if self.runner.calls > _RUNNER_LIFE and not self.runner.busy:
            self.runner.kill()
        if not self.runner.busy:
            self._start_housekeeping("unload" if self.runner.alive else "warm_up")

    def close(self) -> None:
        for child in (self.runner, *self.builders):
            child.kill()
        self._housekeeping = None
        self._unwanted.clear()

    def _start_housekeeping(self, method: str, *arguments: object) -> None:
        self._housekeeping = method
        self.runner.send(_LOAD_S, method, *arguments)
