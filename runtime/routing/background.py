"""A program's end of its builder process. Asking never blocks: one thread sends, and another takes the replies."""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from triton.runtime import driver
from triton.runtime.cache import triton_key

from warptune.records import Answer, Config, Problem
from warptune.runtime.lookup.snapshot_file import Choice, Setting, Snapshot
from warptune.runtime.routing.dry_run import Call

_PROGRAM = "from warptune.runtime.routing.builder import main; main()"


class Request(NamedTuple):
    """To build `call` with `config`. With none, the rule first chooses for `fields`."""

    call: Call
    fields: Problem
    setting: Setting
    config: Config | None
    number: int = 0


class Reply(NamedTuple):
    number: int
    choice: Choice | None = None
    answer: Answer | None = None
    fault: str | None = None


class Background:
    def __init__(self, snapshot: Snapshot | None) -> None:
        self._numbers = itertools.count()
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._callbacks: dict[int, Callable[[Reply], None]] = {}
        self._changed = threading.Condition()
        self._fault: str | None = None
        self._connection, theirs = Pipe()
        environment = os.environ | {
            **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), ""),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())]
        # Not the program's own streams, whose readers would wait for the builder process too.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": self._errors}
        with theirs:
            try:
                # In a session of its own, so that Ctrl-C at a prompt does not end it. It ends with the connection.
                self._process = subprocess.Popen(
                    command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True, **streams
                )
            except OSError as error:
                self._fault = f"the builder process did not start: {error}"
                return
        self._outbox.put(snapshot)
        for work in (self._send, self._receive):
            threading.Thread(target=work, name="warptune builds", daemon=True).start()

    def ask(self, request: Request, done: Callable[[Reply], None]) -> None:
        """Another thread calls `done`."""
        with self._changed:
            if self._fault:
                return done(Reply(0, fault=self._fault))
            self._callbacks[number := next(self._numbers)] = done
        return self._outbox.put(request._replace(number=number))

    def wait(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._callbacks, timeout)

    def close(self) -> None:
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    def _send(self) -> None:
        with suppress(OSError):  # `_receive` reports the death.
            while (message := self._outbox.get()) is not self:
                self._connection.send(message)

    def _receive(self) -> None:
        try:
            # Triton's first launch would do these, and neither holds the GIL: it hashes itself, and builds its driver.
            triton_key()
            if torch.cuda.is_available():
                _ = driver.active
            while True:
                reply = self._connection.recv()
                with self._changed:
                    self._callbacks.pop(reply.number)(reply)
                    self._changed.notify_all()
        except (EOFError, ConnectionError):
            fault = f"the builder process ended with status {self._process.wait()}"
            self._errors.seek(0)
            fault = ": ".join([fault, *self._errors.read().decode(errors="replace").splitlines()[-1:]])
        except Exception as error:
            fault = f"Triton cannot run here: {error}"
        self._outbox.put(self)
        self._errors.close()
        self.close()
        with self._changed:
            self._fault = fault
            while self._callbacks:
                self._callbacks.popitem()[1](Reply(0, fault=fault))
            self._changed.notify_all()
