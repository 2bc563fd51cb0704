"""Metrics and logs."""

import json
import logging
import re
from contextlib import contextmanager

import psycopg
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import make_url
from support.cases.manual import code_blocks, section
from support.services.server import wait_until
from support.services.team import JOB, READ, WRITE, bearer

from warptune.service.logs import JsonLines, TextLines


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics", headers=bearer(READ)).raise_for_status().text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def events(server):
    return [json.loads(line) for line in server.log.splitlines() if not line.startswith("warptune is serving")]


@contextmanager
def database_away(url):
    name = make_url(url).database
    with psycopg.connect(url, dbname="postgres", autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s", [name])
        try:
            yield
        finally:
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


def test_the_metrics_are_those_of_the_manual(guarded):
    guarded.http.get("/healthz")
    served = {re.sub("_(bucket|count|sum)$", "", name) for name in scrape(guarded) if not name.endswith("_created")}
    documented = set(re.findall(r"warptune_\w+", section("operations.md", "Health and metrics")))
    assert {name for name in served if not name.startswith("process_")} == documented


def test_health_and_metrics_tell_of_a_database_that_is_away(guarded):
    with database_away(guarded.db):
        assert guarded.http.get("/healthz").status_code == 503
        away = scrape(guarded)
    assert (away["warptune_database_up"], "warptune_jobs" in away) == (0, False)
    assert away["warptune_http_requests_total"]
    wait_until(lambda: guarded.http.get("/healthz").status_code == 200, "the service to reconnect")
    back = scrape(guarded)
    assert (back["warptune_database_up"], back["warptune_scheduler_up"]) == (1, 0)


def test_the_log_is_json_and_holds_no_secret(guarded):
    job_id = guarded.http.post("/v1/jobs", json=JOB, headers=bearer(WRITE)).json()["id"]
    guarded.http.get(f"/v1/jobs/{job_id}", headers=bearer(READ))
    guarded.http.get(f'/a%0A"line?token={WRITE}')
    *_, queued, submitted, refused = events(guarded)
    (example,) = code_blocks("operations.md", "Logs", "json")
    assert list(queued) == list(json.loads(example))
    assert (queued["message"], queued["job"]) == ("job queued", job_id)
    assert (submitted["method"], submitted["status"], submitted["client"]) == ("POST", 202, "127.0.0.1")
    assert (refused["path"], refused["status"]) == ('/a\n"line', 401)
    assert "secret" not in guarded.log


@given(st.text(st.characters(codec=None)))
def test_no_text_makes_a_second_event(text):
    error = ValueError(text)
    record = logging.makeLogRecord({"msg": "%s", "args": (text,), "levelname": "ERROR", "device": text, "_private": 1})
    record.exc_info = (ValueError, error, None)
    (line,) = JsonLines().format(record).splitlines()
    assert json.loads(line).keys() == {"time", "level", "logger", "message", "device", "exception"}
    first, *others = TextLines().format(record).splitlines()
    assert " device=" in first
    assert all(line.isprintable() for line in (first, *others))
    assert {line[:4] for line in others} == {"    "}
