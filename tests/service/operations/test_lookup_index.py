"""With or without an index, a lookup gives what ranking every stored winner would."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import triton
from sqlalchemy import delete
from support.cases.stored import CARD, OTHER_CARD, eventually, result_for
from support.services.scripted_pool import TINY
from support.services.threaded_api import api_of

from warptune import InvalidInput
from warptune.db.core import tables
from warptune.db.results import NewResult, add_results, publish_results
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import family_key, parse_problem, sizes
from warptune.kernels.core.space import Space
from warptune.kernels.lookup import index
from warptune.kernels.lookup.query import Query, Version
from warptune.kernels.lookup.rank import best_of, precedence, rank
from warptune.service.operations import Operations, index_cache
from warptune.service.operations.catalog import keyed

KERNELS = [*TINY, str(Path(__file__).parents[2] / "support/kernels/awkward.py")]
ONE, TWO = {"block": 1, "unroll": 1}, {"block": 2, "unroll": 1}
SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 96]


@contextmanager
def replica(url):
    with Operations(url, KERNELS) as operations, api_of(operations) as http:
        yield operations, http


def served(http, n, kernel="tiny"):
    answer = http.get(f"/v1/configs/{kernel}", params={"n": n, "device": CARD.name}).raise_for_status().json()
    return answer["result"] and answer["result"]["time_us"]


def some_problem(name, chance):
    if name == "matmul":
        sizes = {size: chance.choice([63, 64, 128, 256, 512]) for size in "mnk"}
        return sizes | chance.choice([{}, {}, {"dtype": "bf16"}, {"layout": "tn", "dtype": "fp16"}])
    optional = {"depth": [0, -3, 4, None], "rows": SIZES[:4], "lanes": [2, 4], "wide": [False, True]}
    given = {field: chance.choice(values) for field, values in optional.items() if chance.random() < 0.25}
    return {"n": chance.choice(SIZES), **given}


def some_result(kernel, chance):
    """Its config need not be legal, as the kernel may have changed since."""
    problem = parse_problem(kernel, some_problem(kernel.name, chance))
    device = chance.choice([CARD, CARD, CARD, OTHER_CARD])
    space = Space(kernel, problem, device)
    for _ in range(chance.choice([1, 100])):
        config = {name: chance.choice(values) for name, values in chance.choice(space.parts).items()}
        if not space.rejects(config):
            break
    other = {name: chance.choice(values) for name, values in chance.choice(space.parts).items()}
    keys = keyed(kernel, problem)
    result = result_for(
        keys.fields | chance.choice([{}] * 15 + [{"removed": 1}]),
        config,
        kernel=kernel.name,
        device=device,
        day=chance.randrange(3),
        triton=chance.choice([triton.__version__, triton.__version__, "2.0"]),
        fingerprint=chance.choice([fingerprint(kernel, problem, each) for each in (config, config, other)] + ["f"]),
        source=chance.choice(["tuned", "published", "shipped"]),
        eligible=chance.random() < 0.9,
        time_us=chance.uniform(1, 2),
    )
    if chance.random() < 0.2:
        result.config.pop("unroll", None)
    return keys, result


def by_brute_force(query, winners):
    ranked = []
    for result in winners:
        if result.device != query.device.name or "removed" in result.problem:
            continue
        problem, origin = parse_problem(query.kernel, result.problem), result.provenance
        version, config = Version(origin.triton, origin.fingerprint), json.dumps(result.config)
        candidate = index.Candidate(0, sizes(problem), config, version, result.source, origin.measured_at)
        if family_key(problem) == query.family and (found := rank(query, candidate)):
            ranked.append((*found, result))
    if not ranked:
        return "default", query.default(), None
    first, config, result = min(ranked, key=lambda entry: entry[0])
    return first.match, config, result


@pytest.mark.parametrize(
    ("database_url", "name", "seed"),
    [("postgresql", "awkward", 0), ("sqlite", "awkward", 1), ("sqlite", "matmul", 2)],
    indirect=["database_url"],
)
@pytest.mark.usefixtures("no_estimates")
def test_every_way_to_an_answer_agrees_with_the_rule(database_url, monkeypatch, name, seed):
    if seed:  # Small limits, so that a small test reaches them.
        monkeypatch.setattr(index, "_FIRST_WIDTH", 2)
        monkeypatch.setattr(index, "_WIDENING", 2)
        monkeypatch.setattr(index_cache, "_MOST_FAMILIES", 6)
    chance, matches, asked = random.Random(f"{seed} {database_url[0]}"), set(), []
    with Operations(database_url, KERNELS) as writer, replica(database_url) as (operations, http):
        kernel = writer.catalog.get(name)
        for arrivals in (30, 3, 60, 10):
            publish_results(writer.database, [some_result(kernel, chance) for _ in range(arrivals)], precedence)
            winners = list(writer.results(winners=True, unchecked=True))
            for _ in range(10):
                caller = chance.choice([(None, []), (None, []), ("2.0", ["f"]), ("9.9", [])])
                asked.append((some_problem(name, chance), chance.choice([CARD, CARD, OTHER_CARD]), *caller))
            for fields, device, version, codes in asked[-20:]:
                lookup = Query(kernel, parse_problem(kernel, fields), device, version, codes)
                expected = best_of(lookup, winners)
                assert (expected.match, expected.config, expected.result) == by_brute_force(lookup, winners)
                direct = operations.best(name, fields, device=device.name, triton=version, fingerprints=codes)
                assert direct.model_copy(update={"devices_with_results": []}) == expected
                plain = {field: "null" if value is None else value for field, value in fields.items()}
                query = {"device": device.name, "_fingerprint": ",".join(codes), "_triton": version or ""}
                query |= chance.choice([plain, plain, {"_problem": json.dumps(fields)}])
                assert http.get(f"/v1/configs/{name}", params=query).json() == direct.model_dump(mode="json")
                matches.add(expected.match)
    assert matches >= {"nearest", "stale"}


def test_another_process_serves_each_new_result_at_once(database_url):
    with Operations(database_url, TINY) as writer, replica(database_url) as (_, http):
        writer.publish(result_for({"n": 1, "flavour": "fancy"}, ONE))
        assert served(http, 8) is served(http, 8, "triton:a.b") is None
        for day, n in enumerate([64, 4, 8, 8], 1):
            writer.publish(result_for({"n": n}, ONE, day=day, time_us=day))
            writer.publish(result_for({"n": "8"}, ONE, day=day, time_us=day, kernel="triton:a.b"))
            assert [served(http, 8, kernel) for kernel in ("tiny", "triton:a.b") * 2] == [day] * 4


def test_a_slow_transaction_is_not_overtaken_and_missed(postgres):
    url = postgres.new_database()
    with Operations(url, TINY) as writer, replica(url) as (_, http), ThreadPoolExecutor(1) as thread:
        for n in (2, 64):
            writer.publish(result_for({"n": n}, ONE, time_us=1))
        assert served(http, 2) == 1

        def is_waiting():
            with writer.database.read() as connection:
                return connection.exec_driver_sql("SELECT count(*) FROM pg_locks WHERE NOT granted").scalar()

        with writer.database.write() as slow:
            first = result_for({"n": 2, "flavour": "plain"}, TWO, time_us=2, source="tuned")
            add_results(slow, [NewResult(1, "test card", first)], precedence)
            later = thread.submit(writer.publish, result_for({"n": 64}, TWO, day=1, time_us=3))
            eventually(lambda: later.done() or is_waiting())
            assert served(http, 2) == 1
        later.result()
        assert (served(http, 2), served(http, 64)) == (2, 3)


def test_lookups_outlive_a_restart_of_postgres(postgres):
    with replica(postgres.new_database()) as (operations, http):
        operations.publish(result_for({"n": 2}, ONE, time_us=1))
        assert served(http, 2) == 1
        postgres.stop()
        try:
            assert http.get("/v1/configs/tiny", params={"n": 2, "device": CARD.name}).status_code == 503
        finally:
            postgres.start()
        assert served(http, 2) == 1


def test_a_result_that_a_restored_backup_lacks_is_forgotten(tmp_path):
    with replica(f"sqlite:///{tmp_path}/a.db") as (operations, http):
        for n in (64, 4):
            operations.publish(result_for({"n": n}, ONE, time_us=n))
        assert served(http, 8) == 4
        with operations.database.write() as connection:
            connection.execute(delete(tables.winners).where(tables.winners.c.result_id == 2))
            connection.execute(delete(tables.results).where(tables.results.c.id == 2))
            connection.exec_driver_sql("UPDATE sqlite_sequence SET seq = 1 WHERE name = 'results'")
        operations.publish(result_for({"n": 1000}, ONE, time_us=1000))
        assert served(http, 8) == 64


def test_results_outlive_changes_to_their_kernels_schema(tmp_path):
    with replica(f"sqlite:///{tmp_path}/a.db") as (operations, http):
        kernel = operations.catalog.get("awkward")
        for n, then in [(96, {"n": 1001}), (16, {"n": 16}), (64, {"n": 64})]:  # Too large now, or before a new size.
            keys = keyed(kernel, parse_problem(kernel, {"n": n}))
            result = result_for(then, {"block": 1}, kernel="awkward", time_us=n)
            publish_results(operations.database, [(keys, result)], precedence)
        assert [served(http, n, "awkward") for n in (1000, 16, 8)] == [64, 16, 16]


def test_a_second_device_is_noticed(tmp_path):
    with replica(f"sqlite:///{tmp_path}/a.db") as (operations, http):
        operations.publish(result_for({"n": 2}, ONE))
        assert http.get("/v1/configs/tiny?n=2").json()["device"] == CARD.name
        operations.publish(result_for({"n": 2}, ONE, device=OTHER_CARD))
        eventually(lambda: "several are known" in http.get("/v1/configs/tiny?n=2").text)


def test_the_route_refuses_what_the_kernel_refuses(tmp_path):
    with replica(f"sqlite:///{tmp_path}/a.db") as (operations, http):
        operations.publish(result_for({"n": 2}, {"block": 1}, kernel="awkward"))
        assert served(http, 4, "awkward")
        for n in ("0", "1001", "9" * 30, "-1", "4.5", "", "true", "²"):
            with pytest.raises(InvalidInput) as caught:
                operations.best("awkward", {"n": n})
            reply = http.get("/v1/configs/awkward", params={"n": n})
            assert (reply.status_code, reply.json()["detail"]) == (422, str(caught.value))
        for query in ("n=4&n=4", "n=4&%6e=4", "n=4&_n=1", "n=4&device=a%00", "n=4&=1", "n=4&_problem={}"):
            assert http.get(f"/v1/configs/awkward?{query}").status_code == 422


def test_an_index_that_made_room_for_another_misses_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "_MOST_FAMILIES", 1)
    with replica(f"sqlite:///{tmp_path}/a.db") as (operations, http):
        operations.publish(result_for({"n": 2}, ONE, time_us=1))
        assert served(http, 4) == 1
        assert served(http, 4, "awkward") is None
        operations.publish(result_for({"n": 2}, ONE, day=1, time_us=2))
        assert served(http, 4) == 2


def test_the_first_lookup_about_a_family_does_not_decide_what_is_fresh(tmp_path, monkeypatch):
    """Blocks 4 and 8 once shared their code, and lie outside the space of a small problem."""
    with Operations(f"sqlite:///{tmp_path}/a.db", KERNELS) as operations:
        kernel = operations.catalog.get("awkward")
        problem, four, eight = parse_problem(kernel, {"n": 64}), {**ONE, "block": 4}, {**ONE, "block": 8}
        code = type(kernel).code
        monkeypatch.setattr(type(kernel), "code", lambda *given: code(*given[:2], ONE if given[2] == four else eight))
        then = {"kernel": "awkward", "triton": triton.__version__, "fingerprint": fingerprint(kernel, problem, eight)}
        stored = [result_for({"n": 32}, four, **then), result_for({"n": 512}, eight, **then)]
        for result in stored:
            operations.publish(result)
        operations.best("awkward", {"n": 2})
        answer = operations.best("awkward", {"n": 64})
        assert (answer.match, answer.config) == ("nearest", eight)
