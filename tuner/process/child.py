"""Forked children that can be killed and replaced, and that die with their parent. Candidates run nowhere else.

The worker has imported torch and Triton but has no threads and no GPU context, so a fork is safe and quick.
"""

import contextlib
import io
import math
import multiprocessing.connection as connections
import os
import pickle
import re
import resource
import select
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from warptune.errors import WarptuneError
from warptune.records import Status
from warptune.tuner.task import TaskFailed

_OUTPUT_READ, _OUTPUT_KEPT = 4 << 20, 2000
# After an error MLIR prints the whole module, which would push the error itself out of what is kept.
_MLIR_DUMP = re.compile(r"^module (attributes )?\{.*?(^#-\}$\n?|\Z)", re.DOTALL | re.MULTILINE)
# The parent's ends of its pipes. A child closes them, or it would keep its siblings' lifelines open.
parent_only: set[int] = set()


class Failure(Exception):
    """A candidate failed."""

    def __init__(self, status: Status, detail: str, needs_restart: bool = False) -> None:
        # It ends up in JSON and in databases, which take neither NUL nor half a surrogate pair.
        detail = detail.encode(errors="replace").decode().replace("\0", "")
        super().__init__(status, detail, needs_restart)
        self.status, self.detail, self.needs_restart = status, detail, needs_restart


class Cancelled(Exception):
    """The worker was told to stop its task."""


class _Reply(pickle.Unpickler):
    """Makes plain values and the given classes only, so that reading a reply cannot run the child's code."""

    def __init__(self, message: bytes, classes: Collection[type]) -> None:
        super().__init__(io.BytesIO(message))
        self._classes = {(each.__module__, each.__name__): each for each in (*classes, Failure, TaskFailed)}

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in self._classes:
            raise TaskFailed(f"a child process replied with a {module[:80]}.{name[:80]}, which is not plain data")
        return self._classes[module, name]


class Child:
    """Calls methods of an object that lives in a child process. The process starts at the first call.

    `replies` is for a child that runs others' code: the only classes that it may send.
    """

    def __init__(
        self, make_server: Callable[[], object], activity: str, replies: Collection[type] | None = None
    ) -> None:
        self._make_server, self._activity, self._replies = make_server, activity, replies
        self._pid: int | None = None
        self._allowed_s = 0.0
        self.deadline: float | None = None
        self.calls = 0

    @property
    def alive(self) -> bool:
        return self._pid is not None

    @property
    def busy(self) -> bool:
        return self.deadline is not None

    def notice_idle_death(self) -> None:
        """Forgets a process that died between calls, which is no fault of the next one."""
        if self.alive and not self.busy and self.connection.poll():
            self.kill()

    def send(self, allowed_s: float, method: str, *arguments: object) -> None:
        self.notice_idle_death()
        if not self.alive:
            self._start()
        self._output.seek(0)  # the child shares this offset
        self._output.truncate()
        self.allow(allowed_s)
        self.calls += 1
        with contextlib.suppress(OSError):  # `receive` reports the death
            self.connection.send((method, arguments))

    def allow(self, allowed_s: float) -> None:
        """From now, for the call that is under way."""
        self._allowed_s, self.deadline = allowed_s, time.monotonic() + allowed_s

    def receive(self) -> Any:
        """The reply, once `first_ready` has named this child. Raises what the call raised, or how the child ended."""
        self.deadline = None
        if not self.connection.poll():
            self.kill()
            raise Failure("timeout", f"no end after {self._allowed_s:g} s while {self._activity}")
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            output = self._printed()
            raise Failure("crashed", f"the process {self.kill()} while {self._activity}\n{output}".strip()) from None
        reply = pickle.loads(message) if self._replies is None else _Reply(message, self._replies).load()
        if isinstance(reply, Failure):
            if reply.status == "compile_error":  # MLIR prints its diagnostics and raises a bare error
                reply.detail = f"{reply.detail}\n{self._printed()}".strip()
            if reply.needs_restart:
                self.kill()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> str:
        """Ends the process and all that it started, and says how it ended."""
        if self._pid is None:
            return "was not running"
        pid, self._pid, self.deadline, self.calls = self._pid, None, None, 0
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        # Waiting for it means that the GPU is free again before the next candidate is timed.
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        parent_only.difference_update((self._lifeline, self.connection.fileno()))
        os.close(self._lifeline)
        self.connection.close()
        self._output.close()
        return describe_exit(code)

    def _printed(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), _OUTPUT_READ, max(0, size - _OUTPUT_READ))
        return _MLIR_DUMP.sub("", tail.replace(b"\0", b"").decode(errors="replace"))[-_OUTPUT_KEPT:].strip()

    def _start(self) -> None:
        self.connection, theirs = connections.Pipe()
        their_lifeline, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (`kill` closes it)
        parent_only.update((self._lifeline, self.connection.fileno()))
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            self._serve(theirs, their_lifeline)
        self._pid = pid
        with contextlib.suppress(OSError):  # both sides set it, so that neither has to wait for the other
            os.setpgid(pid, pid)
        theirs.close()
        os.close(their_lifeline)

    def _serve(self, connection: "connections.Connection[Any, Any]", lifeline: int) -> NoReturn:
        try:
            for descriptor in parent_only:
                os.close(descriptor)
            parent_only.clear()
            parent_only.update((connection.fileno(), lifeline))  # for children of its own
            die_with_parent(lifeline)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for stream in (1, 2):
                os.dup2(self._output.fileno(), stream)
            server = self._make_server()
            while True:
                method, arguments = connection.recv()
                try:
                    reply = getattr(server, method)(*arguments)
                except Failure as failure:
                    reply = failure
                except WarptuneError as error:
                    reply = TaskFailed(str(error))
                connection.send(reply)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def first_ready(
    children: Iterable[Child], interrupt: "connections.Connection[Any, Any] | None", until: float = math.inf
) -> Child | None:
    """A busy child that has replied, died or run out of time; the first listed goes first. None once `until` passes."""
    busy = {child: child.deadline for child in children if child.deadline is not None}
    watched = [child.connection for child in busy] + ([interrupt] if interrupt else [])
    while True:
        ready = connections.wait(watched, max(0.0, min([until, *busy.values()]) - time.monotonic()))
        if interrupt in ready:
            raise Cancelled
        now = time.monotonic()
        for child, deadline in busy.items():
            if child.connection in ready or now >= deadline:
                return child
        if now >= until:
            return None


def die_with_parent(lifeline: int) -> None:
    """Has the kernel kill this process group when the other end of the pipe `lifeline` closes.

    It needs no thread and no signal handler, so it also works while a compiler or a hung GPU holds the process.
    """
    if sys.platform != "linux":
        raise OSError("workers need Linux")
    import fcntl

    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    os.set_inheritable(lifeline, False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    closed_already = select.poll()
    closed_already.register(lifeline)
    if closed_already.poll(0):
        os._exit(1)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
