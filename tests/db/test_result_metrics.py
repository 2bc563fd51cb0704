"""The dashboard's queries, against the same sums done in Python."""

import math
import random
import statistics
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import get_args

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import select, text, update
from support.cases.stored import CARD, OTHER_CARD, result_for

from warptune.db.core import schema
from warptune.db.core.database import Database
from warptune.db.core.tables import result_metrics
from warptune.db.problems import KeyedProblem
from warptune.db.reports import results as reports
from warptune.db.reports.compare import Side, Verdict, compare
from warptune.db.reports.measurements import measurements
from warptune.db.reports.results import result_stats
from warptune.db.reports.served import Served
from warptune.db.results import ResultFilter, publish_results

EVERYTHING = ResultFilter(None, None, {}, False)
ALL_ROWS = slice(0, 1000)


@pytest.fixture
def stored(database):
    """Results of a few problems, which arrive out of the order in which they were measured."""
    chance, results = random.Random(0), []
    for day in chance.sample(range(150), 150):
        fields = {
            "device": chance.choice([CARD, OTHER_CARD]),
            "triton": chance.choice(["3.5.0", "3.6.0"]),
            "time_us": chance.uniform(9.5, 10),
            "baselines": {name: chance.uniform(9.7, 10.3) for name in ("one", "other") if chance.random() < 0.75},
            "default_time_us": chance.choice([None, chance.uniform(10, 20)]),
            "spread": chance.choice([None, chance.uniform(0, 0.03)]),
            "flops": chance.uniform(1e8, 1e9),
            "bytes_moved": chance.uniform(1e6, 1e7),
            "eligible": chance.random() < 0.8,
            "match": chance.choice([None, "exact"]),
        }
        results.append(result_for({"n": chance.randrange(20)}, {}, day=day, **fields))
    for start in range(0, len(results), 15):
        batch = [
            (KeyedProblem("tiny", r.problem, str(r.problem), "", r.problem), r) for r in results[start : start + 15]
        ]
        publish_results(database, batch, lambda result: result.provenance.measured_at)
        result_stats(database), measurements(database)  # They must keep up.
    return results


def measured_at(result):
    return result.provenance.measured_at


def newest(results, side):
    in_order = sorted(results, key=lambda result: result.provenance.measured_at)
    return {
        result.problem["n"]: result
        for result in in_order
        if (result.eligible or result.match)
        and result.device == side.device
        and side.triton in (None, result.provenance.triton)
        and (side.until is None or result.provenance.measured_at <= side.until)
    }


def change_of(a, b):
    shared = a.baselines.keys() & b.baselines.keys()
    first, second = (min((each.baselines[name] / each.time_us for name in shared), default=None) for each in (a, b))
    return second / first if shared else None


def verdict(a, b):
    if a is None or b is None or a is b:
        return "only_b" if a is None else "only_a" if b is None else "same"
    if change_of(a, b) is None:
        return "bare"
    change, noise = round(change_of(a, b) - 1, 3), round(max(0.02, (a.spread or 0) + (b.spread or 0)), 3)
    return "slower" if change < -noise else "faster" if change > noise else "level"


def test_a_comparison_pairs_the_newest_result_of_each_side(database, stored):
    midway, seen = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=75), set()
    for sides in [
        (Side(CARD.name), Side(OTHER_CARD.name)),
        (Side(CARD.name, "3.5.0"), Side(CARD.name, "3.6.0")),
        (Side(CARD.name, until=midway), Side(CARD.name)),
    ]:
        a, b = (newest(stored, side) for side in sides)
        expected = {n: (a.get(n), b.get(n), verdict(a.get(n), b.get(n))) for n in a | b}
        changes = sorted(change_of(a, b) for a, b, word in expected.values() if word in ("slower", "level", "faster"))
        found = compare(database, *sides)
        pairs = found.pairs(None, ALL_ROWS)
        listed = {(p.a or p.b).result.problem["n"]: (p.a and p.a.result, p.b and p.b.result, p.verdict) for p in pairs}
        assert listed == expected
        assert sorted(1 + pair.change for pair in pairs[: len(changes)]) == pytest.approx(changes, abs=5e-4)
        assert found.mean_change == pytest.approx(statistics.geometric_mean(changes))
        for makeup, side, own in zip((found.a, found.b), sides, (a, b), strict=True):
            tritons = Counter(result.provenance.triton for result in own.values())
            assert makeup == (len(own), {side.device: len(own)}, tritons, {"published": len(own)})
        narrowed = compare(database, *sides, "tiny")
        for word, total in found.counts.items():
            alike = [pair for pair in pairs if pair.verdict == word]
            assert [pair.change or 0 for pair in alike] == sorted(pair.change or 0 for pair in alike)
            assert (len(alike), narrowed.pairs(word, slice(1, 3)), narrowed.counts) == (total, alike[1:3], found.counts)
        assert compare(database, *sides, "other").pairs(None, ALL_ROWS) == []
        seen |= {pair.verdict for pair in pairs}
    assert seen == set(get_args(Verdict))


