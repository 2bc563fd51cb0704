"""Tokens, and the headers by which a browser tells where a request comes from."""

import pytest
from support.cases.samples import foreign_result
from support.services.team import READ, WRITE, bearer

from warptune import Client, Unauthorized


def operations_of(guarded):
    paths = guarded.http.get("/openapi.json", headers=bearer(READ)).json()["paths"]
    for path in paths.keys() - {"/healthz"}:
        for method, operation in paths[path].items():
            assert operation["security"] == [{"token": []} | ({"code_token": []} if "/recordings/" in path else {})]
            yield method, path.format(id=1, name="matmul", kernel="matmul")


def test_every_route_but_health_wants_a_token(guarded):
    assert guarded.http.get("/healthz").status_code == 200
    others = [("get", path) for path in ("/", "/results", "/staticky", "/openapi.json", "/nothing")]
    for method, path in [*operations_of(guarded), *others]:
        response = guarded.http.request(method, path)
        assert (response.status_code, response.json()["field"]) == (401, "Authorization"), path
        assert response.headers["www-authenticate"].startswith("Bearer")


@pytest.mark.parametrize(
    "header", [b"Bearer wrong", b"Bearer", b"Bearer \xe9", b"Basic " + WRITE.encode(), WRITE.encode()]
)
def test_a_wrong_token_is_refused(guarded, header):
    assert guarded.http.get("/v1/jobs", headers={b"Authorization": header}).status_code == 401


def test_the_read_token_only_reads(guarded):
    for method, path in [*operations_of(guarded), ("post", "/jobs/1/cancel")]:
        status = guarded.http.request(method, path, headers=bearer(READ)).status_code
        assert status == 403 if method == "post" else status in (200, 404, 422), path


def test_the_client_sends_its_token(guarded, monkeypatch):
    result = foreign_result("Card of a writer")
    with pytest.raises(Unauthorized, match="WARPTUNE_TOKEN"):
        guarded.client.devices()
    with Client(guarded.url, token=READ) as reader, pytest.raises(Unauthorized, match="only read"):
        reader.publish(result)
    monkeypatch.setenv("WARPTUNE_TOKEN", WRITE)
    with Client(guarded.url) as writer:
        assert writer.publish(result).stored
    assert WRITE not in guarded.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "OWN"}, 404),
        ({"Sec-Fetch-Site": "same-origin"}, 404),
        ({}, 404),
    ],
)
def test_only_its_own_pages_may_write(server, headers, status):
    headers = {name: value.replace("OWN", server.url) for name, value in headers.items()}
    assert server.http.post("/v1/jobs/0/cancel", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("host", "status"), [("rebound.test", 403), ("127.0.0.1.test:80", 403), ("localhost:80", 200), ("[::1]:80", 200)]
)
def test_without_a_token_only_loopback_names_are_answered(server, guarded, host, status):
    assert server.http.get("/v1/jobs", headers={"Host": host}).status_code == status
    assert guarded.http.get("/v1/jobs", headers={"Host": host, **bearer(READ)}).status_code == 200
