"""`Client` behind a proxy that passes each request on, and then fails as the test says."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from warptune import Client, InvalidInput, Unavailable

LOST = "the reply is lost"
SLOW = [{"n": 311, "pause_ms": 2000}]


@pytest.fixture
def proxy(server):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = server.http.request(self.command, self.path, content=body, headers=dict(self.headers))
            listener.replies.append(reply.json())
            fault = listener.faults.pop(0) if listener.faults else None
            if fault != LOST:
                self.send_response_only(fault or reply.status_code)
                self.end_headers()
                self.wfile.write(b"<h1>Proxy</h1>" if fault else reply.content)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.url, listener.faults, listener.replies = f"http://127.0.0.1:{listener.server_port}", [], []
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield listener
        listener.shutdown()


def test_a_submission_whose_replies_are_lost_is_one_job(proxy):
    proxy.faults += [LOST, 502, 504]
    with Client(proxy.url, retry_seconds=120) as client:
        job = client.tune("paced", SLOW)
        assert [reply["id"] for reply in proxy.replies] == [job.id] * 4
        again = client.tune("paced", SLOW)
        proxy.faults += [503, LOST]
        assert [client.cancel(each.id).state for each in (job, again)] == ["cancelled"] * 2
    assert again.id == job.id + 1


def test_a_refusal_is_not_repeated(proxy):
    with Client(proxy.url) as client, pytest.raises(InvalidInput):
        client.tune("paced", [{"n": 0}])
    assert len(proxy.replies) == 1


@pytest.mark.parametrize(("fault", "words"), [(LOST, "no answer"), (502, "502")])
def test_it_gives_up_in_the_end(proxy, fault, words):
    proxy.faults += [fault] * 100
    with Client(proxy.url, retry_seconds=0.2) as client, pytest.raises(Unavailable, match=words):
        client.devices()
    assert 1 < len(proxy.replies) < 10
