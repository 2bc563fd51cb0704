"""`warptune serve` as a real process, on a free loopback port."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from warptune import Client

SUPPORT = Path(__file__).parents[1]
TEST_KERNELS = (SUPPORT / "kernels/hostile.py", SUPPORT / "kernels/paced.py")
SERVE = (sys.executable, "-m", "warptune.cli", "serve")


def wait_until(condition, what, timeout=120, pause=0.05):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
    return value


def still_alive(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


class Server:
    """A context manager. `.url`, `.db`, `.client` (a `Client`) and `.http` (an `httpx.Client`) are ready inside it."""

    def __init__(
        self,
        folder,
        *,
        db=None,
        kernels=TEST_KERNELS,
        workers=True,
        env=None,
        port=0,
        ray=None,
        reload=False,
        code_token=None,
    ):
        self.db = db or f"sqlite:///{folder}/warptune.db"
        self._log = Path(folder) / f"serve-{time.monotonic_ns()}.log"
        options = [f"--port={port}", f"--db={self.db}", *(f"--kernels={source}" for source in kernels)]
        options += [f"--ray={ray}"] if ray else []
        options += ["--reload"] if reload else []
        options += ["--accept-code"] if code_token else []
        env = (env or {}) | ({"WARPTUNE_CODE_TOKEN": code_token} if code_token else {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*SERVE, *options, *([] if workers else ["--no-workers"])],
                cwd=folder,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self, number=signal.SIGTERM):
        """Sends the signal to the service alone, and returns its exit status."""
        self.process.send_signal(number)
        try:
            return self.process.wait(timeout=30)
        finally:
            self.process.kill()

    def __enter__(self):
        try:
            self.url = wait_until(self.printed_url, "the service to start")
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        self.client = Client(self.url, timeout=120)
        self.http = httpx.Client(base_url=self.url, timeout=120)
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.http.close()
        self.stop()

    def printed_url(self):
        assert self.process.poll() is None, f"the service ended:\n{self.log}"
        found = re.search(r"serving at (\S+) ", self.log)
        return found and found[1]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One service for many tests, with the `hostile` and `paced` kernels. Leave no job running on it."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running
    assert "Traceback" not in running.log, running.log
