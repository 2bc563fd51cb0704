"""Starts and stops the service: its port, its workers and its HTTP server."""

import errno
import gc
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import uvicorn

from warptune.errors import InvalidInput, Unavailable
from warptune.service.api.access import is_loopback
from warptune.service.api.app import create_app
from warptune.service.api.head import HeadLimit
from warptune.service.logs import logging_as_set
from warptune.service.operations import Operations
from warptune.service.settings import Settings, load_settings

_GRACE_S = 5  # For open requests.
_STOP_S = 10  # After that, for the workers and the scheduler.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_log = logging.getLogger(__name__)


def serve(host: str, port: int, service: AbstractContextManager[Operations], accept_code: bool = False) -> None:
    """Returns after SIGINT or SIGTERM. Unfinished jobs go on at the next start."""
    settings = load_settings(accept_code)
    grace_s = min(_GRACE_S, math.ceil(settings.request_timeout))
    with (
        logging_as_set(settings),
        _listen(host, port, settings) as listener,
        _stop_signal(grace_s + min(_STOP_S, settings.request_timeout)) as stopping,
        service as operations,
    ):
        config = uvicorn.Config(
            create_app(operations, settings, host, stopping),
            http=HeadLimit,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=grace_s,
        )
        # Otherwise each full collection walks all of torch's objects, and holds up every request meanwhile.
        gc.freeze()
        _Server(config, _url_of(listener), stopping).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, url: str, stopping: threading.Event) -> None:
        super().__init__(config)
        self._url = url
        self._stopping = stopping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._stopping.is_set():
            self.should_exit = True
        else:
            print(f"warptune is serving at {self._url} (Ctrl+C stops it)", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # While it serves, uvicorn takes the signals, and would sit out a second SIGTERM.
        _die_on_next_signal()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for open responses, and an event stream stays open until it is told.
        self._stopping.set()
        _log.info("stopping; unfinished jobs go on at the next start")
        await super().shutdown(sockets)


@contextmanager
def _stop_signal(patience_s: float) -> Iterator[threading.Event]:
    """The first signal asks for a clean stop. A second one ends the process, and so its workers, at once."""
    stopping = threading.Event()

    def stop(number: int, frame: FrameType | None) -> None:
        _die_on_next_signal()
        stopping.set()

    def end_if_stuck() -> None:
        stopping.wait()
        time.sleep(patience_s)
        # A thread that waits for the database cannot be interrupted. What was acknowledged is committed.
        _log.warning("ending now, as the stop has taken %g s; the database may be locked or frozen", patience_s)
        os._exit(0)

    threading.Thread(target=end_if_stuck, name="stop", daemon=True).start()
    previous = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
    try:
        yield stopping
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _die_on_next_signal() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _listen(host: str, port: int, settings: Settings) -> socket.socket:
    """Takes the port before anything slow starts. Early clients wait in its backlog."""
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"--host {host!r} is no address or known name: {error}", "host") from None
    family, _, _, _, address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
    if not settings.wants_token and not is_loopback(str(address[0])):
        message = f"--host {host} lets other machines connect, so it needs a token. Set WARPTUNE_TOKEN to a secret."
        raise InvalidInput(message, "host")
    try:
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Unavailable(f"port {port} on {host} is in use. Stop what holds it, or give another --port.") from None
        raise InvalidInput(f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}", "host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
