"""A config that was found wrong is served nowhere, and lists of winners say what lookups give."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import triton
from support.cases.stored import CARD, OTHER_CARD, result_for
from support.services.command import Command
from support.services.scripted_pool import TINY, scripted
from support.services.threaded_api import api_of

from warptune import Client, InvalidInput, Refused, Result, Trial
from warptune.db.pruning import prune_trials
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.registry import Registry
from warptune.runtime import load_snapshot, save_snapshot
from warptune.runtime.lookup import resolver, sources
from warptune.service.operations import Operations
from warptune.tuner.task import TaskFailed

KERNEL = Registry(TINY).get("tiny")
NOW = {"triton": triton.__version__, "fingerprint": fingerprint(KERNEL, None, {})}
SIBLING = CARD.model_copy(update={"name": "Sibling Card"})


def config(block, unroll=1):
    return {"block": block, "unroll": unroll}


def stored(n, block, **fields):
    return result_for({"n": n, "flavour": "plain"}, config(block), **NOW | fields)


def find(service, n, *configs, status="wrong", **version):
    """A job whose every trial fails. Returns its task."""
    operations, pool = service
    job = operations.bench("tiny", [{"n": n}], device=CARD.name)
    script = pool.next()
    for each in configs:
        script.steps.put(Trial(problem=script.task.problem, config=each, status=status, detail="off", **NOW | version))
    script.stop(TaskFailed("no config passed"))
    operations.wait(job.id, timeout=60)
    return script.task


def answer(operations, n, device=CARD, flavour="plain", **caller):
    found = operations.best("tiny", {"n": n, "flavour": flavour}, device=device.name, **caller)
    return found.match, found.config


@pytest.fixture
def service(tmp_path):
    with scripted(f"sqlite:///{tmp_path}/service.db") as started:
        yield started


@pytest.mark.parametrize(
    ("match", "held"),
    [
        ("exact", stored(8, 4)),
        ("stale", stored(8, 4, fingerprint="older")),
        ("stale", stored(8, 4, triton="2.0")),
        ("nearest", stored(12, 4)),
    ],
)
def test_it_is_withheld_under_every_match_also_after_pruning(database_url, match, held):
    with scripted(database_url) as service:
        operations = service[0]
        operations.publish(held, imported=True)
        assert answer(operations, 8) == (match, config(4))
        find(service, 8, config(4))
        assert prune_trials(operations.database, datetime.now(UTC), 0).deleted == 1
        assert answer(operations, 8) == answer(operations, 8, triton="9.9") == ("default", config(1))
        assert list(operations.results(winners=True)) == ([] if held.problem["n"] == 8 else list(operations.results()))


def test_a_result_that_is_wrong_for_its_own_problem_serves_no_neighbour(service):
    service[0].publish_all([stored(8, 4), stored(64, 2)])
    find(service, 8, config(4))
    assert answer(service[0], 12) == ("nearest", config(2))


def test_the_default_gives_way_until_nothing_is_left(service):
    find(service, 3, config(1))
    assert answer(service[0], 3) == ("default", config(1, 2))
    assert find(service, 3, config(1, 2)).withheld == [config(1)]
    with pytest.raises(InvalidInput, match=r"no config of tiny is left for n=3 .* found wrong.*: off"):
        answer(service[0], 3)
    assert find(service, 3).incumbent is None
    assert answer(service[0], 5) == answer(service[0], 3, flavour="fancy") == ("default", config(1))


@pytest.mark.parametrize("status", ["crashed", "timeout", "out_of_resources", "compile_error"])
def test_a_fault_that_may_be_the_machines_withholds_nothing(service, status):
    service[0].publish(stored(8, 4))
    find(service, 8, config(4), status=status)
    assert answer(service[0], 8) == ("exact", config(4))


def test_a_finding_ends_with_the_code_that_it_was_made_on(service):
    service[0].publish(stored(12, 4))
    find(service, 8, config(4), fingerprint="older")
    assert answer(service[0], 8) == ("nearest", config(4))
    assert answer(service[0], 8, fingerprints=["older"]) == ("default", config(1))


def test_only_a_fresh_result_outweighs_a_finding_from_another_triton_or_device(service):
    operations = service[0]
    operations.publish_all([stored(12, 4, device=device) for device in (CARD, SIBLING, OTHER_CARD)])
    find(service, 8, config(4), triton="2.0")
    assert [answer(operations, 8, device)[0] for device in (CARD, SIBLING, OTHER_CARD)] == ["default"] * 2 + ["nearest"]
    operations.publish_all([stored(8, 4, device=device) for device in (CARD, SIBLING)])
    assert answer(operations, 8) == answer(operations, 8, SIBLING) == ("exact", config(4))


def test_an_import_of_it_takes_no_place_and_holds_none(service):
    operations = service[0]
    operations.publish(stored(8, 4, day=5))
    find(service, 8, config(4))
    assert operations.publish(stored(8, 2, day=1), imported=True).serving
    again = operations.publish(stored(8, 4, day=9), imported=True)
    assert (again.serving, "found wrong" in again.note) == (False, True)
    assert answer(operations, 8) == ("exact", config(2))


@pytest.mark.parametrize("other", [{}, {"triton": "2.0"}])
def test_consensus_never_displaces_a_reference(service, other):
    operations, agreed = service[0], stored(8, 2, day=9, **other)
    agreed.provenance.verified = "consensus"
    operations.publish(stored(8, 4))
    assert not operations.publish(agreed).serving
    assert answer(operations, 8, triton="9.9")[1] == answer(operations, 8)[1] == config(4)


def test_each_result_has_a_status_and_winners_are_marked(service, monkeypatch):
    operations = service[0]
    given = {
        "served": stored(8, 4, day=2),
        "superseded": stored(8, 2, fingerprint="older"),
        "stale": stored(16, 2, triton="2.0"),
        "illegal": stored(32, 8),
        "wrong": stored(64, 2),
    }
    operations.publish_all(given.values())
    find(service, 64, config(2))
    monkeypatch.setattr(type(KERNEL), "rejects", lambda self, problem, config, device: config["block"] == 8)
    assert operations.statuses(list(given.values())) == list(given)
    listed = [(each.problem["n"], each.superseded) for each in operations.results(winners=True)]
    assert listed == [(16, False), (8, True), (8, False)]
    with Operations(str(operations.database.engine.url)) as without_the_kernel:
        assert without_the_kernel.statuses([given["served"]]) == [None]
        listed = [(each.problem["n"], each.superseded) for each in without_the_kernel.results(winners=True)]
        assert listed == [(32, False), (16, False), (8, True), (8, False)]


@pytest.mark.parametrize("place", ["database", "service"])
def test_the_ops_withhold_it_and_so_does_their_snapshot(service, place, tmp_path, monkeypatch):
    def ran(n):
        found = resolver.configs().answer(KERNEL, {"n": n}, CARD)[1]
        return found.match, found.config

    def restart():
        monkeypatch.setattr(resolver, "_in_use", [])
        sources._service.cache_clear()
        sources._local_database.cache_clear()

    service[0].publish(stored(12, 4))
    find(service, 8, config(4))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("WARPTUNE_TIMEOUT", "60")
    monkeypatch.setenv("WARPTUNE_DB", f"sqlite:///{tmp_path}/{'service' if place == 'database' else 'none'}.db")
    expected = [("default", config(1)), ("nearest", config(4))]
    with api_of(service[0]) as http:
        if place == "service":
            monkeypatch.setenv("WARPTUNE_SERVER", str(http.base_url))
        assert [each.config for each in Client(str(http.base_url)).wrong_configs(kernel="tiny")] == [config(4)]
        restart()
        assert [ran(8), ran(16)] == expected
    restart()  # The service is down now, so its copy answers.
    assert [ran(8), ran(16)] == expected
    restart()
    ran(12)
    save_snapshot(tmp_path / "pins.json")
    load_snapshot(tmp_path / "pins.json")
    assert [ran(8), ran(16)] == expected


def test_what_the_first_release_found_wrong_stays_withheld_until_it_is_tuned_again(tmp_path):
    release = next(folder for folder in Path(__file__).parents if folder.name == "tests") / "releases/0.1.0"
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.executescript((release / "database.sql").read_text())
        [(record,)] = connection.execute("SELECT record FROM results ORDER BY id LIMIT 1")
        won = Result.model_validate_json(record)
        connection.execute("UPDATE trials SET status = 'wrong', record = replace(record, '\"ok\"', '\"wrong\"')")
        connection.commit()
    with Operations(f"sqlite:///{tmp_path}/a.db") as operations:
        found = operations.best(won.kernel, won.problem, device=won.device)
        assert not won.config.items() <= found.config.items()
        kernel = operations.catalog.get(won.kernel)
        code = fingerprint(kernel, kernel.Problem(**won.problem), won.config)
        again = won.provenance.model_copy(update={"triton": triton.__version__, "fingerprint": code})
        operations.publish(won.model_copy(update={"provenance": again}))
        assert operations.best(won.kernel, won.problem, device=won.device).match == "exact"


def test_a_trial_that_passed_reads_wrong_once_the_final_round_finds_it_so(database_url):
    with scripted(database_url) as (operations, pool):
        job, script = operations.bench("tiny", [{"n": 8}], device=CARD.name), pool.next()
        trial = Trial(problem=script.task.problem, config=config(4), status="ok", time_us=1, elapsed_s=3, **NOW)
        script.steps.put(trial)
        script.steps.put(trial.model_copy(update={"config": config(2), "time_us": 2}))
        for _ in range(2):  # A write may be repeated.
            script.steps.put(trial.model_copy(update={"status": "wrong", "time_us": None, "elapsed_s": 0}))
        script.stop(TaskFailed("that is all"))
        [progress] = operations.wait(job.id, timeout=60).progress
        rows = [(each.status, each.time_us, each.elapsed_s) for each in operations.trials(job.id)]
        assert rows == [("wrong", None, 3), ("ok", 2, 3)]
        assert [each.config for each in operations.trials(job.id, status="wrong")] == [config(4)]
        assert (progress.trials, progress.failed_trials, progress.best_time_us) == (2, 1, 2)


def test_it_stays_withheld_after_export_and_import(service, database_url, tmp_path):
    service[0].publish(stored(12, 4))
    find(service, 8, config(4))
    with api_of(service[0]) as http:
        [file] = Command(tmp_path, f"--server={http.base_url}").json("export", "--dir", tmp_path / "out")["files"]
    with Operations(database_url, TINY) as other, api_of(other) as http:
        for imported in (1, 0):
            assert Command(tmp_path, f"--server={http.base_url}").json("import", file)["imported"] == imported
        assert [answer(other, 8), answer(other, 16)] == [("default", config(1)), ("nearest", config(4))]
        [found] = other.wrong_configs()
        bad = [{"kernel": "none"}, {"problem": {"n": "many"}}, {"fingerprint": ""}]
        replies = Client(str(http.base_url)).add_wrong_configs(found.model_copy(update=each) for each in bad)
        assert [type(each) for each in replies] == [Refused] * 3
        assert list(other.wrong_configs()) == [found]
