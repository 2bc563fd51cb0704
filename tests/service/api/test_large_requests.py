"""Whatever a request holds, it is refused with little memory, and at its first error."""

import json
import resource
import socket
from contextlib import suppress

import psutil
import pytest
from pydantic import ValidationError
from support.cases.samples import foreign_result
from support.services.scripted_pool import TINY
from support.services.server import Server

from warptune.records import JobRequest, ResultBatch, WrongConfigBatch
from warptune.service.api.body import MOST_OBJECTS

JOB = {"kernel": "tiny", "problems": [{"n": 8}]}
RESULT = foreign_result().model_dump(mode="json")
BAD_MAP = {str(name): [] for name in range(4_000)}
HEADROOM = 150 * 2**20


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """Past the cap an allocation fails, and the request gets a 500 or ends the process."""
    with Server(tmp_path_factory.mktemp("capped"), kernels=TINY, workers=False) as server:
        server.client.publish(foreign_result())
        process = psutil.Process(server.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HEADROOM,) * 2)
        yield server
        assert server.http.get("/healthz").status_code == 200
    assert "Traceback" not in server.log, server.log


CASES = {
    "many values": ("/v1/jobs", lambda: {**JOB, "only": {"block": [[]] * 100_000}}, 422, "only.block"),
    "many good values": ("/v1/jobs", lambda: {**JOB, "only": {"block": [1] * 1_001}}, 422, "only.block"),
    "many lists": ("/v1/jobs", lambda: {**JOB, "only": dict.fromkeys(range(200), [[]] * 1_000)}, 422, "only.0[0]"),
    "many parameters": ("/v1/jobs", lambda: {**JOB, "only": {name: [1] for name in range(257)}}, 422, "only"),
    "many problems": ("/v1/jobs", lambda: {**JOB, "problems": [BAD_MAP] * 50}, 422, "problems[0].0"),
    "many fields": ("/v1/jobs", lambda: {**JOB, "configs": [dict.fromkeys(range(100_000))]}, 422, "configs[0]"),
    "long text": ("/v1/jobs", lambda: {**JOB, "problems": [{"n": "8" * 2**21}]}, 422, "problems[0].n"),
    "long name": ("/v1/jobs", lambda: {**JOB, "problems": [{"n" * 2**21: 8}]}, 422, "problems[0]"),
    "a full body": ("/v1/jobs", lambda: {**JOB, "only": {"block": [[[]]] * 800_000}}, 413, "body"),
    "many notes": ("/v1/results", lambda: {**RESULT, "notes": [0] * 400_000}, 422, "notes"),
    "many finalists": (
        "/v1/results",
        lambda: {**RESULT, "runners_up": [{"config": BAD_MAP}] * 50},
        422,
        "runners_up[0].config.0",
    ),
    "many results": (
        "/v1/results/batch",
        lambda: {"results": [{**RESULT, "notes": [0] * 400}] * 1_000},
        422,
        "results[0].notes[0]",
    ),
    "many good records": (
        "/v1/results/batch",
        lambda: {"results": [{**RESULT, "runners_up": [{"config": {}, "time_us": 1}] * 10_000}] * 12},
        413,
        "body",
    ),
    "a form": ("/login", lambda: "%00" * 2**20, 413, "body"),
}


@pytest.mark.parametrize(("path", "body", "status", "field"), CASES.values(), ids=CASES)
def test_a_large_bad_request_is_refused_under_a_memory_cap(capped, path, body, status, field):
    content = json.dumps(body(), separators=(",", ":"))
    reply = capped.http.post(path, content=content, headers={"Content-Type": "application/json"})
    assert (reply.status_code, reply.json()["field"]) == (status, field)
    assert len(reply.content) < 1_000


def test_the_most_records_that_a_body_may_hold_fit_under_the_cap(capped):
    finalists = [{"config": {}, "time_us": 1}] * (MOST_OBJECTS // 6 - 10)
    reply = capped.http.post("/v1/results/batch", json={"results": [{**RESULT, "runners_up": finalists}] * 3})
    assert (reply.status_code, len(reply.json()["items"])) == (200, 3)


def test_an_unknown_fields_long_name_is_cut_short(capped):
    reply = capped.http.post("/v1/jobs", json={**JOB, "problems": [{"n" * 60_000: 8}]})
    assert (reply.status_code, reply.json()["field"][:15]) == (422, "problems[0].nnn")
    assert len(reply.content) < 1_000


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nCookie: "])
def test_an_endless_url_or_header_is_cut_off(capped, start):
    sent = 0
    with socket.create_connection(("127.0.0.1", capped.http.base_url.port)) as connection, suppress(ConnectionError):
        connection.sendall(start)
        while sent < 2**25:
            sent += connection.send(b"a" * 2**16)
    assert sent < 2**25


def filled(schema, definitions):
    """A document with three items in every list and map, and a list where each plain value belongs."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    schema = next((form for form in schema.get("anyOf", ()) if form.get("type") in (None, "array", "object")), schema)
    if "$ref" in schema:
        return filled(schema, definitions)
    if "properties" in schema:
        return {name: filled(field, definitions) for name, field in schema["properties"].items()}
    if "items" in schema:
        return [filled(schema["items"], definitions)] * 3
    if isinstance(values := schema.get("additionalProperties"), dict):
        return dict.fromkeys(("first", "later", "last"), filled(values, definitions))
    return []


@pytest.mark.parametrize("model", [JobRequest, ResultBatch, WrongConfigBatch])
def test_every_list_and_map_stops_at_its_first_bad_item(model):
    schema = model.model_json_schema()
    with pytest.raises(ValidationError) as caught:
        model.model_validate(filled(schema, schema.get("$defs")))
    steps = {step for error in caught.value.errors() for step in error["loc"]}
    assert {0, "first"} <= steps
    assert steps.isdisjoint({1, 2, "later", "last"})
