import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select, update
from sqlalchemy.exc import IntegrityError
from support.cases.finished_jobs import claim, record_trial
from support.cases.stored import CARD, result_for

from warptune import DeviceInfo, InvalidInput, NotFound, Trial
from warptune.db.core import tables
from warptune.db.core.database import Database
from warptune.db.core.paging import Window
from warptune.db.devices import SchedulerStatus, announce
from warptune.db.jobs import Retry, add_job, cancel_job, read_job
from warptune.db.problems import KeyedProblem
from warptune.db.reports.counts import count
from warptune.db.results import FieldMatch, ResultFilter, list_results, publish_results, winners_of
from warptune.db.scheduling import outcomes
from warptune.db.scheduling.queue import claim_in_turns, read_queue, requeue_abandoned
from warptune.db.trials import list_trials
from warptune.records import JobRequest


def newest(result):
    return result.provenance.measured_at


def problem(n):
    return KeyedProblem("tiny", {"n": n}, f'{{"n":{n}}}', "{}", {"n": n})


def publish_result(database, keyed, result, standing):
    return publish_results(database, [(keyed, result)], standing)[0]


def queue(database, *sizes, retry=None):
    announce(database, SchedulerStatus(), [DeviceInfo(**CARD.model_dump())])
    request = JobRequest(kernel="tiny", problems=[{"n": n} for n in sizes])
    return add_job(database, request, CARD.name, [problem(n) for n in sizes], retry)


def trial(block, **fields):
    return Trial(**{"problem": {"n": 1}, "config": {"block": block}, "status": "ok", "time_us": block, **fields})


def stored_trials(database, job_id):
    return [trial for _, trial in list_trials(database, job_id, None, Window(1000))]


def test_a_repeated_trial_is_stored_and_counted_once(database):
    job_id = queue(database, 1)
    claimed = claim(database, job_id)
    for each in (trial(4), trial(2), trial(2), trial(8), trial(1, status="wrong")):
        assert record_trial(database, claimed, each)
    assert [each.config["block"] for each in stored_trials(database, job_id)] == [4, 2, 8, 1]
    [progress] = read_job(database, job_id).progress
    assert (progress.trials, progress.failed_trials, progress.best_time_us) == (4, 1, 2)
    assert (count(database).trials["ok"], count(database).trials["wrong"]) == (3, 1)


@pytest.mark.parametrize("cancelled", [True, False])
def test_a_lapsed_claim_writes_nothing(database, cancelled):
    job_id = queue(database, 1)
    lapsed = claim(database, job_id)
    if cancelled:
        cancel_job(database, job_id)
    else:
        requeue_abandoned(database, lapsed.task_id, job_id)
        assert claim(database, job_id).task_id == lapsed.task_id
    before = read_job(database, job_id)
    assert not record_trial(database, lapsed, trial(1))
    outcomes.record_result(database, lapsed, result_for({"n": 1}, {"block": 1}), newest)
    outcomes.record_failure(database, lapsed, "late")
    outcomes.record_lost_worker(database, lapsed, 1)
    assert read_job(database, job_id) == before


def test_jobs_claimed_together_take_turns_and_share_no_problem(database):
    first, second = queue(database, 1, 2, 3, 4), queue(database, 1, 5, 6, 7)
    claims = claim_in_turns(database, [first, second], 5, rounds=5)
    assert [each.problem["n"] for each in claims] == [1, 5, 2, 6, 3]
    assert list(read_queue(database).waiting) == [second, first]
    assert all(record_trial(database, each, trial(1)) for each in claims)


def test_new_jobs_go_early_and_starve_nobody(database):
    def next_job():
        return claim(database, next(iter(read_queue(database).waiting))).job_id

    long = queue(database, 1, 2, 3)
    assert next_job() == long
    short = queue(database, 4)
    assert next_job() == short
    later = queue(database, 5)
    assert [next_job() for _ in range(3)] == [long, later, long]


@pytest.mark.parametrize(
    ("table", "change"),
    [
        ("tasks", {"state": "running"}),  # The same problem twice on one device.
        ("tasks", {"state": "failed"}),  # With no reason.
        ("jobs", {"state": "succeeded"}),  # With no time of ending.
        ("jobs", {"device": "unknown"}),
        ("trials", {"time_us": 0}),
        ("results", {"time_us": float("nan")}),
        ("results", {"time_us": float("inf")}),
        ("results", {"eligible": False}),  # It is a winner.
        ("results", {"source": "bench"}),
    ],
)
def test_constraints_hold_the_rules(database, table, change):
    first, second = queue(database, 1), queue(database, 1)
    record_trial(database, claim(database, first), trial(1))
    assert claim(database, second) is None
    publish_result(database, problem(1), result_for({"n": 1}, {"block": 1}), newest)
    with pytest.raises(IntegrityError), database.write() as connection:
        connection.execute(update(getattr(tables, table)).values(change))


def test_any_text_of_a_failure_is_stored(database):
    job_id = queue(database, 1)
    claimed = claim(database, job_id)
    record_trial(database, claimed, trial(1, status="crashed", detail="a\0b\udc80é😀", config={"x": 2**80}))
    outcomes.record_failure(database, claimed, "a\0b\udc80é😀")
    [stored] = stored_trials(database, job_id)
    assert (stored.detail, stored.config) == ("a\0b\\udc80é😀", {"x": 2**80})
    assert read_job(database, job_id).error == "no result for n=1: a\\x00b\\udc80é😀"


@pytest.mark.parametrize("job_id", [0, -1, 7, 2**63 - 1, 2**63, 10**30])
def test_no_such_job(database, job_id):
    with pytest.raises(NotFound):
        read_job(database, job_id)


def test_racing_retries_make_one_job(database, database_url):
    queue(database, 9)
    writers = [Database(database_url) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        job_ids = set(threads.map(lambda writer: queue(writer, 1, 2, 1, retry=Retry("key", "a")), writers))
    assert [read_job(database, job_id).problems for job_id in job_ids] == [[{"n": 1}, {"n": 2}]]
    with pytest.raises(InvalidInput, match="another request"):
        queue(database, 3, retry=Retry("key", "b"))


def test_the_winners_do_not_depend_on_the_order_of_racing_writers(database, database_url):
    chance = random.Random(0)
    made = [
        result_for({"n": 1}, {"block": day}, day=day, triton=chance.choice("ab"), eligible=chance.random() < 0.7)
        for day in range(30)
    ]
    arrivals = chance.sample(made * 2, 60)
    writers = [Database(database_url) for _ in range(4)] * 15
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda db, each: publish_result(db, problem(1), each, newest), writers, arrivals))
    assert sum(new for _, new in replies) == count(database).results["published"] == 30
    expected = {each.provenance.triton: each for each in made if each.eligible}
    assert {each.provenance.triton: each for each in winners_of(database, problem(1), CARD.name)} == expected


def test_a_problem_stored_before_a_field_existed_has_its_default(database):
    publish_result(database, problem(1), result_for({"n": 1}, {"block": 1}), newest)

    def found(reading):
        return len(list_results(database, ResultFilter(None, None, {"added": [reading]}, False), Window(9)).items)

    assert found(FieldMatch("plain", "tiny", is_default=True)) == 1
    assert found(FieldMatch("fancy", "tiny")) == 0


def test_the_largest_job_is_stored_in_order(database):
    sizes = random.Random(0).sample(range(1, 10_001), 10_000)
    assert [each["n"] for each in read_job(database, queue(database, *sizes)).problems] == sizes
    with database.read() as connection:
        assert len(connection.execute(select(tables.problem_fields)).all()) == 10_000
