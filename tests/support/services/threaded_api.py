"""The HTTP API in this process, for tests that lower its limits or script its workers."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import uvicorn

from warptune.service.api.app import create_app
from warptune.service.settings import Settings


@contextmanager
def api_of(operations):
    """Yields an `httpx.Client`."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(operations, Settings(), "127.0.0.1", threading.Event())
        server = uvicorn.Server(uvicorn.Config(app, lifespan="on", ws="none", log_config=None))
        with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120) as http:
            thread.submit(server.run, [listener])
            try:
                yield http
            finally:
                server.should_exit = True
