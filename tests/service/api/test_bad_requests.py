"""Bad input gets a 4xx in problem+json that names the field, and never a 500."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases.samples import foreign_result
from support.services.server import Server

JSON = {"Content-Type": "application/json"}
JOB = {"kernel": "matmul", "problems": [{"m": 16, "n": 16, "k": 16}]}
LOOKUP = "/v1/configs/matmul?m=16&n=16&k=16"


@pytest.fixture(scope="module")
def server_on_postgres(postgres, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), db=postgres.new_database()) as running:
        yield running
    assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def server(request, server):
    """PostgreSQL refuses text and numbers that SQLite takes, so every case runs on both."""
    return server if request.param == "sqlite" else request.getfixturevalue("server_on_postgres")


def check_refusal(response, status, field, *words):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    problem = response.json()
    assert (problem["status"], problem["field"]) == (status, field)
    assert problem["title"] == response.reason_phrase
    for word in words:
        assert word in problem["detail"]


def with_problem(**changes):
    return {"problems": [{**JOB["problems"][0], **changes}]}


@pytest.mark.parametrize(
    ("changes", "status", "field", "words"),
    [
        ({"kernel": "matmull"}, 404, "kernel", "Did you mean 'matmul'"),
        ({"kernel": 7}, 422, "kernel", "string"),
        ({"kernel": "mat\0mul"}, 422, "kernel", "NUL"),
        ({"device": "cpu-interpretor"}, 404, "device", "Did you mean 'cpu-interpreter'"),
        ({"trails": 3}, 422, "trails", "Did you mean 'trials'"),
        ({"trials": 0}, 422, "trials", "greater than 0"),
        ({"trials": True}, 422, "trials", "integer"),
        ({"seconds": True}, 422, "seconds", "number"),
        ({"trial_timeout_s": True}, 422, "trial_timeout_s", "number"),
        ({"mode": "fast"}, 422, "mode", "'tune' or 'bench'"),
        ({"seconds": float("nan")}, 422, "seconds", "finite"),
        ({"problems": []}, 422, "problems", "at least 1"),
        ({"problems": JOB["problems"] * 10_001}, 422, "problems", "at most 10000"),
        ({"problems": ["m=1"]}, 422, "problems[0]", "dictionary"),
        (with_problem(m=0), 422, "problems[0].m", "greater than 0"),
        (with_problem(m=-4), 422, "problems[0].m", "greater than 0"),
        (with_problem(m=[1, 2]), 422, "problems[0].m", "a number, a string"),
        (with_problem(m={"bool": 1}), 422, "problems[0].m", "a number, a string"),
        (with_problem(m=float("inf")), 422, "problems[0].m", "finite"),
        (with_problem(m=10**30), 422, "problems[0].m", "64 bits"),
        (with_problem(dtype="int7"), 422, "problems[0].dtype", "bfloat16"),
        (with_problem(dtpye="bf16"), 422, "problems[0].dtpye", "Did you mean 'dtype'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_job_is_refused(server, changes, status, field, words):
    before = server.http.get("/v1/jobs?limit=1").json()
    response = server.http.post("/v1/jobs", content=json.dumps({**JOB, **changes}), headers=JSON)
    check_refusal(response, status, field, words)
    assert server.http.get("/v1/jobs?limit=1").json() == before


@pytest.mark.parametrize(
    ("content", "status", "field", "words"),
    [
        (b"", 400, "body", "valid JSON"),
        (b'{"kernel": "matmul",\n "problems": [}', 400, "body", "line 2"),
        (b'{"kernel": "\xff"}', 400, "body", "UTF-8"),
        (b'{"kernel": "\\ud800"}', 400, "body", "valid JSON"),
        (b"[" * 100_000, 400, "body", "valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "body", "out of range"),
        (b"[]", 422, "body", "JSON object"),
        (b"null", 422, "body", "JSON object"),
        (b'{"kernel": "matmul"}', 422, "problems", "is required"),
        (b'{"kernal": "matmul"}', 422, "kernal", "Did you mean 'kernel'"),
        (b'\xef\xbb\xbf{"kernel": "matmul"}\r\n', 422, "problems", "is required"),
        (b" " * (4 * 2**20 + 1), 413, "body", "4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused(server, content, status, field, words):
    check_refusal(server.http.post("/v1/jobs", content=content, headers=JSON), status, field, words)


def test_the_limit_holds_for_a_body_of_unstated_length(server):
    chunks = (b" " * 2**20 for _ in range(5))
    check_refusal(server.http.post("/v1/jobs", content=chunks, headers=JSON), 413, "body", "4 MiB")


def test_a_body_must_be_declared_as_json(server):
    check_refusal(server.http.post("/v1/jobs", content=json.dumps(JOB)), 415, "Content-Type", "application/json")


def test_an_idempotency_key_makes_one_job_and_refuses_another_request(server):
    key = {"Idempotency-Key": "once"}
    first, again = (server.http.post("/v1/jobs", json=JOB, headers=key).json()["id"] for _ in range(2))
    server.client.cancel(first)
    assert first == again
    check_refusal(server.http.post("/v1/jobs", json={**JOB, "seed": 1}, headers=key), 422, "Idempotency-Key", "new key")


def test_an_unknown_field_is_refused_at_any_depth(server):
    result = foreign_result().model_dump(mode="json")
    result["provenance"]["device"]["sm_cuont"] = 1
    response = server.http.post("/v1/results", json=result)
    check_refusal(response, 422, "provenance.device.sm_cuont", "Did you mean 'sm_count'")


@pytest.mark.parametrize(
    ("url", "status", "field", "words"),
    [
        ("/v1/nothing", 404, None, "/openapi.json"),
        ("/redoc", 404, None, "/openapi.json"),
        ("/static/nothing.css", 404, None, "nothing.css"),
        ("/v1/jobs/1/cancel", 405, None, "GET"),
        ("/v1/jobs/first", 422, "id", "integer"),
        ("/v1/jobs?stat=queued", 422, "stat", "Did you mean 'state'"),
        ("/v1/jobs?state=done", 422, "state", "'succeeded'"),
        ("/v1/jobs?state=queued&state=running", 422, "state", "more than once"),
        ("/v1/jobs?kernel=a%00", 422, "kernel", "NUL"),
        ("/v1/jobs/1?verbose=1", 422, "verbose", "unknown query parameter"),
        ("/v1/jobs/1/trials?status=okay", 422, "status", "'ok'"),
        ("/v1/kernels/matmull", 404, "kernel", "Did you mean 'matmul'"),
        ("/v1/jobs?kernel=matmull", 404, "kernel", "Did you mean 'matmul'"),
        ("/v1/results?kernel=matmull", 404, "kernel", "Did you mean 'matmul'"),
        ("/v1/results?kernal=matmul", 422, "kernal", "Did you mean 'kernel'"),
        ("/v1/results?m=16", 422, "m", "problem.FIELD"),
        ("/v1/results?kernel=matmul&problem.mm=1", 422, "problem.mm", "Did you mean 'm'"),
        ("/v1/results?kernel=matmul&problem.m=big", 422, "problem.m", "integer"),
        ("/v1/configs/matmul?m=16&n=16", 422, "k", "needs k"),
        (LOOKUP + "&dtpye=bf16", 422, "dtpye", "Did you mean 'dtype'"),
        (LOOKUP + "&_tritn=3.6.0", 422, "_tritn", "Did you mean '_triton'"),
        (LOOKUP + "&device=nothing", 404, "device", "cpu-interpreter"),
    ],
)
def test_a_bad_url_is_refused(server, url, status, field, words):
    check_refusal(server.http.get(url), status, field, words)


@pytest.mark.parametrize("job_id", [0, -1, 2**31, 2**63, 10**40])
@pytest.mark.parametrize(("method", "tail"), [("GET", ""), ("GET", "/trials"), ("GET", "/events"), ("POST", "/cancel")])
def test_an_unknown_job_is_not_found(server, job_id, method, tail):
    response = server.http.request(method, f"/v1/jobs/{job_id}{tail}")
    assert (response.status_code, response.headers["content-type"]) == (404, "application/problem+json")


@pytest.mark.parametrize("route", ["/v1/jobs", "/v1/results", "/v1/kernels", "/v1/devices", "/v1/jobs/1/trials"])
def test_every_list_checks_its_paging(server, route):
    for limit in (0, 1001, "many"):
        check_refusal(server.http.get(route, params={"limit": limit}), 422, "limit")
    for cursor in ("next", "-1", "²", "9" * 5000):
        check_refusal(server.http.get(route, params={"cursor": cursor}), 422, "cursor", "next")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
)
JOB_FIELDS = ["kernel", "problems", "mode", "device", "trials", "seconds", "trial_timeout_s", "seed", "only", "configs"]
PARAMETERS = ["m", "dtype", "bias", "device", "kernel", "problem.m", "cursor", "_triton", "_fingerprint", "_problem"]


@settings(max_examples=150)
@given(field=st.sampled_from(JOB_FIELDS), value=VALUES)
def test_no_job_gets_a_server_error(server, field, value):
    response = server.http.post("/v1/jobs", content=json.dumps({**JOB, field: value}), headers=JSON)
    if response.status_code == 202:
        server.client.cancel(response.json()["id"])
    assert response.status_code in (202, 400, 404, 422), response.text


@settings(max_examples=150)
@given(field=st.sampled_from(sorted(foreign_result().model_dump())), value=VALUES)
def test_no_published_result_gets_a_server_error(server, field, value):
    result = {**foreign_result("Card of random results").model_dump(mode="json"), field: value}
    response = server.http.post("/v1/results", content=json.dumps(result), headers=JSON)
    assert response.status_code in (200, 201, 400, 404, 422), response.text
    assert server.http.get("/results").status_code == 200


@settings(max_examples=200)
@given(
    route=st.sampled_from(["/v1/configs/matmul", "/v1/configs/triton:model.scale", "/v1/results", "/results"]),
    query=st.dictionaries(st.sampled_from(PARAMETERS), SCALARS.map(str), max_size=2),
)
def test_no_query_gets_a_server_error(server, route, query):
    sizes = JOB["problems"][0] if route.endswith("matmul") else {}
    assert server.http.get(route, params={**sizes, **query}).status_code in (200, 404, 422)
