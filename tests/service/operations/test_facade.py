import inspect
import json
import random

import pytest
from support.cases.stored import CARD, OTHER_CARD, python_process, result_for
from support.services.scripted_pool import TINY, scripted

from warptune import Client, Device, InvalidInput, NotFound
from warptune.records import JobRequest
from warptune.service.operations import Operations

ONE, TWO = {"block": 1, "unroll": 1}, {"block": 2, "unroll": 1}
OURS = {"triton": "3.6.0", "fingerprints": ["f"]}


@pytest.fixture
def operations(database_url):
    with Operations(database_url, TINY) as opened:
        yield opened


def test_it_takes_every_call_that_a_client_takes():
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        if not name.startswith("_"):
            ours = inspect.signature(getattr(Operations, name)).parameters
            for theirs in inspect.signature(method).parameters.values():
                assert (ours[theirs.name].kind, ours[theirs.name].default) == (theirs.kind, theirs.default)


def test_bad_requests_name_their_field_and_queue_nothing(operations):
    with pytest.raises(InvalidInput, match="no scheduler is running"):
        operations.tune("tiny", [{"n": 1}])
    operations.publish(result_for({"n": 1}, ONE))
    for change, field, message in [
        ({"kernel": "tiy"}, "kernel", "Did you mean 'tiny'"),
        ({"problems": []}, "problems", "at least 1"),
        ({"problems": [{"n": 2}, {"n": 0}]}, "problems[1].n", "greater than 0"),
        ({"problems": [{"n": 2, "flavor": "x"}]}, "problems[0].flavor", "Did you mean 'flavour'"),
        ({"problems": [{"n": float("nan")}]}, "problems[0].n", "problems"),
        ({"problems": [{"n": 10**5000}]}, "problems", "too large"),
        ({"problems": [{"n": 2, "flavour": "\ud800"}]}, "problems", "Unicode"),
        ({"problems": [{"n": 2}, {"n": 2**40}]}, "problems[1]", "too large for the memory"),
        ({"device": "Test\0Card"}, "device", "Known: Test Card"),
        ({"device": "sm_90"}, "device", "unknown device"),
        ({"trials": 0}, "trials", "greater than 0"),
        ({"only": {"block": [3]}}, "only", "1, 2, 4, 8"),
        ({"only": {"block": [4]}}, "problems[0]", "multiple of the block"),
        ({"configs": [{"block": 1}, {"block": 4}]}, "configs[1]", "multiple of the block"),
    ]:
        with pytest.raises(InvalidInput, match=message) as caught:
            operations.tune(**{"kernel": "tiny", "problems": [{"n": 2}], "device": CARD.name, **change})
        assert caught.value.field == field
    assert list(operations.jobs()) == []


def test_pages_filters_and_retries_of_jobs(operations):
    operations.publish(result_for({"n": 1}, ONE))
    request = JobRequest(kernel="tiny", problems=[{"n": 1}], device=CARD.name)
    ids = [operations.submit(request, idempotency_key=key).id for key in ("a", "b", "a", None)]
    assert ids[0] == ids[2]
    first = operations.jobs_page(limit=2)
    operations.submit(request)
    last = operations.jobs_page(limit=2, cursor=first.next)
    assert ([job.id for job in first.items + last.items], last.next) == ([ids[3], ids[1], ids[0]], None)
    operations.cancel(ids[1])
    assert [job.id for job in operations.jobs(state="cancelled", kernel="tiny")] == [ids[1]]
    with pytest.raises(NotFound, match="unknown kernel"):
        operations.jobs_page(kernel="a\0\ud800")
    for bad in ({"limit": 0}, {"limit": 1001}, {"cursor": "x"}, {"cursor": "9" * 19}, {"state": "done"}):
        with pytest.raises(InvalidInput) as caught:
            operations.jobs_page(**bad)
        assert [caught.value.field] == list(bad)
    with pytest.raises(TimeoutError):
        operations.wait(ids[0], 0)


def test_the_device_of_a_lookup(operations):
    with pytest.raises(InvalidInput, match="Give a target"):
        operations.best("tiny", {"n": 2})
    operations.publish(result_for({"n": 2}, TWO))
    assert operations.best("tiny", {"n": "2"}, **OURS).match == "exact"
    answer = operations.best("tiny", {"n": 2}, device="SM_90")
    assert (answer.device, answer.match, answer.devices_with_results) == ("sm_90", "default", [CARD.name])
    operations.publish(result_for({"n": 2}, ONE, device=OTHER_CARD))
    assert operations.best("tiny", {"n": 2}, device="test_card").config == TWO
    with pytest.raises(InvalidInput, match="several are known"):
        operations.best("tiny", {"n": 2})
    with pytest.raises(NotFound, match="Known: Other Card, Test Card"):
        operations.best("tiny", {"n": 2}, device="A100")


def test_a_published_result_displaces_no_measured_one_and_a_bench_nothing(database_url):
    with scripted(database_url) as (operations, pool):
        job = operations.tune("tiny", [{"n": 2}])
        pool.next().finish(2)
        [measured] = operations.wait(job.id, 60).results
        job = operations.bench("tiny", [{"n": 2}])
        pool.next().finish(1, day=5, source="bench", eligible=False)
        assert operations.wait(job.id, 60).state == "succeeded"
        smaller = CARD.model_copy(update={"name": "test_card", "sm_count": 1})
        reply = operations.publish(result_for({"n": 2}, ONE, day=9, source="tuned", device=smaller))
        assert (reply.stored, reply.serving, reply.result.source) == (True, False, "published")
        assert reply.note == "a result that this service measured stands"
        assert [(device.name, device.sm_count) for device in operations.devices()] == [(CARD.name, CARD.sm_count)]
        assert list(operations.results(winners=True)) == [measured]
        again = [operations.publish(result, imported=True) for result in operations.results()]
        assert [(reply.stored, reply.serving) for reply in again] == [(False, False), (False, False), (False, True)]


