"""Repeated and large submissions."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from support.cases.finished_jobs import queue_job
from support.cases.samples import foreign_result
from support.cases.stored import CARD
from support.services.scripted_pool import TINY, scripted
from support.services.server import SUPPORT
from support.services.team import JOB, WRITE, bearer, job_states

from warptune import Client, InvalidInput, QueueFull
from warptune.db.core.database import Database
from warptune.db.core.tables import jobs
from warptune.db.jobs import MOST_QUEUED_JOBS, cancel_job
from warptune.service.operations import Operations, submit
from warptune.tuner.task import TaskFailed


def test_retries_at_one_moment_on_two_replicas_make_one_job(replicas):
    before = job_states(replicas[0])

    def send(number):
        headers = {"Idempotency-Key": f"key {number // 6}", **bearer(WRITE)}
        response = replicas[number % 2].http.post("/v1/jobs", json=JOB, headers=headers)
        return number // 6, response.status_code, response.json().get("id")

    with ThreadPoolExecutor(12) as threads:
        replies = set(threads.map(send, range(24)))
    assert sorted(reply[:2] for reply in replies) == [(key, 202) for key in range(4)]
    assert sorted(job_states(replicas[1]).keys() - before.keys()) == sorted(reply[2] for reply in replies)


def test_a_full_queue_is_refused_with_429(guarded):
    with closing(Database(guarded.db)) as database, Client(guarded.url, token=WRITE) as client:
        first = queue_job(database, [1])
        cancel_job(database, first)
        with database.write() as connection:
            row = connection.execute(jobs.select().where(jobs.c.id == first)).one()._asdict()
            copies = [{**row, "id": -1 - n, "state": "queued", "finished_at": None} for n in range(MOST_QUEUED_JOBS)]
            connection.execute(jobs.insert(), copies)
        try:
            response = guarded.http.post("/v1/jobs", json=JOB, headers=bearer(WRITE))
            # Before the request's problems are even looked at.
            with pytest.raises(QueueFull, match="the limit is 10,000"):
                client.tune("tiny", [{"n": 0}])
        finally:
            with database.write() as connection:
                connection.execute(jobs.delete().where(jobs.c.id < 0))
    assert (response.status_code, response.headers["retry-after"]) == (429, "60")


@pytest.mark.parametrize("path", ["/v1/jobs", "/login"])
def test_a_body_past_the_limit_is_refused_before_it_is_sent(guarded, path):
    url = httpx.URL(guarded.url)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {WRITE}\r\nContent-Length: {2**40}\r\n\r\n"
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_large_job_is_parsed_whole_and_tried_on_a_sample(tmp_path, monkeypatch):
    with Operations(f"sqlite:///{tmp_path}/warptune.db", TINY) as service:
        service.publish(foreign_result(CARD.name))
        problems = [{"n": n} for n in range(1, 1001)]
        for odd_one, cause in (({"n": 0}, "greater than 0"), ({"n": 2**40}, "too large")):
            with pytest.raises(InvalidInput, match=rf"problems\[777\].*{cause}"):
                service.tune("tiny", [*problems[:777], odd_one, *problems[777:]], device=CARD.name)
        tried = []
        monkeypatch.setattr(
            type(service.catalog.get("tiny")), "rejects", lambda _, problem, *__: tried.append(problem.n)
        )
        assert len(service.tune("tiny", problems, device=CARD.name).problems) == 1000
        assert len(tried) == 128
        tried.clear()
        service.tune("tiny", problems, device=CARD.name, configs=[{"block": 1}] * 1000)
        assert 1000 < len(tried) <= 4000


def test_a_problem_outside_the_sample_that_cannot_run_fails_alone_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(submit, "_MOST_PROBLEMS_TRIED", 2)
    options = {"only": {"block": [2]}, "configs": [{"block": 2}]}
    with scripted(f"sqlite:///{tmp_path}/warptune.db") as (service, pool):
        job = service.tune("tiny", [{"n": 2}, {"n": 3}, {"n": 4}], **options)
        for _ in range(2):
            pool.next().finish(2)
        job = service.wait(job.id, 60)
        with pytest.raises(InvalidInput, match="n must be a multiple of the block"):
            service.tune("tiny", [{"n": 3}], **options)
    assert [each.state for each in job.progress] == ["succeeded", "failed", "succeeded"]
    assert (job.state, len(job.results)) == ("failed", 2)
    assert job.error.startswith("1 of 3 problems got no result:\nn=3 ")
    assert job.error.endswith("n must be a multiple of the block")


def test_a_failed_job_spells_its_problem_as_a_request_does(tmp_path):
    with scripted(f"sqlite:///{tmp_path}/warptune.db", kernels=[*TINY, str(SUPPORT / "kernels/awkward.py")]) as running:
        service, pool = running
        job = service.tune("awkward", [{"n": 2}])
        pool.next().stop(TaskFailed("none passed"))
        assert service.wait(job.id, 60).error == "no result for n=2 depth=null rows=2 lanes=2 wide=false: none passed"
