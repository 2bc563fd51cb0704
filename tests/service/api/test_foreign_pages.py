"""A web page of another origin, open in the browser of someone who may write."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.cases.samples import foreign_result
from support.cases.stored import CARD
from support.services.team import JOB, WRITE, bearer, job_states

WRITES = """async ([service, job, id]) => {
  const post = (path, options) =>
    fetch(service + path, {method: "POST", credentials: "include", ...options}).catch(() => {});
  const body = JSON.stringify(job);
  await post("/v1/jobs", {body, headers: {"Content-Type": "application/json"}});
  await post("/v1/jobs", {body, mode: "no-cors"});
  const form = new URLSearchParams({kernel: job.kernel, device: job.device, "problem.n": 64});
  await post("/jobs/new", {body: form, mode: "no-cors"});
  for (const path of [`/v1/jobs/${id}/cancel`, `/jobs/${id}/cancel`, "/logout"]) await post(path, {mode: "no-cors"});
}"""
READS = """async ([service, id]) => {
  const loads = (source) => new Promise((settle) => {
    source.onload = source.onopen = () => settle(true);
    source.onerror = () => settle(false);
  });
  const frame = Object.assign(document.createElement("iframe"), {src: service + "/results"});
  return Promise.all([
    fetch(service + "/v1/results", {credentials: "include"}).then((reply) => reply.ok, () => false),
    loads(new EventSource(`${service}/v1/jobs/${id}/events`, {withCredentials: true})),
    loads(Object.assign(new Image(), {src: service + "/static/icon.svg"})),
    loads(document.body.appendChild(frame)),
  ]);
}"""


@pytest.fixture(scope="module")
def foreign_port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    (folder / "index.html").write_text('<form method="post"><button>Win</button></form><a>Look</a>')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as foreign:
        threading.Thread(target=foreign.serve_forever, args=(0.01,)).start()
        yield foreign.server_port
        foreign.shutdown()


# Cookies ignore ports: from 127.0.0.1 the browser sends the login along, and from localhost it does not.
@pytest.mark.parametrize(
    ("service", "name"), [("guarded", "127.0.0.1"), ("guarded", "localhost"), ("server", "localhost")]
)
def test_it_can_link_to_the_service_and_nothing_more(request, browser, foreign_port, service, name):
    server = request.getfixturevalue(service)
    server.http.post("/v1/results", json=foreign_result(CARD.name).model_dump(mode="json"), headers=bearer(WRITE))
    job = JOB if service == "guarded" else {**JOB, "kernel": "paced"}
    job_id = server.http.post("/v1/jobs", json=job, headers=bearer(WRITE)).json()["id"]
    before = job_states(server)
    with browser.new_context() as context:
        context.request.post(server.url + "/login", form={"token": WRITE})
        page = context.new_page()
        foreign = f"http://{name}:{foreign_port}"
        page.goto(foreign)
        page.evaluate(WRITES, [server.url, job, job_id])
        assert page.evaluate(READS, [server.url, job_id])[:3] == [False] * 3
        assert "triton:model.scale" not in page.frames[1].content()
        page.evaluate("url => document.forms[0].action = url", f"{server.url}/jobs/{job_id}/cancel")
        with page.expect_navigation() as sent:
            page.click("button")
        assert sent.value.status == 403
        assert job_states(server) == before

        page.goto(foreign)
        page.evaluate("url => document.querySelector('a').href = url", server.url + "/results")
        with page.expect_navigation():
            page.click("a")
        assert page.inner_text("h1") == "Results"

        # The same scripts do work from the service's own page.
        assert page.evaluate(READS, [server.url, job_id])[:3] == [True] * 3
        page.evaluate(WRITES, [server.url, job, job_id])
    after = job_states(server)
    added = after.keys() - before.keys()
    for each in added:
        server.http.post(f"/v1/jobs/{each}/cancel", headers=bearer(WRITE))
    assert len(added) == 2
    assert (before[job_id], after[job_id]) == ("queued", "cancelled")