def test_versions_sort_as_versions():
    ordered = ["", "nightly", "3.6.0", "3.6.0+git1", "3.9.0", "3.10.0rc1", "3.10.0", "10.0"]
    assert sorted(set(ordered), key=reports.version_order) == ordered


def test_results_are_sorted_averaged_and_bounded_by_their_metrics(database, stored):
    def metric(result, name):
        special = {"measured_at": result.provenance.measured_at, "ratio": result.speedup}
        special["gain"] = result.default_time_us and result.default_time_us / result.time_us
        return special[name] if name in special else getattr(result, name)

    for name in get_args(reports.Order):
        known = [value for result in stored if (value := metric(result, name))]
        for descending in (False, True):
            entries, total = reports.sorted_entries(database, EVERYTHING, None, name, descending, ALL_ROWS)
            expected = sorted(known, reverse=descending) + [None] * (total - len(known))
            assert [metric(entry.result, name) for entry in entries] == expected

    # The oldest winner stands in for whichever one a kernel's code would choose.
    winners = {
        (r.problem["n"], r.provenance.triton): r
        for r in sorted(stored, key=measured_at)
        if r.eligible and r.device == CARD.name
    }
    latest = {r.problem["n"]: r for r in sorted(winners.values(), key=measured_at, reverse=True)}.values()
    served = Served(database, lambda results: ["served" if each in latest else "superseded" for each in results])
    served.catch_up(0)
    entries, total = reports.sorted_entries(database, EVERYTHING, served, "measured_at", False, ALL_ROWS)
    assert ([entry.result for entry in entries], total) == (sorted(latest, key=measured_at), len(latest))
    groups = [group for group in reports.speedup_groups(database, served) if group.device == "test card"]
    assert sum(group.problems for group in groups) == len(latest)
    assert sum(group.log_sum or 0 for group in groups) == pytest.approx(sum(math.log(r.speedup or 1) for r in latest))

    times = [(r, t) for r in stored if r.device == CARD.name for t in (r.time_us, *r.baselines.values())]
    highest = max(r.flops / t / 1e6 for r, t in times), max(r.bytes_moved / t / 1e3 for r, t in times)
    known = result_stats(database)
    tflops = max(speed for (_, device, _), speed in known.tflops.items() if device == "test card")
    assert (tflops, known.gigabytes_per_s["test card"]) == pytest.approx(highest)


def test_a_page_of_results_that_were_not_judged_yet_holds_only_what_lookups_give(database, stored, monkeypatch):
    monkeypatch.setattr("warptune.db.reports.served.ALWAYS_JUDGED", 1)
    served = Served(database, lambda results: ["illegal" if r.problem["n"] == 3 else None for r in results])
    served.catch_up(0)
    entries, _ = reports.sorted_entries(database, EVERYTHING, served, "time_us", False, ALL_ROWS)
    given = {
        (r.problem["n"], r.device): r for r in sorted(stored, key=measured_at) if r.eligible and r.problem["n"] != 3
    }
    assert [entry.result for entry in entries] == sorted(given.values(), key=lambda result: result.time_us)


def test_the_total_is_the_same_on_every_page_and_past_the_last(database, stored):
    for start, size in [(0, 50), (100, 50), (140, 50), (150, 50), (900, 50), (0, 150), (0, 151)]:
        entries, total = reports.sorted_entries(database, EVERYTHING, None, "ratio", True, slice(start, start + size))
        assert (len(entries), total) == (len(stored[start : start + size]), len(stored))


def test_an_upgrade_gives_stored_results_their_metrics(database, database_url, stored):
    everything = select(result_metrics).order_by(result_metrics.c.id)
    with database.write() as connection:
        before = connection.execute(everything).all()
        for table in "figures", "wrong_configs", "recorded_calls":
            connection.execute(text(f"DROP TABLE {table}"))
        connection.execute(text("DROP INDEX trials_failed"))
        # SQLite 3.34 drops a column only by copying the table, which this does.
        with Operations(MigrationContext.configure(connection)).batch_alter_table("winners") as winners:
            winners.drop_column("calibration")
        connection.execute(update(schema.version).values(version_num="0001"))
    with closing(Database(database_url)) as upgraded, upgraded.read() as connection:
        assert connection.execute(everything).all() == before
    assert len(before) == len(stored)
