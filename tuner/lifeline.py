"""Makes a process, and all that it starts, die with its parent, however the parent dies."""

import os
import select
import signal
import sys


def hang_on(lifeline: int) -> None:
    """Has the kernel kill this process group when the pipe's other end closes.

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
