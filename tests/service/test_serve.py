"""Starting and stopping."""

import os
import signal
import socket

import pytest
from support.services.server import Server, still_alive, wait_until

from warptune import InvalidInput, Unavailable
from warptune.service.scheduler.modes import serving
from warptune.service.server import serve


@pytest.fixture
def start(tmp_path):
    """Starts the service in this process, for starts that must fail before the database is touched."""
    yield lambda host="127.0.0.1", port=0: serve(host, port, serving(f"sqlite:///{tmp_path}/warptune.db", workers=True))
    assert list(tmp_path.iterdir()) == []


def test_a_taken_port_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(Unavailable, match=f"port {port} .* in use.*--port"):
            start(port=port)


def test_an_address_beyond_loopback_needs_a_token(start, monkeypatch):
    monkeypatch.setenv("WARPTUNE_TOKEN", " ")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it was about to listen"))
    with pytest.raises(InvalidInput, match=r"needs a token\. Set WARPTUNE_TOKEN"):
        start(host="0.0.0.0")


@pytest.mark.parametrize(("read_token", "cause"), [("secret", "must differ"), ("sécret", "printable ASCII")])
def test_a_bad_token_stops_the_start(start, monkeypatch, read_token, cause):
    monkeypatch.setenv("WARPTUNE_TOKEN", "secret")
    monkeypatch.setenv("WARPTUNE_READ_TOKEN", read_token)
    with pytest.raises(InvalidInput, match=f"WARPTUNE_READ_TOKEN.*{cause}"):
        start()


@pytest.mark.parametrize(
    "send",
    [lambda pid: os.kill(pid, signal.SIGTERM), lambda pid: os.killpg(pid, signal.SIGINT)],
    ids=["SIGTERM", "Ctrl+C in a terminal"],
)
def test_it_stops_cleanly_with_a_job_running_and_a_stream_open(tmp_path, send):
    with Server(tmp_path) as server:
        job = server.client.tune("paced", [{"n": 64, "pause_ms": 200}])
        with server.http.stream("GET", f"/v1/jobs/{job.id}/events") as response:
            lines = response.iter_lines()
            assert "event: trial" in lines
            children = server.children()
            send(server.process.pid)
            # A stream that the server cut off would raise here.
            assert "event: end" not in list(lines)
        assert server.process.wait(timeout=30) == 0
    assert children
    wait_until(lambda: not still_alive(children), "the children to end", timeout=10)
    assert "Traceback" not in server.log
    assert "ERROR" not in server.log


@pytest.mark.parametrize(("signals", "answer", "status"), [(1, b"HTTP/1.1 422", 0), (2, b"", -signal.SIGTERM)])
def test_a_request_under_way_is_answered_unless_a_second_signal_comes(tmp_path, signals, answer, status):
    body = b"{}"
    head = (
        f"POST /v1/results HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    )
    with Server(tmp_path, kernels=(), workers=False) as server:
        with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as connection:
            reply = connection.makefile("rb")
            connection.sendall(f"{head}\r\nExpect: 100-continue\r\n\r\n".encode())
            assert reply.readline() + reply.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
            server.process.terminate()
            wait_until(lambda: "stopping" in server.log, "the service to begin its stop")
            if signals == 2:
                server.process.terminate()
            else:
                connection.sendall(body)
            assert reply.read(12) == answer
        assert server.process.wait(timeout=30) == status
