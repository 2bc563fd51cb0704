"""A handle on the process that owns one GPU. It imports no torch, so a worker can start before anything else does."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Generator, Mapping, Sequence
from multiprocessing.connection import Pipe
from typing import Any

from warptune.records import Result, Trial
from warptune.tuner.process.child import describe_exit
from warptune.tuner.process.platform import SINGLE_THREADED
from warptune.tuner.task import Task, TaskFailed, WorkerInfo, WorkerLost

CANCEL, DONE = "cancel", "done"
_MAIN_MODULE = "warptune.tuner.process.worker_process"
# The service reads its settings in any letter case, libpq has variables of its own, and Ray's lead to the cluster.
_SECRET_NAME = re.compile(r"(?i)WARPTUNE_(\w*TOKEN|DB|SERVER)|PG[A-Z]+|(POSTGRES|POSTGRESQL|RAY)_\w+")
_DATABASE_URL = re.compile(r"(?i)(postgres|postgresql|sqlite)(\+\w+)?://")
_SHORTEST_SECRET = 8


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """For a worker, whose children run recordings' code. A fork could read all that its parent was started with."""
    tokens = [value.strip() for name, value in environment.items() if re.fullmatch(r"(?i)WARPTUNE_\w*TOKEN", name)]
    # Under another name too. A very short one would match what is no copy of it.
    tokens = [token for token in tokens if len(token) >= _SHORTEST_SECRET]
    return {
        name: value
        for name, value in environment.items()
        if not (_SECRET_NAME.fullmatch(name) or _DATABASE_URL.search(value) or any(each in value for each in tokens))
    }


class Worker:
    """Starts the process and returns at once. It and its children die when this process does."""

    def __init__(self, kernels: Sequence[str] = (), gpu: int = 0) -> None:
        self._connection, theirs = Pipe()
        their_lifeline, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        passed = (theirs.fileno(), their_lifeline)
        self._process = subprocess.Popen(
            # -P: a folder named like one of our imports must not shadow it, just because it is the working one.
            [sys.executable, "-P", "-m", _MAIN_MODULE, *map(str, passed), str(gpu), *kernels],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a kernel prints must not end up in a command's JSON
            pass_fds=passed,
            start_new_session=True,
            env=without_secrets(os.environ) | SINGLE_THREADED,
        )
        theirs.close()
        os.close(their_lifeline)
        self._info: WorkerInfo | WorkerLost | None = None
        self._starting, self._sending = threading.Lock(), threading.Lock()

    def ready(self) -> WorkerInfo:
        """Waits until the worker can take a task."""
        with self._starting:
            if self._info is None:
                self._info = self._receive()
        if isinstance(self._info, WorkerLost):
            raise self._info
        return self._info

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None

    def run(self, task: Task) -> Generator[Trial | Result, None, None]:
        """The task's trials, then its result. After `cancel` it just ends. Closing it early cancels the task."""
        self.ready()
        self._send(task)
        ended = False
        try:
            while isinstance(event := self._receive(), Trial | Result):
                yield event
            ended = True
            if isinstance(event, TaskFailed):
                raise event
        finally:
            if not ended:
                self.cancel()
                with contextlib.suppress(WorkerLost):
                    while isinstance(self._receive(), Trial | Result):
                        pass

    def cancel(self) -> None:
        self._send(CANCEL)

    def close(self) -> None:
        self._lifeline.close()
        self._process.kill()
        self._process.wait()

    def _send(self, message: Task | str) -> None:
        with self._sending, contextlib.suppress(OSError):  # the next receive reports the loss
            self._connection.send(message)

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise WorkerLost(f"the worker's process {describe_exit(self._process.wait())}") from None