def test_bad_results_are_refused(operations):
    operations.publish(result_for({"n": 2}, ONE))
    for result, field in [
        (result_for({"n": 0}, ONE), "problem.n"),
        (result_for({"n": 3}, TWO), "config"),
        (result_for({"n": 2}, {"block": 1}), "config"),
        (result_for({"n": 2}, ONE, kernel="absent"), "kernel"),
        (result_for({"n": 2}, ONE).model_copy(update={"device": OTHER_CARD.name}), "device"),
        (result_for({"n": 2}, ONE).model_copy(update={"time_us": float("nan")}), "time_us"),
        (result_for({"n": 2}, ONE, device=Device(name="H100", target="cpu", sm_count=1)), "provenance.device.target"),
        (
            result_for({"n": 2}, ONE, device=CARD.model_copy(update={"name": "CPU-Interpreter"})),
            "provenance.device.target",
        ),
        (result_for({"n": 2}, ONE, device=CARD.model_copy(update={"target": "sm_80"})), "provenance.device.target"),
        (result_for({"n": 2}, ONE, device=CARD.model_copy(update={"name": "a\0b"})), "provenance.device.name"),
        (result_for({"n": 2}, ONE, device=CARD.model_copy(update={"name": "SM 80"})), "provenance.device.name"),
        (result_for({"n": 2}, ONE, fingerprint="f" * 5000), "provenance.fingerprint"),
        (result_for({"n": 2}, ONE, day=-739_000), "provenance.measured_at"),
        (result_for({"key": "\ud800"}, ONE, kernel="triton:a.b"), "problem"),
    ]:
        with pytest.raises(InvalidInput) as caught:
            operations.publish(result)
        assert caught.value.field == field
    assert (len(list(operations.results())), len(operations.devices())) == (1, 1)


def test_opaque_results_answer_only_their_own_problem(operations):
    problem = {"M": 64, "key": "a\0b" + random.Random(0).randbytes(3000).hex(), "big": 2**70}
    assert operations.publish(result_for(problem, {"BLOCK": 7}, kernel="triton:ops.fused")).serving
    answer = operations.best("triton:ops.fused", {"_problem": json.dumps(dict(reversed(problem.items())))}, **OURS)
    assert (answer.match, answer.config, answer.result.problem) == ("exact", {"BLOCK": 7}, problem)
    assert operations.best("triton:ops.fused", problem, triton="9.9").match == "stale"
    miss = operations.best("triton:ops.fused", {**problem, "M": 65})
    assert (miss.match, miss.config, miss.devices_with_results) == ("default", {}, [CARD.name])
    for kernel in ("triton:ops.fused", None):
        assert len(list(operations.results(kernel=kernel, problem={"M": "64"}))) == 1
    for text in ("[1]", "{", '{"a": NaN}', '{"a": {}}', "[" * 100_000):
        with pytest.raises(InvalidInput, match="_problem"):
            operations.best("triton:ops.fused", {"_problem": text})


def test_filters_of_results(operations):
    for day, problem in enumerate([{"n": 1}, {"n": 2}, {"n": 2, "flavour": "fancy"}, {"n": 2}]):
        operations.publish(result_for(problem, ONE, day=day, time_us=day + 1))

    def times(**filters):
        return [result.time_us for result in operations.results(**filters)]

    assert times(device="test_card") == [4, 3, 2, 1]
    assert times(winners=True) == [4, 3, 1]
    assert times(problem={"flavour": "plain"}) == [4, 2, 1]
    assert times(kernel="tiny", problem={"n": "2", "flavour": "plain"}, winners=True) == [4]
    assert times(kernel="matmul") == []
    for filters, message in [
        ({"problem": {"colour": 1}}, "unknown"),
        ({"problem": {"n": "many"}}, "integer"),
        ({"kernel": "tiy", "problem": {"n": 1}}, "Did you mean 'tiny'"),
        ({"device": "A100"}, "Known: Test Card"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            times(**filters)


def test_a_kernel_filter_knows_the_kernels_that_are_loaded_or_stored(operations, database_url):
    assert list(operations.results(kernel="tiny")) == list(operations.jobs(kernel="tiny")) == []
    operations.publish(result_for({"n": 1}, ONE, kernel="triton:a.b"))
    operations.tune("tiny", [{"n": 1}], device=CARD.name)
    with Operations(database_url) as without_tiny:
        assert (len(list(without_tiny.jobs(kernel="tiny"))), list(without_tiny.results(kernel="tiny"))) == (1, [])
        assert list(without_tiny.results(kernel="triton:not.yet")) == []
        for page in (without_tiny.jobs_page, without_tiny.results_page):
            with pytest.raises(NotFound, match="Did you mean 'tiny'"):
                page(kernel="tinny")


def test_reading_and_cancelling_import_no_torch(operations, database_url):
    operations.publish(result_for({"n": 1}, ONE))
    job = operations.tune("tiny", [{"n": 1}], device=CARD.name)
    code = """
import sys
from warptune.service.operations import Operations
import warptune.service.scheduler.modes
with Operations(sys.argv[1]) as operations:
    [job] = operations.jobs()
    operations.cancel(job.id), operations.wait(job.id), list(operations.trials(job.id)), operations.devices()
    list(operations.results(kernel="tiny", device="Test Card")), operations.counts()
print(sorted({"torch", "triton", "alembic", "fastapi"} & set(sys.modules)))
"""
    with python_process(code, database_url) as process:
        assert process.stdout.read() == "[]\n"
    assert operations.job_state(job.id) == "cancelled"
