import random
from datetime import UTC, datetime, timedelta

import pytest
import triton
from support.cases.stored import CARD, result_for
from support.services.command import Command
from support.services.scripted_pool import TINY, scripted
from support.services.threaded_api import api_of

from warptune import InvalidInput
from warptune.db.results import publish_results
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.lookup.rank import precedence
from warptune.service.operations import Operations
from warptune.service.operations.catalog import keyed
from warptune.service.operations.publish import publish_all

ONE, TWO = {"block": 1, "unroll": 1}, {"block": 2, "unroll": 1}


def our_version(operations):
    kernel = operations.catalog.get("tiny")
    return {"triton": triton.__version__, "fingerprint": fingerprint(kernel, parse_problem(kernel, {"n": 1}), ONE)}


@pytest.mark.parametrize("measured_first", [True, False])
def test_whatever_a_publisher_claims_a_fresh_measured_result_answers(tmp_path, measured_first):
    with scripted(f"sqlite:///{tmp_path}/a.db") as (operations, pool):
        ours = our_version(operations)
        versions = [ours, {**ours, "triton": "9.9"}, {**ours, "fingerprint": "other"}]
        claims = [
            result_for({"n": n}, ONE, day=1, time_us=1e-3, source=source, **version)
            for n in (8, "8")
            for source in ("tuned", "shipped", "published")
            for version in versions
        ]

        def measure():
            job = operations.tune("tiny", [{"n": 8}])
            pool.next().finish(2, **ours)
            return operations.wait(job.id, 60).results[0]

        measured = measure() if measured_first else None
        replies = [operations.publish(claim, imported=place % 2 > 0) for place, claim in enumerate(claims)]
        if measured_first:
            assert all(reply.note and not reply.serving for reply in replies)
        measured = measured or measure()
        assert [operations.best("tiny", {"n": n}).result for n in (8, 16)] == [measured] * 2


def test_a_result_that_answers_ahead_of_a_stale_measured_one_says_so(tmp_path):
    with scripted(f"sqlite:///{tmp_path}/a.db") as (operations, pool):
        job = operations.tune("tiny", [{"n": 8}])
        pool.next().finish(2, triton="2.0")
        [measured] = operations.wait(job.id, 60).results
        reply = operations.publish(result_for({"n": 8}, ONE, **our_version(operations)))
        assert reply.serving
        assert "ahead of a result that this service measured" in reply.note
        assert operations.best("tiny", {"n": 8}, triton="2.0", fingerprints=["f"]).result == measured


def test_a_batch_stores_and_refuses_what_single_results_would(database_url, tmp_path):
    chance = random.Random(0)
    devices = [CARD] * 5 + [CARD.model_copy(update={"name": "test_card"}), CARD.model_copy(update={"target": "sm_80"})]
    configs = [ONE, ONE, TWO, TWO, {"block": 3, "unroll": 1}, {"block": 1}, {**ONE, "other": 1}]
    given = [result_for({"n": 1}, ONE), result_for({"n": 1}, ONE, kernel="triton:a/b")]
    for _ in range(40):
        options = {"device": chance.choice(devices), "day": chance.randrange(3), "eligible": chance.random() < 0.8}
        given.append(result_for({"n": chance.randrange(4)}, chance.choice(configs), **options))

    def publish_in(url, batches):
        with Operations(url, TINY) as operations:
            database, catalog = operations.database, operations.catalog
            replies = [reply for batch in batches for reply in publish_all(database, catalog, batch, "imported")]
            assert all(result.problem["n"] % result.config["block"] == 0 for result in operations.results())
            outcomes = [reply.field if isinstance(reply, InvalidInput) else reply.stored for reply in replies]
            return outcomes, list(operations.results()), list(operations.results(winners=True)), operations.counts()

    together = publish_in(database_url, [given])
    assert together == publish_in(f"sqlite:///{tmp_path}/single.db", [[result] for result in given])
    assert set(together[0]) == {True, False, "kernel", "config", "problem.n", "provenance.device.target"}


def test_an_import_over_http_names_the_lines_that_it_leaves_out(tmp_path):
    given = [result_for({"n": n}, ONE) for n in range(1, 301)]
    given[2].config, given[260].notes = TWO, ["a\0b"]
    (tmp_path / "results.jsonl").write_text("\n".join(["{}", *(result.model_dump_json() for result in given)]))
    with Operations(f"sqlite:///{tmp_path}/a.db", TINY) as operations, api_of(operations) as http:
        reply = Command(tmp_path, f"--server={http.base_url}").json("import", "results.jsonl", status=2)
        assert [refused["line"] for refused in reply["refused"]] == [1, 4, 262]
        assert "not legal" in reply["refused"][1]["error"]
        assert reply["imported"] == reply["serving"] == len(list(operations.results())) == 298


def test_a_result_from_the_future_is_refused_and_keeps_out_no_other(tmp_path):
    def dated(ahead):
        result = result_for({"n": 8}, ONE, kernel="triton:a.b")
        result.provenance.measured_at = datetime.now(UTC) + ahead
        return result

    with Operations(f"sqlite:///{tmp_path}/a.db") as operations:
        for ahead in (timedelta(hours=2), timedelta(days=1_000_000)):
            with pytest.raises(InvalidInput, match="in the future") as caught:
                operations.publish(dated(ahead))
            assert caught.value.field == "provenance.measured_at"
        assert all(operations.publish(dated(timedelta(minutes=minutes))).serving for minutes in (0, 30))


def test_the_last_search_wins_whatever_its_workers_clock_says(database_url):
    with scripted(database_url) as (operations, pool):
        for block, day in ((1, 9000), (2, 5), (4, 0)):
            job = operations.tune("tiny", [{"n": 8}])
            pool.next().finish(block, day=day)
            operations.wait(job.id, 60)
            assert [operations.best("tiny", {"n": n}).config["block"] for n in (8, 16)] == [block] * 2


def test_a_result_kept_out_by_one_that_is_no_longer_legal_is_told_so(tmp_path):
    with Operations(f"sqlite:///{tmp_path}/a.db", TINY) as operations:
        kernel, ours = operations.catalog.get("tiny"), our_version(operations)
        outdated = result_for({"n": 6}, {"block": 3, "unroll": 1}, source="tuned", **ours)
        publish_results(operations.database, [(keyed(kernel, parse_problem(kernel, {"n": 6})), outdated)], precedence)
        reply = operations.publish(result_for({"n": 6}, TWO, day=1, **ours))
        assert not reply.serving
        assert "no longer legal holds its place" in reply.note
