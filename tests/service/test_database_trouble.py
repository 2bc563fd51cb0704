"""The service keeps answering, and acknowledges nothing that it loses, while its database is frozen, locked or gone."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial

import psutil
import psycopg
import pytest
from support.cases.stored import CARD, eventually, result_for
from support.services.postgres import find_programs, running_postgres
from support.services.scripted_pool import TINY, scripted
from support.services.server import Server, still_alive
from support.services.threaded_api import api_of

from warptune import Unavailable
from warptune.db.core.database import POOL_SIZE
from warptune.db.core.deadline import Deadline
from warptune.service.operations import Operations

JOB = {"kernel": "tiny", "problems": [{"n": 8}], "device": CARD.name}
LOOKUP = f"/v1/configs/tiny?n=8&device={CARD.name}"
RESULT = result_for({"n": 8}, {"block": 1, "unroll": 1})


@contextmanager
def frozen(postgres):
    main = psutil.Process(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
    main.suspend()
    children = main.children()
    try:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.suspend()
        yield
    finally:
        for process in (*children, main):
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def write_lock(url):
    """Another program holds it."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as holder:
            holder.execute("BEGIN EXCLUSIVE")
            yield
    else:
        with psycopg.connect(url) as holder:
            holder.execute("LOCK TABLE jobs IN EXCLUSIVE MODE")
            yield


def check_unavailable(reply, words):
    assert (reply.status_code, reply.headers["content-type"]) == (503, "application/problem+json")
    assert words in reply.json()["detail"]


def test_with_postgresql_frozen_every_request_is_answered_and_the_service_stops(postgres, tmp_path):
    env = {"WARPTUNE_REQUEST_TIMEOUT": "2"}
    with (
        running_postgres(find_programs()) as own,
        Server(tmp_path, db=own.new_database(), kernels=TINY, env=env) as server,
        ThreadPoolExecutor(64) as threads,
    ):
        server.client.publish(RESULT)
        job = server.client.tune("tiny", JOB["problems"], device=CARD.name)
        with server.http.stream("GET", f"/v1/jobs/{job.id}/events") as stream, frozen(own):
            submitted = threads.submit(server.http.post, "/v1/jobs", json=JOB)
            paths = [*[LOOKUP] * (POOL_SIZE + 4), *["/v1/jobs"] * 45, "/", "/healthz"]
            for reply in [*threads.map(server.http.get, paths), submitted.result()]:
                check_unavailable(reply, "answer")
            assert "warptune_database_up 0.0" in server.http.get("/metrics").text
            assert "event: end" not in stream.read().decode()

        eventually(lambda: server.http.get("/healthz").is_success and server.http.get(LOOKUP).is_success)
        assert [each.id for each in server.client.jobs()] == [job.id]

        workers = eventually(server.children)
        with frozen(own):
            check_unavailable(server.http.get("/healthz"), "does not answer")
            assert server.stop() == 0
        eventually(lambda: not still_alive(workers))
    assert "Traceback" not in server.log, server.log


def test_reads_go_on_while_writes_wait_for_a_lock(database_url, monkeypatch):
    monkeypatch.setenv("WARPTUNE_REQUEST_TIMEOUT", "120")
    with Operations(database_url, TINY) as operations, api_of(operations) as http, ThreadPoolExecutor(45) as threads:
        operations.publish(RESULT)
        sent = threading.Semaphore(0)
        trace = {"trace": lambda step, _: step == "http11.send_request_body.complete" and sent.release()}
        with write_lock(database_url):
            waiting = [threads.submit(http.post, "/v1/jobs", json=JOB, extensions=trace) for _ in range(45)]
            assert all(sent.acquire(timeout=60) for _ in waiting)
            for path in (LOOKUP, "/v1/jobs", "/v1/results", "/healthz", "/jobs") * 3:
                assert http.get(path, timeout=20).status_code == 200
            assert "warptune_database_up 1.0" in http.get("/metrics").text
            assert not any(each.done() for each in waiting)
        assert [each.result().status_code for each in waiting] == [202] * 45


def test_the_service_stops_while_writes_wait_for_a_lock(tmp_path):
    with Server(tmp_path, kernels=TINY, workers=False) as server, ThreadPoolExecutor(10) as threads:
        server.client.publish(RESULT)
        sent = threading.Semaphore(0)
        trace = {"trace": lambda step, _: step == "http11.send_request_body.complete" and sent.release()}
        with write_lock(server.db):
            waiting = [threads.submit(server.http.post, "/v1/jobs", json=JOB, extensions=trace) for _ in range(10)]
            assert all(sent.acquire(timeout=60) for _ in waiting)
            assert server.http.get("/v1/jobs").status_code == 200
            server.process.terminate()
            for each in waiting:
                check_unavailable(each.result(), "stopping")
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.log, server.log
    with Operations(server.db) as operations:
        assert list(operations.jobs()) == []


