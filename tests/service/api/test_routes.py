"""The replies of the REST routes, as a client in any language sees them."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.cases.samples import foreign_result

import warptune

ROUTES = {
    "get /healthz",
    "get /metrics",
    "get /v1/kernels",
    "get /v1/kernels/{name}",
    "get /v1/devices",
    "post /v1/devices/correct",
    "get /v1/wrong-configs",
    "get /v1/compare",
    "post /v1/wrong-configs",
    "post /v1/jobs",
    "get /v1/jobs",
    "get /v1/jobs/{id}",
    "get /v1/jobs/{id}/trials",
    "get /v1/jobs/{id}/events",
    "post /v1/jobs/{id}/cancel",
    "get /v1/configs/{kernel}",
    "get /v1/results",
    "post /v1/results",
    "post /v1/results/batch",
    "post /v1/tunings",
    "post /v1/recordings/calls",
    "post /v1/recordings/jobs",
}


@pytest.fixture(scope="module")
def job(server):
    job = server.client.wait(server.client.tune("paced", [{"n": 101}, {"n": 102}], trials=3).id)
    assert job.state == "succeeded", job.error
    return job


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    event = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            event[name] = json.loads(value) if name == "data" else value
        elif "event" in event:
            yield event
            event = {}


def test_health(server):
    assert server.http.get("/healthz").json() == {"status": "ok", "version": warptune.__version__}
    assert server.http.head("/healthz").status_code == 200


def test_a_submitted_job_is_accepted_and_located(server):
    response = server.http.post("/v1/jobs", json={"kernel": "paced", "problems": [{"n": 103}]})
    assert response.status_code == 202
    location = response.headers["location"]
    assert server.http.get(location).json()["id"] == response.json()["id"]
    assert server.http.post(location + "/cancel").json()["state"] == "cancelled"


@pytest.mark.parametrize("route", ["/v1/kernels", "/v1/devices", "/v1/jobs", "/v1/jobs/{id}/trials", "/v1/results"])
def test_pages_add_up_to_the_whole_list(server, job, route):
    server.client.publish(foreign_result())
    server.client.cancel(server.client.tune("paced", [{"n": 104}]).id)
    route = route.format(id=job.id)
    whole = server.http.get(route, params={"limit": 1000}).json()
    assert len(whole["items"]) > 1
    assert whole["next"] is None
    pages = [server.http.get(route, params={"limit": 1}).json()]
    while cursor := pages[-1]["next"]:
        pages.append(server.http.get(route, params={"limit": 1, "cursor": cursor}).json())
    # Whether a worker is busy may change between two requests.
    paged = [[{**item, "busy": 0} for item in page["items"]] for page in pages]
    assert paged == [[{**item, "busy": 0}] for item in whole["items"]]


def test_a_lookup_takes_the_problem_as_parameters(server, job):
    answer = server.http.get("/v1/configs/paced?device=CPU-Interpreter&n=101").json()
    assert (answer["match"], answer["config"]) == ("exact", job.results[0].config)
    assert answer["result"]["provenance"]["device"]["name"] == "cpu-interpreter"
    assert server.http.get("/v1/configs/paced?n=101&_triton=0.1.0").json()["match"] == "stale"
    assert server.http.get("/v1/configs/paced?n=101&_fingerprint=aa,bb").json()["match"] == "stale"


def test_a_published_result_is_stored_once_and_found(server):
    result = foreign_result("Card for publishing", size=7).model_dump(mode="json")
    assert [server.http.post("/v1/results", json=result).status_code for _ in range(2)] == [201, 200]
    query = {"device": "card_for_publishing", "_problem": '{"size": 7}', "_triton": "3.6.0", "_fingerprint": "0123abcd"}
    answer = server.http.get("/v1/configs/triton:model.scale", params=query).json()
    assert (answer["match"], answer["config"]) == ("exact", result["config"])


def test_events_follow_a_job_to_its_end(server):
    job = server.client.tune("paced", [{"n": 105, "pause_ms": 20}], trials=5)
    with server.http.stream("GET", f"/v1/jobs/{job.id}/events") as response:
        events = list(events_of(response))
    assert events[0]["event"] == "job"
    assert (events[-1]["event"], events[-1]["data"]) == ("end", server.http.get(f"/v1/jobs/{job.id}").json())
    trials = [event["data"] for event in events if event["event"] == "trial"]
    assert len(trials) == 5
    assert trials == server.http.get(f"/v1/jobs/{job.id}/trials").json()["items"]


def test_events_resume_after_the_last_one_seen(server, job):
    url = f"/v1/jobs/{job.id}/events"
    events = list(events_of(server.http.get(url)))
    assert list(events_of(server.http.get(url, headers={"Last-Event-ID": events[1]["id"]}))) == events[2:]
    assert server.http.get(url, headers={"Last-Event-ID": events[-1]["id"]}).status_code == 204
    assert server.http.get(url, headers={"Last-Event-ID": "second"}).json()["field"] == "Last-Event-ID"


def test_metrics_count_work_and_requests(server, job):
    def read(name, **labels):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))

    assert read("warptune_jobs", state="succeeded") == len(list(server.client.jobs(state="succeeded")))
    assert read("warptune_trials_total", status="ok") >= 6
    assert read("warptune_workers", device="cpu-interpreter") == 1
    labels = {"method": "GET", "route": "/v1/jobs/{id}", "status": "200"}
    before = read("warptune_http_requests_total", **labels)
    server.client.job(job.id)
    assert read("warptune_http_requests_total", **labels) == before + 1


def test_openapi_describes_the_routes_and_their_errors(server):
    response = server.http.get("/openapi.json")
    paths, schemas = response.json()["paths"], response.json()["components"]["schemas"]
    operations = {f"{method} {path}": each for path in paths for method, each in paths[path].items()}
    assert set(operations) == ROUTES
    assert set(re.findall(r"#/components/schemas/([\w-]+)", response.text)) == set(schemas)
    assert set(schemas["ProblemDetails"]["properties"]) == set(server.http.get("/v1/jobs/0").json())
    for operation in operations.values():
        assert list(operation["responses"]["4XX"]["content"]) == ["application/problem+json"]
    assert list(operations["get /v1/jobs/{id}/events"]["responses"]["200"]["content"]) == ["text/event-stream"]