def test_a_write_that_got_503_while_it_waited_is_not_stored_later(database_url, monkeypatch):
    monkeypatch.setenv("WARPTUNE_REQUEST_TIMEOUT", "1")
    with Operations(database_url, TINY) as operations:
        operations.publish(RESULT)
        operations.cancel(operations.tune("tiny", JOB["problems"], device=CARD.name).id)
        with api_of(operations) as http, ThreadPoolExecutor(10) as threads, write_lock(database_url):
            for reply in threads.map(lambda _: http.post("/v1/jobs", json=JOB), range(10)):
                check_unavailable(reply, "")
            if not operations.database.is_sqlite:
                eventually(lambda: not operations.database.fetch("SELECT pid FROM pg_locks WHERE NOT granted"))
        operations.publish(RESULT)  # It waits for the writes that were under way.
        assert [job.state for job in operations.jobs()] == ["cancelled"]


def test_a_slow_statement_is_given_up_and_the_next_one_works(postgres):
    with Operations(postgres.new_database()) as operations:
        with Deadline(2), pytest.raises(Unavailable, match="in time"):
            operations.database.fetch("SELECT pg_sleep(600)")
        assert operations.database.fetch("SELECT 1 FROM pg_sleep(2.1)") == [(1,)]


def test_slow_lookups_hold_up_no_others(tmp_path, monkeypatch):
    begun, go_on = threading.Semaphore(0), threading.Event()
    with Operations(f"sqlite:///{tmp_path}/a.db", TINY) as operations, api_of(operations) as http:
        operations.publish(RESULT)

        def best(kernel, problem, best=operations.best, **options):
            if problem["n"] == "9":
                begun.release()
                go_on.wait()
            return best(kernel, problem, **options)

        monkeypatch.setattr(operations, "best", best)
        with ThreadPoolExecutor(3 * POOL_SIZE) as threads:
            try:
                slow = [threads.submit(http.get, LOOKUP.replace("n=8", "n=9")) for _ in range(3 * POOL_SIZE)]
                assert all(begun.acquire(timeout=20) for _ in slow)
                assert http.get(LOOKUP).json()["config"] == RESULT.config
            finally:
                go_on.set()
            assert {each.result().status_code for each in slow} == {200}
        assert not begun.acquire(blocking=False)


@pytest.mark.parametrize("lost", ["a.db", "a.db-wal", "a.db*"])
def test_nothing_is_acknowledged_once_a_file_is_gone(tmp_path, lost):
    url = f"sqlite:///{tmp_path}/a.db"
    with scripted(url) as (operations, _), api_of(operations) as http:
        http.post("/v1/jobs", json=JOB).raise_for_status()
        for file in tmp_path.glob(lost):
            file.unlink()
        for path, body in (("/v1/jobs", JOB), ("/v1/results", RESULT.model_dump(mode="json"))):
            check_unavailable(http.post(path, json=body), "was deleted")
        check_unavailable(http.get("/healthz"), "does not answer")
        assert "warptune_database_up 0.0" in http.get("/metrics").text
        assert (tmp_path / "a.db").exists() == (lost == "a.db-wal")


@pytest.mark.parametrize("moment", ["before", "open", "first read"])
@pytest.mark.parametrize(("lost", "replaced"), [("a.db", False), ("a.db", True), ("a.db-wal", False)])
def test_nothing_is_lost_if_a_file_goes_while_a_connection_opens(tmp_path, monkeypatch, lost, replaced, moment):
    file, away, opened = tmp_path / lost, tmp_path / "away", []

    def reach(now):
        if now == moment and not away.exists():
            file.rename(away)
            if replaced:
                file.touch()

    class Interrupted(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            reach("open")
            super().__init__(*arguments, **options)
            opened.append(self)

        def execute(self, statement, *values):
            if "foreign_keys" not in statement:
                reach("first read")
            return super().execute(statement, *values)

    with Operations(f"sqlite:///{tmp_path}/a.db", TINY) as operations:
        operations.publish(RESULT)
        operations.database.engine.dispose()
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Interrupted))
            reach("before")
            with pytest.raises(Unavailable, match="was deleted"), operations.database.write():
                pass
        for connection in opened:
            with pytest.raises(sqlite3.ProgrammingError, match="closed"):
                connection.cursor()
        if (lost, moment) != ("a.db-wal", "first read"):  # SQLite cannot be kept from starting a log then.
            assert file.exists() == replaced
        away.replace(file)
        assert operations.publish(result_for({"n": 16}, RESULT.config)).stored
        with Operations(f"sqlite:///{tmp_path}/a.db") as other:
            assert len(list(other.results())) == 2


def test_a_replaced_file_is_left_alone_and_the_first_works_once_it_is_back(tmp_path):
    file, away = tmp_path / "a.db", tmp_path / "away.db"
    with Operations(f"sqlite:///{file}", TINY) as operations:
        file.rename(away)
        file.write_text("another")
        with pytest.raises(Unavailable, match="replaced"):
            operations.publish(RESULT)
        assert file.read_text() == "another"
        away.replace(file)
        assert operations.publish(RESULT).stored
    with Operations(f"sqlite:///{file}") as operations:
        assert len(list(operations.results())) == 1
